"""Findings of a gradient on its way to the optimiser: it underflows, is added up, or is clipped."""

import math
from collections.abc import Iterator
from dataclasses import replace

from nnprec.diagnose.naming import largest_value, number, percent, smallest_value
from nnprec.diagnose.severity import WARNING
from nnprec.errors import counted
from nnprec.harm import FLOOR, is_broken
from nnprec.numerics.formats import EXACT, FLOAT32, Format
from nnprec.precision.keys import resolve
from nnprec.questions.train import remedies
from nnprec.questions.train.findings.evidence import Evidence, Trouble
from nnprec.questions.train.remedies import Cure
from nnprec.results import Code, Severity

_FAINT = 1e-6  # a layer's gradient is noted below this share of the largest layer's


def vanishing(run: Evidence) -> Iterator[Trouble]:
    largest = max(stats.rms for stats in run.stats.layers.values())
    for layer, name, stats in run.layers():
        if stats.vanishes:
            keys = run.objective.keys[name]
            limit = f"against {smallest_value(_least_format(run, name))}"
            if keys.operands not in (keys.storage, EXACT):
                limit = f"and they come from {keys.operands.name} operands"
            message = (
                f"{percent(stats.underflow.value)} of its gradients underflow to zero: "
                f"their RMS is {number(stats.rms)}, {limit}"
            )
            severity: Severity = "error" if is_broken(stats.digits) else run.severity
            cures = _scale_from_range(run) if run.problem.is_module else [_scale_from_trial(run)]
            yield Trouble("vanishing_gradient", "loss_scale", severity, layer, message, cures)
        elif stats.rms < _FAINT * largest:
            message = f"Its gradient's RMS is {number(stats.rms)}, against up to {number(largest)}"
            cure = Cure(
                "The network does this in float64 too. Residual connections, norms or "
                "activations that do not saturate keep gradients alive"
            )
            yield Trouble("vanishing_gradient", "backward", "info", layer, message, [cure])


def _least_format(run: Evidence, name: str) -> Format:
    """Of those that a gradient goes through. Under autocast, its own is not the narrowest."""
    formats = [run.objective.storage[name].format, run.objective.sums[name].format]
    if run.problem.is_module:
        formats.append(resolve(run.precision.keys, FLOAT32).storage)
    return max(formats, key=lambda format: format.smallest)


def _scale_from_range(run: Evidence) -> list[Cure]:
    cures = [*remedies.more_range(run.precision.dtype)]
    if (safe := run.scale_range) and run.last.scale < safe[0]:
        words = "Raise the loss scale, with {}"
        return [remedies.with_scale(words, remedies.safest_scale(safe)), *cures]
    return cures or [Cure("No larger --loss-scale helps: it takes a format with more range")]


def _scale_from_trial(run: Evidence) -> Cure:
    rest = "a format with more range, or a network that keeps its gradients alive"
    if not (trial := run.trial):
        return Cure(f"No larger --loss-scale helps: it takes {rest}")
    cure = remedies.with_scale("{}", trial.scale)
    if trial.final_loss is None:
        return Cure(f"Tried: with {cure.words} the run diverges. Try a smaller scale, or {rest}")
    before = sum(not is_broken(stats.digits) for stats in run.stats.layers.values())
    after = sum(not is_broken(digits) for digits in trial.digits.values())
    words = (
        f"Tried: with {cure.words}, {after} of {len(trial.digits)} layers' gradients keep a "
        f"digit or more, against {before} now, and the loss ends at {trial.final_loss:.4g}"
    )
    if after < len(trial.digits):
        words += f". The others need {rest}"
    return replace(cure, words=words, is_tried=True)


def accumulation(run: Evidence) -> Iterator[Trouble]:
    count, distinct = run.problem.train.accumulate_steps, run.problem.batches_in_step
    for layer, name, stats in run.layers():
        total, format = stats.accumulated, run.objective.sums[name].format
        if not total.size or total.digits >= FLOOR + WARNING:
            continue
        code: Code = "stagnation"
        message = (
            f"Adding up the gradients of {counted(count, 'step')} or ranks in {format.name} "
            f"keeps {total.digits:.1f} digits of their sum"
        )
        if not math.isfinite(total.error):
            code = "overflow"
            message = f"The sum over steps or ranks goes past {largest_value(format)}"
        elif distinct < count:  # new batches may keep a digit more
            repeated = "one batch" if distinct == 1 else f"{distinct:,} batches"
            message += f". That is the worst case, since it repeats {repeated}"
        severity: Severity = "error" if is_broken(total.digits) else "warning"
        yield Trouble(code, "accumulation", severity, layer, message, [remedies.wider_sum(format)])


def clipping(run: Evidence) -> Iterator[Trouble]:
    if found := run.stats.overflown_norm:
        format = run.master(found.largest)
        message = (
            f"At step {found.step:,} the gradient's norm, {number(found.norm)}, is infinite in "
            f"{format.name}, so clipping multiplies every gradient by 0. "
            f"{found.largest} has the greatest part in it"
        )
        cure = remedies.wider_master("Clip wider copies of the gradients, with {}", format)
        layer = run.problem.layer_of[found.largest]
        yield Trouble("overflow", "clipping", "error", layer, message, [cure])
