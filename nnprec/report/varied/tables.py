"""A table for each dtype, with a row for each value."""

from collections.abc import Sequence
from dataclasses import replace

from nnprec.config.vary import flow
from nnprec.report.document import Cell, Column, Document, Heading, TableBlock
from nnprec.report.phrases import digits_cell
from nnprec.report.runs import RunRow, run_table
from nnprec.report.varied.results import Point, by_dtype

_OPTIONAL = ("agree", "share")  # in a narrow terminal they make room for the values


def tables(points: Sequence[Point]) -> Document:
    document: Document = []
    for dtype, own in by_dtype(points).items():
        document += [Heading(dtype), _table(own, False)] if dtype else [_table(own, True)]
    return document


def _table(points: Sequence[Point], with_dtype: bool) -> TableBlock:
    # Row by row, since each value's own reference says which of its figures are exact.
    rows = [run_table(x.report, [RunRow(x.run.dtype, x.run, x.met)]).columns for x in points]
    dtypes, digits, *others = (
        replace(parts[0], cells=[x.cells[0] for x in parts], optional=parts[0].title in _OPTIONAL)
        for parts in zip(*rows, strict=True)
    )
    values = [
        Column(key, [Cell(flow(point.run.varied[key])) for point in points], "text")
        for key in points[0].run.varied
    ]
    predicted = Column(
        "predicted", [digits_cell(x.report, x.run.output.predicted_digits) for x in points]
    )
    return TableBlock([*values, *[dtypes] * with_dtype, digits, predicted, *others])
