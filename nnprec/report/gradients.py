"""A training step's gradients in sentences and in tables: what they keep, and which do not work.

A small model has a row for each parameter. A large one has rows by block and by kind.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from nnprec.engine.model import GRADIENT, LOSS
from nnprec.errors import counted, listed
from nnprec.harm import MOST, SMALL, is_broken, is_judged, is_usable, stands_out
from nnprec.questions.train.results import TrainingRun
from nnprec.report.document import (
    Answer,
    Cell,
    Column,
    Document,
    Heading,
    Paragraph,
    TableBlock,
    Tone,
    grouped,
)
from nnprec.report.grouping import FITS, Group, members_of, parameter_blocks, parameter_kinds
from nnprec.report.layers import interval_cell, predicted_cell
from nnprec.report.phrases import (
    MISSING,
    best_digits,
    change,
    cosine,
    digits_cell,
    figure,
    is_exact,
    keeps,
    percent,
    title,
)
from nnprec.results import OutputResult, Report, Run

_ROWS = 12  # of blocks, and of kinds
_STATES: dict[str, Tone] = {  # of a gradient that does not work, the gravest first
    "not finite": "bad",
    "vanished": "bad",
    "ruined": "bad",
    "degraded": "warning",
}
_GONE = ("not finite", "vanished")  # with these, no figure says more
_VISIBLE = 0.005  # less underflow prints as <1%, and exact cancellation leaves as much anywhere
_ANY_SCALE = 2.0**-20, 2.0**40  # what a loss scale might ever be set to


class Gradients:
    """Some of a run's. Their figures leave out those that are exactly zero."""

    def __init__(self, outputs: Iterable[OutputResult]) -> None:
        self.outputs = [*outputs]
        self.judged = [*filter(is_judged, self.outputs)]

    @classmethod
    def of(cls, run: Run) -> "Gradients":
        return cls(output for output in run.outputs if output.tensor != LOSS)

    def part(self, group: Group) -> "Gradients":
        return Gradients(self.outputs[index] for index in group.members)

    @property
    def names(self) -> list[str]:
        return [*map(parameter, self.outputs)]

    @property
    def worst(self) -> OutputResult | None:
        return min(self.judged, key=lambda x: best_digits(x) or 0.0, default=None)

    @property
    def least_digits(self) -> float | None:
        return best_digits(self.worst) if self.worst else None

    @property
    def digits(self) -> float | None:
        return _median([best_digits(x) for x in self.judged])

    @property
    def predicted_digits(self) -> float | None:
        return _median([x.predicted_digits for x in self.judged])

    @property
    def gain(self) -> float | None:
        return _median([x.gain for x in self.judged if x.gain is not None])

    @property
    def underflow(self) -> float | None:
        return max((x.underflow for x in self.judged if x.underflow is not None), default=None)

    @property
    def unusable(self) -> dict[str, list[OutputResult]]:
        """By state, the gravest first."""
        found = grouped(self.judged, state)
        return {name: found[name] for name in _STATES if name in found}


def _median(figures: Sequence[float | None]) -> float | None:
    """A missing figure counts as the least, since a prediction fails where the error is large."""
    middle = median(-math.inf if x is None else x for x in figures) if figures else -math.inf
    return None if middle == -math.inf else middle


def parameter(gradient: OutputResult) -> str:
    return gradient.tensor.removeprefix(GRADIENT)


def state(gradient: OutputResult) -> str:
    """Empty for one that works."""
    if gradient.nonfinite_samples:
        return "not finite"
    if gradient.health in (None, "works"):
        return ""
    return "vanished" if (gradient.underflow or 0) >= MOST else str(gradient.health)


def loss_of(run: Run) -> OutputResult | None:
    """Unless it is a projection, whose digits say nothing."""
    return next((x for x in run.outputs if x.tensor == LOSS and is_judged(x)), None)


def projection_caveat(report: Report) -> list[Answer]:
    """Beside the answer, as a large report has its assumptions far below."""
    if report.step is None or report.step.loss != "projection":
        return []
    return [Answer("No loss was given, so these are a random projection's gradients.", "warning")]


def kept_of_gradients(report: Report, run: Run) -> str:
    """Such as "keeps 2.2 digits of the median gradient, and 1.9 of the worst, fc.bias"."""
    own = Gradients.of(run)
    worst = own.worst
    if worst is None:
        return "has only gradients that are exactly zero"
    measured, least = worst.digits is not None, figure(own.least_digits, 1)
    if is_exact(report, own.least_digits):
        return f"{'gives' if measured else 'is predicted to give'} exact gradients"
    verb = keeps(worst)
    if len(own.judged) == 1:
        return f"{verb} {least} digits of the gradient of {parameter(worst)}"
    if not any(map(best_digits, own.judged)):
        return f"{verb} no digits of any gradient"
    usual = f"{verb} {figure(own.digits, 1)} digits of the median gradient"
    return f"{usual}, and {least} of the worst, {parameter(worst)}"


def in_short(report: Report, run: Run) -> Iterator[str]:
    """Sentences on which gradients do not work, on what the others keep, and on the loss."""
    own = Gradients.of(run)
    for name, alike in own.unusable.items():
        which = listed([*map(parameter, alike)], limit=1)
        if len(alike) == len(own.judged) > 1:
            which = f"all {len(alike):,} gradients"
        yield f"{name.capitalize()}: {which}."
    left = Gradients(x for x in own.judged if state(x) not in _GONE)
    if len(left.judged) == len(own.judged):
        yield f"It {kept_of_gradients(report, run)}."
    elif left.worst:
        name, least = parameter(left.worst), figure(left.least_digits, 1)
        yield f"The worst of the rest, {name}, keeps {least} digits."
    loss = loss_of(run)
    if loss is None or loss.digits is None:
        return
    if loss.nonfinite_samples:
        yield "The loss is not finite."
    elif not is_usable(loss):
        yield f"The loss keeps only {loss.digits:.1f} digits."
    elif own.unusable:
        yield "The loss itself is sound."


def remarks(report: Report, run: Run) -> Iterator[str]:
    """Sentences on what the digits do not show."""
    own = Gradients.of(run)
    worst = own.worst
    if worst and worst.digits is not None:
        if stands_out(batch := worst.worst_sample_digits or 0.0, worst.digits):
            yield f"In its worst batch, {parameter(worst)} keeps {batch:.1f}."
        if is_broken(worst.digits) and not own.unusable:
            yield "A gradient can do with so few."
        are_there = own.unusable.keys().isdisjoint(_GONE)
        known = [x for x in own.judged if x.digits]  # at 0 digits, the error may be of any size
        if are_there and known and not is_exact(report, worst.digits):
            yield _about_bias(report, known)
        most = max(own.judged, key=lambda x: x.underflow or 0.0)
        if are_there and (most.underflow or 0.0) >= SMALL:
            yield f"Up to {percent(most.underflow)} of the values become 0, in {parameter(most)}."
    if report.step and run.loss_scale_range:
        (low, high), scale = run.loss_scale_range, report.step.loss_scale
        if not low <= scale <= high:
            yield f"The loss scale is {scale:g}, and the safe ones are {safe_scales(run)}."


def _about_bias(report: Report, gradients: Sequence[OutputResult]) -> str:
    """The bias, gain - 1, is the part of the relative error that lies along the gradient."""
    gains = [1.0 if x.gain is None else x.gain for x in gradients]
    errors = [max(10 ** -(x.digits or 0.0), math.ulp(1)) for x in gradients]  # as fine as a gain
    if median(((g - 1) / error) ** 2 for g, error in zip(gains, errors, strict=True)) >= MOST:
        side = "small" if median(gains) < 1 else "large"
        # What all of one batch's gradients share may still be chance.
        where = "" if report.step and report.samples > report.step.batch_size else " in this batch"
        return f"The error is mostly bias{where}: gradients are {_off(median(gains))} too {side}."
    gain, most = max(zip(gains, gradients, strict=True), key=lambda pair: abs(pair[0] - 1))
    if abs(gain - 1) >= SMALL:
        return f"Most gradients' error is noise, but {parameter(most)} has a bias of {_off(gain)}."
    return f"The error is mostly noise: the largest bias is {_off(gain)}."


def _off(gain: float) -> str:
    bias = abs(gain - 1)
    return percent(bias, 2 if bias < 0.01 else 1)


def limits_scale(ends: tuple[float, float] | None) -> bool:
    """Whether a range of safe loss scales leaves out any that somebody might use."""
    return ends is not None and (ends[0] > _ANY_SCALE[0] or ends[1] < _ANY_SCALE[1])


def safe_scales(run: Run | TrainingRun) -> str:
    """Empty if none is known."""
    return " to ".join(map(power_of_two, run.loss_scale_range or ()))


def power_of_two(scale: float) -> str:
    return f"2^{math.log2(scale):g}"


def scales_by_dtype(runs: Sequence[Run]) -> Document:
    """A dtype stands for all its runs, if `--vary` gave it several and they agree."""
    alike = grouped((run for run in runs if limits_scale(run.loss_scale_range)), safe_scales)

    def name(run: Run) -> str:
        same = (x.loss_scale_range == run.loss_scale_range for x in runs if x.dtype == run.dtype)
        return run.dtype if run.varied and all(same) else run.label

    parts = [f"{ends} for {listed([*dict.fromkeys(map(name, x))], 2)}" for ends, x in alike.items()]
    return [Paragraph(f"Safe loss scales: {'; '.join(parts)}.")] if parts else []


class GradientRows(NamedTuple):
    title: str  # "gradient", "block" or "kind"
    groups: list[Group]


def gradient_rows(runs: Sequence[Run], everything: bool) -> list[GradientRows]:
    """Those of each table."""
    names = Gradients.of(runs[0]).names
    if everything or len(names) <= FITS:
        return [GradientRows("gradient", [Group(name, (i,)) for i, name in enumerate(names)])]
    tables = [GradientRows("block", parameter_blocks(names, _ROWS))]
    if kinds := [kind for kind in parameter_kinds(names) if len(kind.members) > 1]:
        tables.append(GradientRows("kind", _fewest_digits(runs, kinds)))
    return tables


def _fewest_digits(runs: Sequence[Run], kinds: list[Group]) -> list[Group]:
    """If there are too many, those that keep the most digits are one last row."""
    every = [*map(Gradients.of, runs)]

    def kept(kind: Group) -> float:
        parts = (own.part(kind) for own in every)
        return sum((x.least_digits or 0.0) if x.judged else math.inf for x in parts)

    if len(kinds) <= FITS:
        return kinds
    rest = sorted(kinds, key=kept)[_ROWS - 1 :]
    others = Group(counted(len(rest), "other kind"), members_of(rest))
    return [*(kind for kind in kinds if kind not in rest), others]


def gradient_table(report: Report, run: Run, rows: GradientRows) -> TableBlock:
    """One run's predicted and measured digits, and what else its gradients suffer."""
    own = Gradients.of(run)
    parts, measured = [*map(own.part, rows.groups)], run.output.digits is not None
    columns = [_names(rows)]
    if rows.title == "gradient":
        columns += _of_each(report, own.outputs, measured)
    else:
        columns.append(
            Column("count", [Cell(str(len(x.outputs)), "quiet") for x in parts], optional=True)
        )
        columns += _of_groups(report, parts, measured)
    if measured:
        columns += figure_columns(parts).values()
    states = [*map(_state_cell, parts)]
    if any(cell.text for cell in states):
        columns.append(Column("state", states, "text"))
    return TableBlock(columns)


def _of_each(report: Report, outputs: Sequence[OutputResult], measured: bool) -> Iterator[Column]:
    def column(title: str, cells: Iterable[Cell], optional: bool = False) -> Column:
        shown = (c if is_judged(x) else Cell(MISSING) for c, x in zip(cells, outputs, strict=True))
        return Column(title, [*shown], optional=optional)

    yield column("predicted", (predicted_cell(report, x) for x in outputs))
    if not measured:
        return
    yield column("measured", (digits_cell(report, x.digits) for x in outputs))
    there = (x for x in outputs if is_judged(x) and state(x) not in _GONE)
    if any(is_broken(x.digits) for x in there):  # where digits no longer tell
        cosines = (Cell(cosine(x.cosine) if x.gain and x.cosine else MISSING) for x in outputs)
        yield column("cosine", cosines, optional=True)
    elif any(x.digits_interval for x in outputs):
        ranges = (interval_cell(report, x.digits, x.digits_interval) for x in outputs)
        yield column("95% range", ranges, optional=True)


def _of_groups(report: Report, parts: Sequence[Gradients], measured: bool) -> Iterator[Column]:
    def predicted(part: Gradients) -> Cell:
        if part.predicted_digits is None and part.judged:
            return predicted_cell(report, next(x for x in part.judged if not x.predicted_digits))
        return digits_cell(report, part.predicted_digits)

    yield Column("predicted", [*map(predicted, parts)])
    if measured:
        yield Column("measured", [digits_cell(report, x.digits) for x in parts])
    yield Column("worst", [digits_cell(report, x.least_digits) for x in parts])


def figure_columns(parts: Sequence[Gradients]) -> dict[str, Column]:
    """The median bias of each part and, if there is any, its largest underflow."""
    biases = [Cell(MISSING if x.gain is None else change(x.gain)) for x in parts]
    underflows = [Cell(percent(x.underflow)) for x in parts]
    columns = {"gain": Column("bias", biases, minor=True)}
    if any((x.underflow or 0.0) >= _VISIBLE for x in parts):
        columns["underflow"] = Column("underflow", underflows, optional=True)
    return columns


def _state_cell(part: Gradients) -> Cell:
    """Of several, the gravest."""
    for name, alike in part.unusable.items():
        count = f"{len(alike)} " if len(alike) < len(part.judged) else ""
        return Cell(count + name, _STATES[name])
    return Cell("" if part.judged else "exactly 0", "quiet")


def gradients_by_dtype(report: Report, everything: bool, about: str = "") -> Document:
    """Measured digits, with a column for each run."""
    document: Document = []
    for rows in gradient_rows(report.runs, everything):
        columns = [_names(rows)]
        for run in report.runs:
            parts = map(Gradients.of(run).part, rows.groups)
            cells = [digits_cell(report, part.least_digits, 1) for part in parts]
            columns.append(Column(title(report, run), cells))
        detail = about if rows.title == "gradient" else "of its worst gradient"
        document += [Heading(f"Digits by {rows.title}", detail), TableBlock(columns)]
    return document


def _names(rows: GradientRows) -> Column:
    return Column(rows.title, [Cell(group.name) for group in rows.groups], "name")
