"""Tables of layers. A large model shows the modules that matter most, in the model's order."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.report.document import Cell, Column, Grid
from nnprec.report.phrases import (
    counted,
    digits_cell,
    figure,
    interval_cell,
    is_exact,
    percent,
    root_cause,
)
from nnprec.results import LayerResult, Report, Run

_FITS = 20  # layers that are shown one by one


@dataclass(frozen=True)
class LayerRow:
    """Layers by their index, which is the same in every run. The last gives the figures."""

    name: str
    members: tuple[int, ...]

    def layer(self, run: Run) -> LayerResult:
        return run.layers[self.members[-1]]

    def share(self, run: Run) -> float:
        return sum(run.layers[index].error_share or 0 for index in self.members)


def choose_rows(runs: Sequence[Run], limit: int | None) -> list[LayerRow]:
    """At most `limit` rows if the model is large; every layer if there is no limit."""
    layers = runs[0].layers
    rows = [LayerRow(layer.name, (index,)) for index, layer in enumerate(layers)]
    if limit is None or len(rows) <= _FITS:
        return rows
    notable = {output.name for run in runs for output in run.outputs}
    notable |= {cause.layer for run in runs if (cause := root_cause(run))}

    def importance(row: LayerRow) -> tuple[bool, float]:
        named = any(layers[index].name in notable for index in row.members)
        return named, sum(row.share(run) for run in runs)

    rows = [row for row in rows if not row.layer(runs[0]).moves_only or any(importance(row))]
    if len(rows) <= _FITS:
        return rows
    modules: dict[str, list[int]] = {}
    for row in rows:
        modules.setdefault(row.layer(runs[0]).module or row.name, []).extend(row.members)
    rows = sorted(
        (LayerRow(name, tuple(m)) for name, m in modules.items()), key=lambda r: r.members[-1]
    )
    chosen = {rows[-1], *sorted(rows[:-1], key=importance, reverse=True)[: limit - 1]}
    return [row for row in rows if row in chosen]


def layer_table(report: Report, run: Run, rows: Sequence[LayerRow]) -> Grid:
    """One run's predicted and measured digits, and where its error arises."""
    grouped = any(row.name != row.layer(run).name for row in rows)
    measured = run.output.digits is not None
    layers = [row.layer(run) for row in rows]
    columns = {Column("module" if grouped else "layer", "name"): [Cell(row.name) for row in rows]}
    if not grouped:
        columns[Column("type", "text", optional=True)] = [Cell(x.type, "quiet") for x in layers]
    if len({layer.storage for layer in run.layers}) > 1:
        storage = [Cell(layer.storage, "quiet") for layer in layers]
        columns[Column("storage", "text", optional=True)] = storage
    columns[Column("predicted")] = [digits_cell(report, x.predicted_digits) for x in layers]
    if measured:
        columns[Column("measured")] = [digits_cell(report, layer.digits) for layer in layers]
        if run.output.digits_interval:
            columns[Column("95% range")] = [interval_cell(report, layer) for layer in layers]
        columns[Column("lost")] = [Cell(figure(layer.lost_digits)) for layer in layers]
        if not grouped:
            columns[Column("adds", optional=True)] = [_added(report, layer) for layer in layers]
    columns[Column("share")] = [_share(row.share(run)) for row in rows]
    body = [list(cells) for cells in zip(*columns.values(), strict=True)]
    if hidden := len(run.layers) - sum(len(row.members) for row in rows):
        shown = {index for row in rows for index in row.members}
        rest = sum(x.error_share or 0 for index, x in enumerate(run.layers) if index not in shown)
        blanks = [Cell("")] * (len(columns) - 2)
        body.append([Cell(counted(hidden, "other layer"), "quiet"), *blanks, _share(rest)])
    return Grid(list(columns), body)


def digits_table(report: Report, rows: Sequence[LayerRow]) -> Grid:
    """Measured digits by layer and dtype."""
    return Grid(
        [Column("layer", "name"), *(Column(run.dtype) for run in report.runs)],
        [
            [Cell(row.name), *(digits_cell(report, row.layer(r).digits, 1) for r in report.runs)]
            for row in rows
        ],
    )


def is_abridged(run: Run, rows: Sequence[LayerRow]) -> bool:
    return len(rows) < len(run.layers)


def _added(report: Report, layer: LayerResult) -> Cell:
    added = layer.added_lost_digits
    if added is None or is_exact(report, layer.digits):
        return Cell("")
    return Cell(f"{added:+z.2f}", "warning" if added >= 1 else "plain")


def _share(share: float) -> Cell:
    return Cell(percent(share), bar=min(share, 1))
