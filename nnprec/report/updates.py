"""A training run's gradients and updates in tables, and what they mean for a long run."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from nnprec.errors import counted, listed
from nnprec.harm import MOST, SMALL, is_broken
from nnprec.questions.train.results import TrainedLayer, TrainingPart, TrainingReport, TrainingRun
from nnprec.report.document import Bullets, Cell, Column, Document, Heading, TableBlock
from nnprec.report.gradients import limits_scale, power_of_two, safe_scales
from nnprec.report.grouping import FITS, Group, groups_of, parameter_blocks, parameter_kinds
from nnprec.report.phrases import MISSING, figure, inexact_cell, percent
from nnprec.results import Severity

_BLOCKS = 12

Figure = Callable[[TrainedLayer], float | None]


class Pooled:
    """Several layers or parameters as one row."""

    def __init__(self, parts: Sequence[TrainedLayer]) -> None:
        self.parts = parts

    def share(self, of: Figure) -> float | None:
        """Each part counts by its number of values."""
        known = [(x, part.values) for part in self.parts if (x := of(part)) is not None]
        total = sum(values for _, values in known)
        return sum(x * values for x, values in known) / total if total else None

    def median(self, of: Figure) -> float | None:
        known = [x for part in self.parts if (x := of(part)) is not None]
        return median(known) if known else None

    @property
    def rms(self) -> float | None:
        if len(self.parts) == 1:
            return self.parts[0].gradient_rms
        square = self.share(lambda x: x.gradient_rms and x.gradient_rms * x.gradient_rms)
        return None if square is None else math.sqrt(square)


def pooled(parts: Sequence[TrainedLayer], groups: Sequence[Group]) -> list[Pooled]:
    return [Pooled([parts[index] for index in group.members]) for group in groups]


def by_depth(run: TrainingRun, most: int | None = None) -> tuple[list[Group], list[Pooled]]:
    """The layers or, if those are many, the blocks."""
    if len(run.layers) <= FITS:
        groups = groups_of(x.name for x in run.layers)
        return groups, pooled(run.layers, groups)
    groups = parameter_blocks([x.name for x in run.parameters], most)
    return groups, pooled(run.parameters, groups)


def layer_tables(
    report: TrainingReport, run: TrainingRun, label: str, everything: bool
) -> Document:
    """A large module has tables by block and by kind. A deep network shows some of its layers."""
    heading = Heading(label, "gradients against float64's at the same weights")
    layers, last = run.layers, len(run.layers) - 1
    if len(layers) > FITS and not everything:
        if report.is_module:
            kinds = parameter_kinds([x.name for x in run.parameters])
            document: Document = [heading, _table(report, run, "block", *by_depth(run, _BLOCKS))]
            if len(kinds) < len(run.parameters):
                by_kind = _table(report, run, "kind", kinds, pooled(run.parameters, kinds))
                document += [Heading(f"{run.dtype} by kind", "in all blocks"), by_kind]
            return document
        layers = [layers[round(last * row / (FITS - 1))] for row in range(FITS)]
    groups, title = groups_of(x.name for x in layers), "module" if report.is_module else "layer"
    return [heading, _table(report, run, title, groups, pooled(layers, groups))]


def _table(
    report: TrainingReport,
    run: TrainingRun,
    title: str,
    groups: Sequence[Group],
    rows: Sequence[Pooled],
) -> TableBlock:
    def digits(title: str, of: Figure) -> Column:
        return Column(title, [inexact_cell(row.median(of)) for row in rows])

    def shares(title: str, of: Figure, optional: bool = False) -> Column:
        cells = [
            Cell(percent(x), "warning" if (x or 0) >= MOST else "plain")
            for x in (row.share(of) for row in rows)
        ]
        return Column(title, cells, optional=optional)

    rms = [Cell(MISSING if row.rms is None else f"{row.rms:.1e}") for row in rows]
    columns = [
        Column(title, [Cell(group.name) for group in groups], "name"),
        Column("gradient RMS", rms, optional=report.is_module),
        digits("digits", lambda x: x.gradient_digits),
    ]
    if any(x.accumulated_digits is not None for x in run.layers):
        columns.append(digits("of the sum", lambda x: x.accumulated_digits))
    if not report.is_module or any(x.gradient_underflow >= SMALL**2 for x in run.layers):
        columns.append(shares("underflow", lambda x: x.gradient_underflow, report.is_module))
    columns.append(shares("lost updates", lambda x: x.lost_updates))
    if report.is_module:
        columns.append(shares("never moved", lambda x: x.never_moved))
    if run.tried_loss_scale:
        columns.append(digits("digits if scaled", lambda x: x.scaled_gradient_digits))
    return TableBlock(columns)


def outlook(report: TrainingReport, run: TrainingRun) -> Document:
    """A sentence for each part of training that is in use, whether or not it has a finding."""
    lines = [*_loss_scales(report, run)]
    if run.outcome != "diverges" and run.skipped_steps != report.steps:
        lines = [*_weights(report, run), *_sums(run), *_average(run), *lines]
    if report.is_module and lines:
        return [Heading(f"A long run in {run.dtype}"), Bullets(lines)]
    return [Bullets(lines)] if lines else []


def _harmed(run: TrainingRun, part: TrainingPart, severity: Severity | None = None) -> str:
    """The layers with such a finding, in words. Empty if there are none."""
    found = (x for x in run.findings if x.part == part and severity in (None, x.severity))
    names = [*dict.fromkeys(x.layer for x in found)]
    if len(names) <= 2:
        return listed(names) if names else ""
    if len(names) == len(run.layers):
        return "every module"
    return f"{len(names):,} of {len(run.layers):,} modules"


def _weights(report: TrainingReport, run: TrainingRun) -> Iterator[str]:
    if not report.is_module:
        return
    most, some = _harmed(run, "update", "error"), _harmed(run, "update", "warning")
    if most:
        yield f"Updates mostly round away in {most}, whose weights will hardly train."
    if some:
        yield f"A tenth or more of the updates will round away in {some}."
    if not (most or some):
        is_still = all(x.never_moved == 1 for x in run.layers)
        yield "No weight has moved." if is_still else "No updates that matter round away."
    if where := _harmed(run, "weight_decay"):
        yield f"Weight decay is lost in {where}."
    explained = {x.layer for x in run.findings if x.part in ("accumulation", "loss_scale")}
    rough = (x.name for x in run.layers if x.gradient_rms and is_broken(x.gradient_digits))
    if broken := [name for name in rough if name not in explained]:
        yield (
            f"The gradients of {listed(broken, limit=2)} keep under one digit. "
            "`nnprec analyze --gradients` says whether they still work, and why not."
        )


def _sums(run: TrainingRun) -> Iterator[str]:
    known = [(x.accumulated_digits, x.name) for x in run.layers if x.accumulated_digits is not None]
    if len(known) == 1:
        yield f"The sum over steps or ranks keeps {figure(known[0][0], 1)} digits."
    elif known:
        (least, name), usual = min(known), median(digits for digits, _ in known)
        yield (
            f"The sum over steps or ranks keeps {figure(usual, 1)} digits in the median, "
            f"and {figure(least, 1)} in {name}."
        )


def _average(run: TrainingRun) -> Iterator[str]:
    if any(x.stuck_average is not None for x in run.layers):
        where = _harmed(run, "average")
        yield f"The average gets stuck in {where}." if where else "The average follows the weights."


def _loss_scales(report: TrainingReport, run: TrainingRun) -> Iterator[str]:
    if run.skipped_steps is not None:
        yield (
            f"The dynamic loss scale skipped {counted(run.skipped_steps, 'step')}, "
            f"and ended at {power_of_two(run.loss_scale)}."
        )
    if not run.loss_scale_range:
        if report.is_module:
            yield "No loss scale is safe."
        return
    low, high = run.loss_scale_range
    if limits_scale(run.loss_scale_range):
        text = f"Loss scales from {safe_scales(run)} are safe"
        outside = run.skipped_steps is None and not low <= run.loss_scale <= high
        yield f"{text}, and this run's is {run.loss_scale:.12g}." if outside else f"{text}."
    elif report.is_module:
        yield "It needs no loss scale."
