"""A large model's layers in groups: by block, and by kind of module. Both go by module paths."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnprec.graph.nodes import INPUT_LAYER
from nnprec.report.grouping import grouped
from nnprec.report.phrases import counted
from nnprec.results import LayerResult, Run

TOP_LEVEL = "(top level)"
VISIBLE = 0.0005  # a smaller share prints as 0.0%
_MOST_KINDS = 16
_MOST_SERIES = 16  # such as the embedding, the encoder's blocks and the head
_BLOCK_ENDS = (re.compile(r"(?:^|\.)\d+(?=\.|$)"), re.compile(r"\d+(?=[./]|$)"))  # h.3, block3


@dataclass(frozen=True)
class LayerRow:
    """A layer, or a group, which has the digits of its last layer and the sum of the shares."""

    name: str
    members: tuple[int, ...]  # indices into any run's `layers`

    def layer(self, run: Run) -> LayerResult:
        return run.layers[self.members[-1]]

    def share(self, run: Run) -> float:
        return sum(run.layers[index].error_share or 0 for index in self.members)

    def is_flawless(self, run: Run) -> bool:
        """As token numbers and masks are."""
        return not self.share(run) and all(run.layers[i].max_abs_error == 0 for i in self.members)


class _Place(NamedTuple):
    block: str  # model.layers.3, or a module outside the blocks
    kind: str  # mlp.up_proj


def by_block(runs: Sequence[Run], shown: Sequence[int], limit: int) -> list[LayerRow]:
    """From first to last. Past `limit` blocks, neighbours merge. Lone modules keep their rows."""
    places = _places(runs[0].layers)
    rows = [LayerRow(k, tuple(x)) for k, x in grouped(shown, lambda i: places[i].block).items()]
    rows.sort(key=lambda row: row.members[-1])
    series = _series(rows)
    series = series if len(series) <= _MOST_SERIES else [rows]
    lengths = [len(each) for each in series if len(each) > 1]
    step = 1
    while sum(-(-length // step) for length in lengths) > max(limit, len(lengths)):
        step += 1
    return [_merged(each[i : i + step]) for each in series for i in range(0, len(each), step)]


def by_kind(runs: Sequence[Run], shown: Sequence[int]) -> list[LayerRow]:
    """In the model's order. Those with the least shares, or with none to see, are one last row."""
    places = _places(runs[0].layers)
    rows = [LayerRow(k, tuple(x)) for k, x in grouped(shown, lambda i: places[i].kind).items()]
    shares = {row: max(map(row.share, runs)) for row in rows}
    ranked = sorted((x for x in rows if shares[x] >= VISIBLE), key=lambda row: -shares[row])
    named = set(ranked[: _MOST_KINDS - 1])
    rest = [row for row in rows if row not in named]
    if len(rest) < 2:
        return rows
    others = LayerRow(counted(len(rest), "other kind"), _members(rest))
    return [*(row for row in rows if row in named), others]


def block_names(layers: Sequence[LayerResult]) -> list[str]:
    """That of each layer's block."""
    return [place.block for place in _places(layers)]


def _places(layers: Sequence[LayerResult]) -> list[_Place]:
    """A block is the shortest numbered start of a path that holds at most half of the layers."""
    has_modules = any(layer.module for layer in layers)
    paths = [
        x.module or (x.name if x.name == INPUT_LAYER or not has_modules else "") for x in layers
    ]
    starts = {
        path: [*dict.fromkeys(path[: m.end()] for ends in _BLOCK_ENDS for m in ends.finditer(path))]
        for path in set(paths)
    }
    sizes = Counter(start for path in paths for start in starts[path])

    def place(path: str, layer: LayerResult) -> _Place:
        block = next((start for start in starts[path] if 2 * sizes[start] <= len(layers)), None)
        if block is None:
            return _Place(path or TOP_LEVEL, path or TOP_LEVEL)
        # Experts are one kind. A block's own steps, such as its residual sums, go by their type.
        inner = re.sub(r"(?<=experts\.)\d+", "*", path[len(block) + 1 :])
        return _Place(block, inner or f"({layer.type})")

    return list(map(place, paths, layers))


def _series(rows: Sequence[LayerRow]) -> list[list[LayerRow]]:
    """Neighbours whose names differ only in their last number."""
    series: list[list[LayerRow]] = []
    for row in rows:
        if not series or _stem(series[-1][0]) != _stem(row):
            series.append([])
        series[-1].append(row)
    return series


def _stem(row: LayerRow) -> str:
    return row.name.rstrip("0123456789")


def _merged(rows: Sequence[LayerRow]) -> LayerRow:
    first, last = rows[0], rows[-1]
    if first is last:
        return first
    alike = all(_stem(row) == _stem(first) != row.name for row in rows)
    end = f"-{last.name.removeprefix(_stem(first))}" if alike else f" to {last.name}"
    return LayerRow(first.name + end, _members(rows))


def _members(rows: Sequence[LayerRow]) -> tuple[int, ...]:
    return tuple(sorted(index for row in rows for index in row.members))
