"""A table for each dtype, with a row for each value. Further keys make further tables."""

from collections.abc import Sequence
from dataclasses import replace

from nnprec.config.vary import flow
from nnprec.report.document import Cell, Column, Document, Heading, TableBlock
from nnprec.report.grouping import grouped
from nnprec.report.phrases import digits_cell
from nnprec.report.runs import RunRow, run_table
from nnprec.report.varied.results import Point, by_dtype, series

_OPTIONAL = ("agree", "weights")  # in a narrow terminal they make room for the values


def tables(points: Sequence[Point]) -> Document:
    key, groups = series(points)
    with_dtype = "" in by_dtype(points)
    document: Document = []
    for name, group in groups.items():
        document += [*[Heading(name)] * bool(name), _table(group, key, with_dtype)]
    return document


def _table(points: Sequence[Point], key: str, with_dtype: bool) -> TableBlock:
    # Row by row, since each value's own reference says which of its figures are exact.
    rows = [run_table(x.report, [RunRow(x.run.dtype, x.run, x.met)]).columns for x in points]
    by_title = grouped((column for row in rows for column in row), lambda column: column.title)
    dtypes, *others = (
        replace(x[0], cells=[y.cells[0] for y in x], optional=x[0].optional or title in _OPTIONAL)
        for title, x in by_title.items()
        if len(x) == len(rows)  # a varied `output_kind` changes the figures
    )
    values = Column(key, [Cell(flow(point.run.varied[key])) for point in points], "text")
    predicted = Column(
        "predicted", [digits_cell(x.report, x.run.output.predicted_digits) for x in points]
    )
    others.insert([column.title for column in others].index("digits") + 1, predicted)
    return TableBlock([values, *[dtypes] * with_dtype, *others])
