"""Each output's error in its own units: the typical, the mean and the largest."""

from collections.abc import Sequence
from typing import NamedTuple

from nnprec.report.document import Cell, Column, Document, Heading, TableBlock
from nnprec.report.phrases import amount, output_name, title
from nnprec.results import OutputResult, Report, Run

_FEATURES = 8  # a wider output is seldom one quantity for each place
_ROWS = 16


class _ErrorRow(NamedTuple):
    name: str
    run: Run
    typical: float | None
    mean: float | None
    largest: float | None


def output_errors(report: Report, everything: bool) -> Document:
    """By feature, by output or for each run's worst output, whichever first fits.

    Logits and embeddings have no units, and the answer has their own figures.
    """
    outputs = [
        (run, output)
        for run in report.runs
        for output in run.outputs
        if output.rms_error is not None and (everything or not output.health)
    ]
    rows = [row for run, output in outputs for row in _by_feature(run, output, everything)]
    if len(rows) > _ROWS and not everything:
        rows = [_whole(run, output) for run, output in outputs]
    detail = "in each output's own units"
    if len(rows) > _ROWS and not everything:
        rows = [_whole(run, output) for run, output in outputs if output == run.output]
        detail = "of the output that keeps the fewest digits, in its own units"
    return [Heading("Errors", detail), _table(report, rows)] if rows else []


def _whole(run: Run, output: OutputResult) -> _ErrorRow:
    name = output_name(output)
    return _ErrorRow(name, run, output.rms_error, output.mean_error, output.max_abs_error)


def _by_feature(run: Run, output: OutputResult, everything: bool) -> list[_ErrorRow]:
    typical, means = output.feature_rms_errors or [], output.feature_mean_errors or []
    are_quantities = len(typical) <= _FEATURES and not output.classifies
    if len(typical) < 2 or not (are_quantities or everything):
        return [_whole(run, output)]
    figures = zip(typical, means, output.feature_max_abs_errors or [], strict=True)
    return [_ErrorRow(f"{output_name(output)}[{i}]", run, *x) for i, x in enumerate(figures)]


def _table(report: Report, rows: Sequence[_ErrorRow]) -> TableBlock:
    """The dtypes of one output stand together, since only they have the same units."""
    names = [*dict.fromkeys(row.name for row in rows)]
    rows = sorted(rows, key=lambda row: names.index(row.name))
    columns = [Column("output", [Cell(row.name) for row in rows], "name")]
    if len(report.runs) > 1:
        columns.append(Column("dtype", [Cell(title(report, row.run)) for row in rows], "text"))
    columns += [
        Column("typical", [Cell(amount(row.typical)) for row in rows]),
        Column("mean", [Cell(amount(row.mean, signed=True)) for row in rows]),
        Column("largest", [Cell(amount(row.largest)) for row in rows]),
    ]
    return TableBlock(columns)
