"""Each way in which a run can fail, as a function of figures and limits.

Nothing passes by default: a figure that is missing is refused. No finding is looked at.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nnprec.config.budget import KEYS, Limits
from nnprec.errors import UserError
from nnprec.harm import APART, FLOOR, LEAST_AGREEMENT, is_judged, stands_out
from nnprec.precision.globs import matches
from nnprec.results import IntegerOutput, LayerResult, OutputResult, Run, Violation
from nnprec.verdict.baseline import BaselineRun
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import (
    HeldFigure,
    has_limit_in_its_units,
    has_limit_of_its_kind,
    held_figures,
    meets,
    require_figures,
    shown,
)


class Miss(NamedTuple):
    layer: str
    rule: str
    value: float
    limit: float
    message: str


def misses(budget: Budget, run: Run, verified_digits: float) -> list[Violation]:
    """With no layer to blame yet."""
    return [
        Violation(dtype=run.dtype, criterion=miss.rule, blame=None, **miss._asdict())
        for miss in dict.fromkeys(_misses(budget, run, verified_digits))
    ]


def cheapest(runs: Iterable[Run], violations: Iterable[Violation]) -> Run | None:
    """The run with the fewest bytes that meets the budget; of equals, the most accurate."""
    failed = {violation.dtype for violation in violations}
    passing = (run for run in runs if run.dtype not in failed)
    return min(passing, key=lambda run: (run.bytes, -(run.output.digits or 0)), default=None)


def _misses(budget: Budget, run: Run, verified_digits: float) -> Iterator[Miss]:
    config = budget.config
    has_labels = any(integers.digits is None for integers in run.integer_outputs)
    require_figures(config, run.outputs)
    yield from cannot_run(run)
    for output in filter(is_judged, run.outputs):
        yield from unfit(output, budget.limits_for(output), run.ordinary_digits)
        yield from past_limits(output, config, has_labels)
        if budget.baseline:
            before = budget.baseline.runs[run.dtype]
            yield from dropped(output, before, budget.max_drop, verified_digits)
    for integers in run.integer_outputs:
        yield from changed(integers, config, run.start_digits)

    for glob, limits in config.layers.items():  # every one that matches a layer applies to it
        matched = matched_layers(run, glob)
        if not matched:
            raise limits.mistake(None, f"the budget's glob '{glob}' matches no measured layer")
        judged = [x for x in matched if not isinstance(x, OutputResult) or is_judged(x)]
        for name in {layer.name for layer in judged if limits.vector_keys}:
            require_figures(limits, [layer for layer in judged if layer.name == name])
        for layer in judged:
            yield from past_limits(layer, limits)  # labels are held only to the budget's own keys


def matched_layers(run: Run, glob: str) -> list[LayerResult]:
    """An output stands for its layer, since it has more figures."""
    outputs = {output.name for output in run.outputs}
    layers = [*(layer for layer in run.layers if layer.name not in outputs), *run.outputs]
    return [layer for layer in layers if matches(layer.name, glob, layer.module)]


def cannot_run(run: Run) -> Iterator[Miss]:
    if (real := run.real_run) and real.error:
        message = f"PyTorch raises an error in {run.dtype}, at {real.place}: {real.error}"
        yield Miss(run.output.name, "cannot_run", 1, 0, message)


def unfit(output: OutputResult, limits: Sequence[Limits], ordinary: float) -> Iterator[Miss]:
    """What no limit need be set for: values that are not finite, a ruin, and lost parts.

    `limits` are all that apply to the output, and `ordinary` is the digits of one rounding.
    """
    name, called, digits = output.name, _called(output), _known(output.digits, "digits", output)
    if count := output.nonfinite_samples:
        among = "batches" if output.backward else "samples"
        message = f"{called} is NaN or infinite in {count:,} of the {among}, and none may be"
        yield Miss(name, "not_finite", count, 0, message)
        return

    min_digits = _strictest(each.min_digits for each in limits)
    samples_have_limit = any(each.min_worst_sample_digits is not None for each in limits)
    in_digits = min_digits is not None or samples_have_limit
    of_its_kind = any(has_limit_of_its_kind(each, output) for each in limits)
    in_its_units = any(map(has_limit_in_its_units, limits))
    has_floor = not (in_its_units or of_its_kind or output.health == "works")
    is_ruined = output.health == "ruined" and (of_its_kind or not in_digits)

    if is_ruined:
        where = "" if output.backward else " in some samples or positions"
        message = f"{called} is ruined{where}, and none may be"
        yield Miss(name, "ruined", output.worst_sample_digits or 0, FLOOR, message)
    if not digits > 0 and (has_floor or is_ruined):
        yield Miss(name, "no_digits", 0, FLOOR, f"{called} keeps no digits")
    elif has_floor and not in_digits and not is_ruined:
        yield from _under_the_floor(output, digits, ordinary)

    parts = [*_parts_apart(output, min(digits, ordinary), samples_have_limit)]
    if min_digits is not None:
        yield from _lost(output, parts, min_digits, "min_digits")
    elif has_floor and not output.health:
        yield from _lost(output, parts, FLOOR, "the floor")


def _under_the_floor(output: OutputResult, digits: float, ordinary: float) -> Iterator[Miss]:
    """A format that has under two digits to start with may still lose one.

    For logits and embeddings, being degraded takes the place of being under the floor.
    """
    limit = ordinary - APART if output.health else min(FLOOR, ordinary - APART)
    if digits < limit:
        state = "is degraded and keeps" if output.health else "keeps"
        message = (
            f"{_called(output)} {state} {_beside(digits, limit)} digits, and with no limit "
            f"of its own the floor is {limit:.2g}"
        )
        yield Miss(output.name, "floor", digits, limit, message)


def _parts_apart(
    output: OutputResult, whole: float, samples_have_limit: bool
) -> Iterator[tuple[str, str, float]]:
    """The rule, the name and the digits of each part that stands out from the whole."""
    worst = output.worst_sample_digits or 0.0
    if stands_out(worst, whole) and not samples_have_limit:
        noun = "Batch" if output.backward else "Sample"
        yield "lost_sample", f"{noun} {output.worst_sample}", worst
    if feature := output.lost_feature:
        yield "lost_feature", feature.name.capitalize(), feature.digits


def _lost(
    output: OutputResult, parts: Iterable[tuple[str, str, float]], limit: float, limit_name: str
) -> Iterator[Miss]:
    for rule, part, kept in parts:
        if kept < limit:
            message = (
                f"{part} of {_called(output)} keeps {_beside(kept, limit)} digits, where the whole "
                f"keeps {output.digits:.2f}, and {limit_name} is {limit:g}"
            )
            yield Miss(output.name, rule, kept, limit, message)


def past_limits(layer: LayerResult, limits: Limits, has_labels: bool = False) -> Iterator[Miss]:
    """If the model `has_labels` among its outputs, `min_agreement` may be meant for those alone."""
    for key, limit, figure, wording in held_figures(limits, layer):
        if key == "min_agreement" and figure is None:
            if has_labels:
                continue
            cause = (
                f"'{_called(layer)}' has no agreement: it is one value, which is no "
                "probability and never changes its sign"
            )
            raise limits.mistake(key, cause, "if it is a logit, say so with --output-kind logits")
        value = _known(figure, key, layer)
        if not meets(key, value, limit):
            said = wording.format(_beside(value, limit))
            message = f"{_called(layer)} {said}, and {key} is {shown(limit)}"
            yield Miss(layer.name, key, value, limit, message)


def changed(output: IntegerOutput, limits: Limits, start_digits: float) -> Iterator[Miss]:
    for key, limit, figure, wording in _held_integers(output, limits, start_digits):
        value = figure or 0.0
        if not meets(key, value, limit):
            name = key if key in KEYS else "the floor"
            said = wording.format(_beside(value, limit))
            message = f"{output.tensor} {said}, and {name} is {limit:g}"
            yield Miss(output.name, key, value, limit, message)


def _held_integers(output: IntegerOutput, limits: Limits, start: float) -> list[HeldFigure]:
    """Labels are held to `min_agreement`, and quantities such as pixels to the other limits."""
    if (kept := output.digits) is None:
        wording = KEYS["min_agreement"].wording
        if limits.min_agreement is None:
            return [HeldFigure("labels", LEAST_AGREEMENT, output.agreement, wording)]
        return [HeldFigure("min_agreement", limits.min_agreement, output.agreement, wording)]
    keeps, in_digits = "keeps {} digits", ("min_digits", "min_worst_sample_digits")
    held = [HeldFigure(key, x, kept, keeps) for key, x in limits.given.items() if key in in_digits]
    if limits.max_abs_error:
        most = max(limits.max_abs_error)
        held.append(HeldFigure("max_abs_error", most, output.max_abs_error, "is off by over {}"))
    if not held:
        held.append(HeldFigure("floor", FLOOR, kept, keeps))
    if limits.max_lost_digits is not None:
        wording = KEYS["max_lost_digits"].wording
        held.append(HeldFigure("max_lost_digits", limits.max_lost_digits, start - kept, wording))
    return held


def dropped(output: OutputResult, before: BaselineRun, most: float, cap: float) -> Iterator[Miss]:
    """The first of the baseline's figures that has fallen too far. `cap` is the reference's."""
    _known(output.digits, "max_drop", output)
    for against, earlier, now in before.compared(output):
        # An exact output has the digits of its reference, which may have been another then.
        earlier = min(earlier, cap)
        if not meets("max_drop", drop := earlier - now, most):
            message = (
                f"{_called(output)} fell by {_beside(drop, most)} digits{against}, from "
                f"{earlier:.2f} to {now:.2f}, and max_drop is {most:g}"
            )
            yield Miss(output.name, "max_drop", drop, most, message)
            return


def _strictest(least: Iterable[float | None]) -> float | None:
    return max((limit for limit in least if limit is not None), default=None)


def _known(figure: float | None, key: str, layer: LayerResult) -> float:
    if figure is None:
        raise UserError(f"`{key}` cannot be judged: '{layer.name}' has no such figure")
    return figure


def _called(layer: LayerResult) -> str:
    return layer.tensor if isinstance(layer, OutputResult) and layer.tensor else layer.name


def _beside(value: float, limit: float) -> str:
    """With enough decimals to show on which side of the limit it is."""
    form = "f" if value == 0 or 0.1 <= abs(value) < 1e4 else "g"
    texts = [f"{value:.{places}{form}}" for places in range(2, 17)]
    return next((text for text in texts if (float(text) - limit) * (value - limit) > 0), texts[0])
