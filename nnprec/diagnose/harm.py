"""Weighs a finding by the harm that it does to the run's outputs."""

from dataclasses import replace
from typing import get_args

from nnprec.harm import FLOOR
from nnprec.results import Finding, Harm, Health, Run

_SAME = 0.01  # digits, between an experiment's figure and the measurement's


def worst_sample_digits(run: Run) -> float:
    return min(output.worst_sample_digits or 0.0 for output in run.outputs)


def nonfinite_samples(run: Run) -> int:
    return max(output.nonfinite_samples or 0 for output in run.outputs)


def is_costly(finding: Finding) -> bool:
    """An error, or what would be one by its digits. A limit on digits applies to both."""
    return finding.severity == "error" or bool(finding.harm and finding.harm.health)


def with_health(run: Run, harm: Harm, layer: str = "") -> Harm:
    """If only logits and embeddings are harmed. A lost feature is one of `layer`'s outputs."""
    if harm.digits is None:
        return harm
    if harm.part == "feature":
        outputs = [output for output in run.outputs if output.name == layer]
        spared = all(output.health for output in outputs)
    else:
        outputs = run.outputs
        others = [output.worst_sample_digits or 0.0 for output in outputs if not output.health]
        others += [output.digits for output in run.integer_outputs if output.digits is not None]
        spared = all(digits > max(FLOOR, harm.digits + _SAME) for digits in others)
    states = [output.health for output in outputs if output.health and spared]
    return replace(harm, health=max(states, key=get_args(Health).index, default=None))


def weighed(run: Run, finding: Finding) -> Finding:
    """An error that leaves the model working is a warning."""
    if finding.severity != "error" or finding.harm is None:
        return finding
    harm = with_health(run, finding.harm, finding.layer)
    return replace(finding, harm=harm, severity="warning" if harm.health == "works" else "error")
