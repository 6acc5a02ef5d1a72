"""Tables of layers. A large model shows its modules, or its blocks and its kinds of module.

Blocks and kinds both go by module paths.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nnprec.errors import counted, listed
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.report.document import Cell, Column, Document, Heading, Paragraph, TableBlock, grouped
from nnprec.report.findings import (
    OWN_ERROR,
    line_of,
    module_shares,
    noise_share,
    root_cause,
)
from nnprec.report.grouping import FITS, Group, ModulePlace, folded, members_of, places
from nnprec.report.phrases import (
    amount,
    counts_from_storage,
    digits_cell,
    figure,
    is_exact,
    percent,
    relative_error,
    title,
)
from nnprec.results import LayerResult, Report, Run

_VISIBLE = 0.0005  # a smaller share prints as 0.0%
_NOTABLE = 0.005  # a smaller one prints as <1%
_MOST_KINDS = 16
_LARGEST = 2  # modules that are named
_SOURCES = 6  # rows, of where a training step's error arises


class LayerRow(Group):
    """Of any run's `layers`. It has the digits of its last layer and the sum of the shares."""

    def layer(self, run: Run) -> LayerResult:
        return run.layers[self.members[-1]]

    def share(self, run: Run) -> float:
        return sum(run.layers[index].error_share or 0 for index in self.members)

    def is_flawless(self, run: Run) -> bool:
        """As token numbers and masks are."""
        return not self.share(run) and all(run.layers[i].max_abs_error == 0 for i in self.members)


class Outline(NamedTuple):
    """How a model is tabled. `kinds` are there only if the `rows` are blocks."""

    title: str
    rows: list[LayerRow]
    kinds: Sequence[LayerRow] = ()


def outline(runs: Sequence[Run], most_blocks: int | None) -> Outline:
    """By layer, by module or by block, whichever first fits. With no limit, every layer."""
    rows = choose_rows(runs, None if most_blocks is None else len(runs[0].layers))
    if most_blocks is None or len(rows) <= FITS:
        by_module = any(row.name != row.layer(runs[0]).name for row in rows)
        return Outline("module" if by_module else "layer", rows)
    shown = sorted(index for row in rows for index in row.members)
    layers = runs[0].layers
    seen = {"", *(layers[index].module for index in shown)}
    moving = [i for i, layer in enumerate(layers) if layer.module not in seen]  # such as a lookup
    blocks = _by_block(runs, sorted(shown + moving), most_blocks)
    erring = [row for row in blocks if not all(map(row.is_flawless, runs))]
    return Outline("block", erring or blocks, _by_kind(runs, shown))


def choose_rows(runs: Sequence[Run], limit: int | None) -> list[LayerRow]:
    """At most `limit` rows if the model is large; every layer if there is no limit."""
    layers = runs[0].layers
    rows = [LayerRow(layer.name, (index,)) for index, layer in enumerate(layers)]
    if limit is None or len(rows) <= FITS:
        return rows
    notable = {output.name for run in runs for output in run.outputs}
    notable |= {cause.layer for run in runs if (cause := root_cause(run))}

    def importance(row: LayerRow) -> tuple[bool, float]:
        named = any(layers[index].name in notable for index in row.members)
        return named, sum(row.share(run) for run in runs)

    rows = [row for row in rows if not row.layer(runs[0]).moves_only or any(importance(row))]
    if len(rows) <= FITS:
        return rows
    modules = grouped(
        (row.members[0] for row in rows), lambda i: layers[i].module or layers[i].name
    )
    rows = [LayerRow(name, tuple(members)) for name, members in modules.items()]
    rows.sort(key=lambda row: row.members[-1])
    chosen = {rows[-1], *sorted(rows[:-1], key=importance, reverse=True)[: limit - 1]}
    return [row for row in rows if row in chosen]


def layer_table(report: Report, run: Run, outline: Outline) -> TableBlock:
    """One run's predicted and measured digits, and where its error arises."""
    rows, by_module = outline.rows, outline.title != "layer"
    layers = [row.layer(run) for row in rows]
    names = Column(outline.title, [Cell(row.name) for row in rows], "name")
    shares = Column("share", [_share_cell(row.share(run)) for row in rows])
    shown = {index for row in rows for index in row.members}
    if outline.kinds:  # the layers that are not shown only move data, and have no share
        shares = Column("share", _share_cells([row.share(run) for row in rows]))
    elif rest := [layer for index, layer in enumerate(run.layers) if index not in shown]:
        names.cells.append(Cell(counted(len(rest), "other layer"), "quiet"))
        shares.cells.append(_share_cell(sum(layer.error_share or 0 for layer in rest)))
    columns = [names]
    if not by_module:
        columns.append(_remarks("type", [layer.type for layer in layers]))
    if report.step:
        columns.append(_remarks("pass", [*map(pass_of, layers)]))
    is_mixed = len({layer.storage for layer in run.layers}) > 1
    if is_mixed and any(layer.storage != run.precision["storage"] for layer in layers):
        columns.append(_remarks("storage", [layer.storage for layer in layers]))
    columns.append(Column("predicted", [predicted_cell(report, x) for x in layers]))
    if run.output.digits is None:
        ranges = [interval_cell(report, x.predicted_digits, x.predicted_interval) for x in layers]
        columns.append(Column("95% range", ranges))
    elif run.input_limit:
        columns += [
            Column("measured", [_measured(report, x) for x in layers]),
            _lost(layers),
            Column("typical error", [Cell(amount(x.rms_error)) for x in layers], minor=True),
        ]
        if not by_module:
            columns.insert(-1, Column("adds", [_added(report, x) for x in layers]))
    else:
        columns.append(Column("measured", [_measured(report, x) for x in layers]))
        if run.output.digits_interval:
            ranges = [interval_cell(report, x.digits, x.digits_interval) for x in layers]
            columns.append(Column("95% range", ranges, minor=True))
        losses = counts_from_storage(report, run)
        columns.append(_lost(layers) if losses else _errors(layers))
        if losses and not by_module:
            columns.append(Column("adds", [_added(report, x) for x in layers], optional=True))
    if run.input_limit and run.input_limit.share == 1:  # no layer has a share
        return TableBlock(columns)
    if run.input_limit and (noise := noise_share(run)) and rows[0].members == (0,):
        shares.cells[0] = _share_cell(max(rows[0].share(run) - noise, 0.0))
        names.cells.append(Cell(OWN_ERROR, "quiet"))
        shares.cells.append(_share_cell(noise))
    return TableBlock([*columns, shares])


def digits_table(report: Report, outline: Outline) -> TableBlock:
    """Measured digits by layer and dtype."""
    rows = outline.rows
    digits = (
        Column(title(report, run), [digits_cell(report, row.layer(run).digits, 1) for row in rows])
        for run in report.runs
    )
    return TableBlock([Column(outline.title, [Cell(row.name) for row in rows], "name"), *digits])


def kind_table(report: Report, rows: Sequence[LayerRow]) -> Document:
    runs = [run for run in report.runs if run.sources]
    if not runs or sum(any(row.share(run) >= _VISIBLE for run in runs) for row in rows) < 2:
        return []
    alone = len(runs) == 1
    shares = (
        Column(
            run.dtype if len(report.runs) > 1 else "share",
            _share_cells([row.share(run) for row in rows], alone),
        )
        for run in runs
    )
    names = Column("kind", [Cell(row.name) for row in rows], "name")
    return [Heading("Shares by kind of module", "in all blocks"), TableBlock([names, *shares])]


def largest_shares(run: Run, blocks: Sequence[LayerRow]) -> Document:
    """One module of one block shows in neither table, unless it is that whole block."""
    ranked = sorted(module_shares(run).items(), key=lambda item: -item[1])[:_LARGEST]
    large = {name: share for name, share in ranked if share >= 0.05}
    if large.keys() <= {row.name for row in blocks}:
        return []
    named = [f"{name} ({percent(share)})" for name, share in large.items()]
    return [Paragraph(f"Most arises in {listed(named)}.")]


def pass_rows(runs: Sequence[Run], limit: int) -> Outline:
    """Those with the largest shares of a training step's error, largest first.

    Each pass has rows of its own: by module or, where those repeat in many blocks, by kind.
    """
    layers = runs[0].layers
    paths = _paths(layers)
    names = [path or x.name for path, x in zip(paths, layers, strict=True)]
    if is_large := len(set(paths)) > FITS:
        kinds = [place.kind for place in _places(layers)]
        modules = Counter(kind for kind, _ in set(zip(kinds, names, strict=True)))
        names = [kind if modules[kind] > 1 else x for kind, x in zip(kinds, names, strict=True)]
    found = grouped(range(len(layers)), lambda i: (names[i], layers[i].backward))
    rows = [LayerRow(name, tuple(members)) for (name, _), members in found.items()]
    shares = {row: sum(map(row.share, runs)) for row in rows}
    ranked = sorted((x for x in rows if shares[x] >= _NOTABLE), key=lambda row: -shares[row])
    return Outline("kind" if is_large else "module", ranked[:limit])


def pass_table(run: Run) -> Document:
    """Where a training step's error arises."""
    by, rows, _ = pass_rows([run], _SOURCES)
    if not rows:
        return []
    columns = [
        Column(by, [Cell(row.name) for row in rows], "name"),
        Column("pass", [Cell(pass_of(row.layer(run))) for row in rows], "text"),
        Column("share", [_share_cell(row.share(run)) for row in rows]),
    ]
    if any(lines := [_main_line(run, row) for row in rows]):
        columns.append(_remarks("line", lines))
    return [Heading("Largest shares of the error"), TableBlock(columns)]


def pass_of(layer: LayerResult) -> str:
    return "backward" if layer.backward else "forward"


def _main_line(run: Run, row: LayerRow) -> str:
    """That with the largest share."""
    lines = grouped(row.members, lambda index: line_of(run.layers[index]))
    rows = (LayerRow(line, tuple(members)) for line, members in lines.items())
    return max(rows, key=lambda each: (bool(each.name), each.share(run))).name


def block_names(layers: Sequence[LayerResult]) -> list[str]:
    """That of each layer's block."""
    return [place.block for place in _places(layers)]


def _by_block(runs: Sequence[Run], shown: Sequence[int], limit: int) -> list[LayerRow]:
    """From first to last."""
    found = _places(runs[0].layers)
    blocks = [Group(k, tuple(x)) for k, x in grouped(shown, lambda i: found[i].block).items()]
    blocks.sort(key=lambda block: block.members[-1])
    return [LayerRow(*block) for block in folded(blocks, limit)]


def _by_kind(runs: Sequence[Run], shown: Sequence[int]) -> list[LayerRow]:
    """In the model's order. Those with the least shares, or with none to see, are one last row."""
    found = _places(runs[0].layers)
    rows = [LayerRow(k, tuple(x)) for k, x in grouped(shown, lambda i: found[i].kind).items()]
    shares = {row: max(map(row.share, runs)) for row in rows}
    ranked = sorted((x for x in rows if shares[x] >= _VISIBLE), key=lambda row: -shares[row])
    named = set(ranked[: _MOST_KINDS - 1])
    rest = [row for row in rows if row not in named]
    if len(rest) < 2:
        return rows
    others = LayerRow(counted(len(rest), "other kind"), members_of(rest))
    return [*(row for row in rows if row in named), others]


def _places(layers: Sequence[LayerResult]) -> list[ModulePlace]:
    """A block's own steps, such as its residual sums, go by their type."""
    return [
        ModulePlace(block, kind or f"({layer.type})")
        for (block, kind), layer in zip(places(_paths(layers)), layers, strict=True)
    ]


def _paths(layers: Sequence[LayerResult]) -> list[str]:
    """Each one's module. A YAML layer is the module of its own backward steps."""
    has_modules = any(layer.module for layer in layers)
    own = {INPUT_LAYER, *(layer.module for layer in layers if layer.backward)}
    return [x.name if x.name in own or not has_modules else x.module for x in layers]


def _lost(layers: Sequence[LayerResult]) -> Column:
    return Column("lost", [Cell(figure(x.lost_digits)) for x in layers])


def _errors(layers: Sequence[LayerResult]) -> Column:
    """Where no format's rounding is a start from which to count losses."""
    texts = ("" if x.max_abs_error == 0 else relative_error(x.digits) for x in layers)
    return Column("error", [*map(Cell, texts)])


def _remarks(title: str, texts: Sequence[str]) -> Column:
    return Column(title, [Cell(text, "quiet") for text in texts], "text", optional=True)


def predicted_cell(report: Report, layer: LayerResult) -> Cell:
    if layer.beyond_first_order:
        return Cell("<1" if layer.beyond_first_order == "under_a_digit" else "n/a", "quiet")
    low, high = layer.predicted_interval or (0.0, 0.0)
    return Cell("exact") if 0 < low == high else digits_cell(report, layer.predicted_digits)


def _measured(report: Report, layer: LayerResult) -> Cell:
    """The reference may have fewer digits in this layer than at the outputs."""
    return Cell("exact") if layer.max_abs_error == 0 else digits_cell(report, layer.digits)


def interval_cell(report: Report, digits: float | None, ends: tuple[float, float] | None) -> Cell:
    if ends is None or is_exact(report, digits) or 0 < ends[0] == ends[1]:
        return Cell("")
    return Cell("-".join(map(figure, ends)), "quiet")


def _added(report: Report, layer: LayerResult) -> Cell:
    added = layer.added_lost_digits
    if added is None or is_exact(report, layer.digits):
        return Cell("")
    return Cell(f"{added:+z.2f}", "warning" if added >= 1 else "plain")


def _share_cell(share: float) -> Cell:
    return Cell(percent(share), bar=min(share, 1))


def _share_cells(shares: Sequence[float], bars: bool = True) -> list[Cell]:
    """To a tenth of a percent. The largest remainders are rounded up, so that they add to 100%."""
    tenths = [int(1000 * share) for share in shares]
    remainders = sorted(range(len(shares)), key=lambda i: tenths[i] - 1000 * shares[i])
    for index in remainders[: round(1000 * sum(shares)) - sum(tenths)]:
        tenths[index] += 1
    return [
        Cell(f"{count / 1000:.1%}", bar=min(share, 1) if bars else None)
        for count, share in zip(tenths, shares, strict=True)
    ]
