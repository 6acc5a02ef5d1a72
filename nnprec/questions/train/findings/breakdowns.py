"""Findings of a run that diverges, or that meets a value which is not finite."""

import math
from collections.abc import Iterator

from nnprec.diagnose.naming import largest_value, number
from nnprec.diagnose.ranges import format_at
from nnprec.diagnose.remedies.settings import Setting
from nnprec.diagnose.wording import evidence
from nnprec.errors import counted
from nnprec.graph.nodes import Layer, Role
from nnprec.harm import FLOOR
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.numerics.norms import all_finite
from nnprec.questions.train import remedies
from nnprec.questions.train.findings.evidence import Evidence, Trouble
from nnprec.questions.train.non_finite import FirstNonFinite, born_in_float64
from nnprec.questions.train.problem import Params
from nnprec.questions.train.remedies import Cure
from nnprec.questions.train.results import TrainingPart
from nnprec.questions.train.scale_search import SCALE_HEADROOM
from nnprec.questions.train.stats import DAMAGED, is_cramped


def unfit_start(run: Evidence) -> Iterator[Trouble]:
    for name, layer in run.problem.layer_of.items():
        if not all_finite(run.last.weights[name]):
            message = f"{name} starts past {largest_value(run.master(name))}"
            cures = [Cure("Start from smaller weights, or use a format with more range")]
            yield Trouble("constant_out_of_range", "first_weights", "error", layer, message, cures)


def explosion(run: Evidence) -> Iterator[Trouble]:
    if not run.exploded:
        return
    sizes = run.stats.sizes
    layer, name, _ = max(run.layers(), key=lambda each: each[2].rms)
    peak = number(max(sizes)) if math.isfinite(max(sizes)) else "past float64's range"
    message = f"The gradient's norm grows from {number(sizes[0])} at the first step to {peak}"
    yield Trouble("exploding_gradient", "update", "error", layer, message, _calmer(run, name))


def unexplained(run: Evidence) -> Trouble:
    """For a run that diverges with no other error."""
    name = _first_not_finite(run.last.update.weights)
    if name is None:
        layer, name, _ = [*run.layers()][-1]
        message = "The loss grows out of bounds"
        return Trouble("exploding_gradient", "update", "error", layer, message, _calmer(run, name))
    if not math.isfinite(run.stats.sizes[-1]):
        return _invalid_in_float64(run, name)
    layer = run.problem.layer_of[name]
    message = f"The update of step {run.last.number:,} leaves weights that are not finite"
    return Trouble("invalid", "update", "error", layer, message, _calmer(run, name))


def non_finite(run: Evidence) -> Iterator[Trouble]:
    """In the forward or the backward pass."""
    if first := run.stats.non_finite:
        if not (run.problem.is_module and run.exploded):  # which overflows any format
            yield from _made_by_the_format(run, first)
    elif run.last.skipped and not math.isfinite(run.stats.sizes[-1]):
        name = _first_not_finite(run.last.gradient)
        assert name  # or the step would not have been skipped
        yield _invalid_in_float64(run, name)


def _first_not_finite(arrays: Params) -> str | None:
    return next((name for name, array in arrays.items() if not all_finite(array)), None)


def _calmer(run: Evidence, name: str) -> list[Cure]:
    """For divergence."""
    optimizer = run.problem.train.optimizer
    if run.reference_outcome != "diverges" or optimizer.type == "conjugate_gradient":
        return [remedies.wider_master("Try {}, or a wider dtype", run.master(name))]
    words = "float64 diverges too, so the format is not to blame. Try {}"
    return [remedies.lower_rate(words, optimizer.rate / 10)]


def _invalid_in_float64(run: Evidence, name: str) -> Trouble:
    message = f"At step {run.last.number:,} the gradient is not finite, even in float64"
    words = "Look for a naive variant, or a norm of values that are all zero"
    layer = run.problem.layer_of[name]
    if run.problem.is_module and (born := born_in_float64(run.objective, run.last)):
        layer, side = born.module or born.name, "backward" if born.backward else "forward"
        message += f". That begins with {born.type} in the {side} pass{_of_line(born)}"
        words = "No format helps. `nnprec analyze --gradients` says what to change there"
    return Trouble("invalid", "backward", "error", layer, message, [Cure(words)])


def _made_by_the_format(run: Evidence, first: FirstNonFinite) -> Iterator[Trouble]:
    is_module, last = run.problem.is_module, run.last
    explodes = first.backward and first.hazard.too_large
    code = "exploding_gradient" if explodes else first.hazard.code
    name, message = (is_module and first.layer.module) or first.layer.name, _what_happened(first)
    lower = _lower_scale(run, first) if explodes else None
    if last.skipped and lower:  # a dynamic scale will get there by itself
        if run.stats.skipped == last.number:
            steps = counted(last.number, "step")
            message += f". The loss scale is still falling, and skipped {steps}"
            yield Trouble(code, "loss_scale", "warning", name, message, [lower])
        return
    least = min(stats.digits for stats in run.stats.layers.values())
    # A module's mask may overflow harmlessly, beside a gradient that is merely rough.
    ruined = last.skipped or least < (DAMAGED if is_module else FLOOR)
    part: TrainingPart = "loss_scale" if lower else "backward" if first.backward else "forward"
    cures = [lower] if lower else _more_room(run, first)
    yield Trouble(code, part, "error" if ruined else "warning", name, message, cures)


def _what_happened(first: FirstNonFinite) -> str:
    where = "the backward pass" if first.backward else "the forward pass"
    if first.in_loss:
        where += " of the loss"
    where += _of_line(first.layer)
    message = f"{evidence(first.table, first.hazard)}, in {where} at step {first.step:,}"
    if not first.hazard.too_large:
        format = format_at(first.table, first.hazard.node).name
        message += f". It meets a zero or a negative value in {format}, but not in float64"
    return message


def _of_line(layer: Layer) -> str:
    return f" of {layer.short_line}" if layer.line else ""


def _lower_scale(run: Evidence, first: FirstNonFinite) -> Cure | None:
    """If the loss scale is to blame for an overflow in the backward pass."""
    words, safe = "Lower the loss scale, with {}", run.scale_range
    if safe and (run.problem.is_module or run.objective.is_dynamic):
        fits = first.scale <= safe[1]
        return None if fits else remedies.with_scale(words, remedies.safest_scale(safe))
    if first.scale <= first.excess or run.objective.is_dynamic:
        return None
    lower = 2.0 ** math.floor(math.log2(first.scale / first.excess / SCALE_HEADROOM))
    return remedies.with_scale(words, max(lower, 1))


def _more_room(run: Evidence, first: FirstNonFinite) -> list[Cure]:
    """What would have kept a value finite."""
    node, layer = first.hazard.node, first.layer
    words, format = "Scale the data down, or use more range, with {}", format_at(first.table, node)
    if run.problem.is_module:
        if format.holds(FLOAT32) or (first.hazard.too_large and not is_cramped(format)):
            return [remedies.with_dtype("Train in float64, with {}", FLOAT64.name)]
        # One step of the model's own code is no part that PyTorch could keep in another type.
        cures = [remedies.in_float32(layer.module)] if layer.module else []
        cures += remedies.more_range(run.precision.dtype)
        return [*cures, remedies.with_dtype("Train in float32, with {}", FLOAT32.name)]
    if not is_cramped(format):
        return [remedies.with_dtype(words, FLOAT64.name)]
    if node.op == "cast" and node.role != Role.CONSTANT:
        return [remedies.with_dtype(words, "bfloat16")]
    key = "accumulate" if node.primitive.accumulates else "compute"
    setting = Setting(key, "float32", layer.name)
    return [remedies.with_setting("Widen this layer's arithmetic, with {}", setting)]
