"""The table with a row for each dtype."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnprec.report.causes import OWN_ERROR, module_shares, owner, root_cause
from nnprec.report.document import Cell, Column, TableBlock
from nnprec.report.phrases import digits_cell, percent, size
from nnprec.report.subjects import is_converted
from nnprec.report.vectors import vector_columns
from nnprec.results import Limit, Report, Run


class RunRow(NamedTuple):
    name: str
    run: Run
    met: bool | None  # whether it meets the budget; None without a budget


def run_table(report: Report, rows: Sequence[RunRow], limits: Sequence[Limit] = ()) -> TableBlock:
    runs = [row.run for row in rows]
    digits = Column("digits", [digits_cell(report, run.output.digits) for run in runs])
    worst = Column("worst", [digits_cell(report, _worst_sample(run)) for run in runs])
    asked = any(limit.key == "min_agreement" for limit in limits)
    agreements = [least_agreement(run, asked) for run in runs]
    agree = Column("agree", [Cell(percent(each, 1)) for each in agreements])
    weights = Column("weights", [Cell(size(run.weight_bytes)) for run in runs])
    total = Column("bytes", [Cell(size(run.bytes)) for run in runs])
    columns = [Column("dtype", [Cell(row.name) for row in rows], "text")]
    if len(rows) == 1 and is_converted(report, runs[0]) and not runs[0].varied:
        columns = []  # no dtype was chosen, and the answer names the file
    if is_absolute(limits):
        columns.append(Column("max error", [Cell(largest_error(run)) for run in runs]))
    if leading := list(vector_columns(runs)):
        columns += leading
        if any(y.kl_divergence is not None for run in runs for y in run.outputs):
            columns.append(Column("top-1", [Cell(percent(_top_one(run), 1)) for run in runs]))
        columns += [digits, _optional(worst), _minor(weights), _optional(total)]
    else:
        columns += [digits, _minor(worst)]
        if any(each is not None for each in agreements):
            columns.append(_minor(agree))
        columns += [_optional(weights), total]
    if rows[0].met is not None:
        met = [Cell("met", "good") if row.met else Cell("missed", "bad") for row in rows]
        columns.append(Column("budget", met, "text"))
    if all(layer.error_share is None for run in runs for layer in run.layers):
        return TableBlock(columns)
    shares, modules = map(list, zip(*map(_blame, runs), strict=True))
    columns.append(Column("share", shares, optional=True))
    return TableBlock([*columns, Column("most to blame", modules, "name")])


def is_absolute(limits: Sequence[Limit]) -> bool:
    """Whether a budget limits the outputs' absolute error."""
    return any(limit.key == "max_abs_error" and limit.glob is None for limit in limits)


def largest_error(run: Run) -> str:
    return f"{max(output.max_abs_error or 0.0 for output in run.outputs):.3g}"


def _optional(column: Column) -> Column:
    return replace(column, optional=True)


def _minor(column: Column) -> Column:
    return replace(column, minor=True)


def least_agreement(run: Run, asked: bool = False) -> float | None:
    """Of the outputs that pick a class. A budget that limits it is taken to say that all do."""
    return _least(output.agreement for output in run.outputs if asked or output.classifies)


def _top_one(run: Run) -> float | None:
    return _least(output.agreement for output in run.outputs if output.kl_divergence is not None)


def _worst_sample(run: Run) -> float | None:
    return _least(output.worst_sample_digits for output in run.outputs)


def _least(values: Iterable[float | None]) -> float | None:
    """Over the outputs, because a budget applies to every output."""
    return min((value for value in values if value is not None), default=None)


def _blame(run: Run) -> tuple[Cell, Cell]:
    shares = module_shares(run)
    cause = root_cause(run)
    if cause and cause.code == "input_error":
        shares = {OWN_ERROR: shares.get(OWN_ERROR, 0.0)}
    elif cause:  # blame the layers whose widening cures it, even if their share is 0
        suspects = [owner(run, name) for name in cause.blamed or [cause.layer]]
        shares = {module: shares.get(module, 0.0) for module in suspects}
    module = max(shares, key=shares.__getitem__)
    share = percent(shares[module]) if shares[module] else ""
    return Cell(share), Cell(module if cause or share else "", "bad" if cause else "plain")
