"""How severe a finding is, by the one measure: the digits that it costs beyond the usual error.

Half a digit is a warning, and a whole one an error. The outputs' health then has the last word
on logits, embeddings and gradients. The reports ask here too, so this file imports nothing
that needs numba.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

import numpy as np

from nnprec.harm import APART, FLOOR, SMALL, is_breaking, is_far_below, is_judged, is_usable
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits, digits_of
from nnprec.numerics.formats import FLOAT64
from nnprec.results import Finding, Harm, Health, OutputResult, Run, Severity

WARNING, ERROR = APART / 2, APART  # digits lost
DIGIT = 10**ERROR  # as a factor: what any network may lose, in the worst of its samples
_SAME = 0.01  # digits, between an experiment's figure and the measurement's


def digits_lost(error: Array | float, usual: Array | float) -> Array:
    """log10(error / usual), and 0 unless the error is the larger. Both are relative errors."""
    return np.where(np.greater(error, usual), digits_of(usual, error, np.inf), 0.0)


def is_harmed(error: Array | float, usual: Array | float) -> Array:
    return digits_lost(error, usual) >= WARNING


def digits_kept(error: float) -> float:
    return digits(error, 1.0, FLOAT64.digits)


def severity_rank(severity: Severity) -> int:
    return get_args(Severity).index(severity)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, and otherwise as they came."""
    return sorted(findings, key=lambda finding: severity_rank(finding.severity))


def first_error(findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.severity == "error"), None)


def is_costly(finding: Finding) -> bool:
    """An error, or what would be one by its digits. A limit on digits applies to both."""
    return finding.severity == "error" or bool(finding.harm and finding.harm.health)


def breaks(run: Run, harm: Harm) -> bool:
    """By the outputs' health where they have one, and otherwise by digits."""
    return is_breaking(_with_health(run, harm))


def weighed(run: Run, finding: Finding) -> Finding:
    """An error that leaves the model working is a warning."""
    if finding.severity != "error" or finding.harm is None:
        return finding
    harm = _with_health(run, finding.harm, finding.layer)
    return replace(finding, harm=harm, severity="warning" if harm.health == "works" else "error")


def _with_health(run: Run, harm: Harm, layer: str = "") -> Harm:
    """If only logits and embeddings are harmed. A lost feature is one of `layer`'s outputs."""
    if harm.digits is None:
        return harm
    if has_gradients(run):
        unusable = [output.health for output in run.outputs if not is_usable(output)]
        return replace(harm, health=None if None in unusable else _worst(["works", *unusable]))
    if harm.part == "feature":
        outputs = [output for output in run.outputs if output.name == layer]
        spared = all(output.health for output in outputs)
    else:
        outputs = run.outputs
        others = [output.worst_sample_digits or 0.0 for output in outputs if not output.health]
        others += [output.digits for output in run.integer_outputs if output.digits is not None]
        spared = all(kept > max(FLOOR, harm.digits + _SAME) for kept in others)
    return replace(harm, health=_worst(output.health for output in outputs if spared))


def _worst(states: Iterable[Health | None]) -> Health | None:
    return max(filter(None, states), key=get_args(Health).index, default=None)


def has_gradients(run: Run) -> bool:
    """They must have been measured, since it takes that to know their health."""
    return any(output.backward and output.health for output in run.outputs)


def is_biased(gradient: OutputResult, error: float, beside_noise: bool) -> bool:
    """Whether its error's part along it would alone leave under a digit.

    `error` is relative to its terms: where those cancel, mere noise moves the gain. Noise also
    shortens a gradient as it turns it, so `beside_noise` the part across must be the smaller.
    """
    gain, cosine = gradient.gain, gradient.cosine or 0.0
    if gain is None or min(abs(1 - gain), error) < SMALL:
        return False
    across = abs(gain) * math.sqrt(1 - cosine**2)  # times the cosine
    return not beside_noise or across <= abs((1 - gain) * cosine)


def large_loss(run: Run, ordinary: float) -> Harm | None:
    """Two digits lost, or one if that breaks the output; or a ruined sample.

    `ordinary` is the digits that one rounding leaves. A gradient that works may lose any number.
    """
    if has_gradients(run):
        losses = [x.digits or 0.0 for x in run.outputs if _is_lost_in_step(x, ordinary)]
        return Harm(part="output", digits=min(losses)) if losses else None
    whole, worst = run.output.digits, worst_sample_digits(run)
    if whole is None:
        return None
    harm = Harm(part="output", digits=whole)
    if is_far_below(whole, ordinary) or (whole < ordinary - ERROR and breaks(run, harm)):
        return harm
    if is_far_below(worst, ordinary) or any(output.health == "ruined" for output in run.outputs):
        return Harm(part="sample", digits=worst)
    return None


def _is_lost_in_step(output: OutputResult, ordinary: float) -> bool:
    if is_usable(output):
        return False
    return output.health == "ruined" or (output.digits or 0.0) < ordinary - ERROR


def worst_sample_digits(run: Run) -> float:
    return min((x.worst_sample_digits or 0.0 for x in run.outputs if is_judged(x)), default=0.0)


def nonfinite_samples(run: Run) -> int:
    return max(output.nonfinite_samples or 0 for output in run.outputs)
