"""Activations as tables of bounds, whatever steps they are spelt in.

A sigmoid's steps read the same value several times, which intervals take for several values. That
costs little on a narrow interval. So a chain of elementwise steps with a single source is bounded
once, on thousands of narrow cells that cover every number, and a box then looks its cells up.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import LookUp
from nnprec.precision.table import Table
from nnprec.prove import intervals
from nnprec.prove.forms import Form
from nnprec.prove.intervals import ZERO, Interval
from nnprec.prove.roundings import rounded
from nnprec.prove.steps import Enclosed

_VALUES = 2**14  # cells times channels
_FEWEST_CELLS = 256
_CLOSE, _FAR = 1e-3, 1e12  # cells grow in proportion to |x| between these
_PARTS, _CUTS = 64, 8  # a cell in which a decision changes is cut, to 2^-48 of its width


class Cells(NamedTuple):
    """Bounds on a curve g, for every x in a cell or in a run of cells."""

    exact: Interval
    simulated: Interval
    error: Interval  # if x itself has none
    slope: Interval


def curve_sources(table: Table) -> dict[int, int]:
    """For each step of a curve, from its first bend on, the node that is its only source."""
    graph, sources, bent = table.graph, dict[int, int](), set[int]()
    results = {index for layer in graph.layers for index in layer.results}
    for node in graph.nodes:
        varying = [arg for arg in node.args if not graph.nodes[arg].constant]
        own = {sources.get(arg, arg) for arg in varying}
        if len(own) != 1 or not (node.primitive.elementwise or node.op == "cast"):
            continue
        if _bends(table, node, varying) or not bent.isdisjoint(varying):
            bent.add(node.index)
        if node.index in bent or node.index not in results:  # a straight layer starts no curve
            sources[node.index] = own.pop()
    return {i: source for i, source in sources.items() if i in bent and graph.nodes[i].op != "cast"}


def _bends(table: Table, node: Node, varying: Sequence[int]) -> bool:
    """A ReLU's `maximum` does too, but has a tighter rule of its own."""
    if node.kind is Kind.PRODUCT:
        return len(varying) > 1 or (node.op == "div" and varying[0] == node.args[1])
    looked_up = isinstance(table.rules.get(node.index), LookUp)
    return looked_up or node.kind is Kind.FUNCTION or node.primitive.decides


class Curve:
    def __init__(
        self, table: Table, source: int, end: int, constants: Mapping[int, Enclosed]
    ) -> None:
        self._table, self._source, self._end = table, source, end
        steps = table.graph.ancestors([end], given={source})
        self._steps = [node for node in steps if not node.constant and node.index != source]
        read = {arg for node in self._steps for arg in node.args} & constants.keys()
        self._constants = {
            i: Cells(x.exact.bounds, x.rounded, x.error.bounds, ZERO)
            for i, x in constants.items()
            if i in read
        }
        ones = (1,) * (1 + len(table.graph.nodes[end].shape))
        channels = np.broadcast_shapes(ones, *(constants[i].rounded.low.shape for i in read))
        self._channels = np.arange(math.prod(channels)).reshape(channels)
        half = max(_VALUES // self._channels.size, _FEWEST_CELLS) // 2
        edges = _CLOSE * np.sinh(np.linspace(0, math.asinh(_FAR / _CLOSE), half))
        self._edges = self._cut(np.concatenate([-edges[:0:-1], edges]))

        cells, undecided = self._on(Interval(self._edges[:-1], self._edges[1:]))
        # Where a decision changes, g may jump: by its whole range there, less what a slope gave.
        gaps = cells.exact.width + cells.slope.size * np.diff(self._edges)[:, None]
        self._jumps = _Runs(np.where(undecided, gaps, 0.0), np.add)
        self._runs = [(_Runs(x.low, np.minimum), _Runs(x.high, np.maximum)) for x in cells]

    def of(self, x: Enclosed) -> Enclosed:
        """The error is what the slope makes of x's, and the curve's own at the simulated x."""
        within, jumps = self._over(x.exact.bounds)
        simulated, _ = self._over(x.simulated)
        between, crossed = self._over(x.between)
        own = simulated.error + Interval.within(np.where(x.error.bounds.is_zero, 0.0, crossed))
        known = simulated.simulated - within.exact
        error = Form.combination([(x.error, between.slope, 0.0)], own, known)
        middle = x.exact.bounds.middle
        start = self._over(Interval.of(middle))[0].exact + Interval.within(jumps)
        exact = Form.combination([(x.exact, within.slope, middle)], start, within.exact)
        return Enclosed(exact, error, simulated.simulated)

    def _over(self, x: Interval) -> tuple[Cells, Array]:
        """And the sum of g's jumps. Past the last cell, nothing is known."""
        last = len(self._edges) - 2
        first_cells = np.clip(np.searchsorted(self._edges, x.low, "right") - 1, 0, last)
        last_cells = np.clip(np.searchsorted(self._edges, x.high, "left") - 1, first_cells, last)
        places = first_cells, last_cells, self._channels
        inside = (x.low >= self._edges[0]) & (x.high <= self._edges[-1])
        found = (Interval(low.over(*places), high.over(*places)) for low, high in self._runs)
        return Cells(*(each.where(inside, math.nan) for each in found)), self._jumps.over(*places)

    def _cut(self, edges: Array) -> Array:
        """A staircase changes in nearly every cell, and is cut only as far as memory allows."""
        cells, room = Interval(edges[:-1], edges[1:]), len(edges)
        for _ in range(_CUTS):
            chosen = self._on(cells)[1].any(1)
            room -= _PARTS * int(chosen.sum())
            if room < 0 or not chosen.any():
                break
            parts = np.linspace(cells.low[chosen], cells.high[chosen], _PARTS + 1, axis=1)
            cells, edges = (
                Interval(parts[:, :-1], parts[:, 1:]).each(np.ravel),
                np.append(edges, parts),
            )
        return np.unique(edges)

    @np.errstate(all="ignore")
    def _on(self, cells: Interval) -> tuple[Cells, Array]:
        """As (cells, channels), with where a decision changes within the cell."""
        shape = (len(cells.low), *self._channels.shape[1:])
        x = cells.each(lambda ends: ends.reshape(-1, *[1] * (len(shape) - 1)))
        found = {**self._constants, self._source: Cells(x, x, ZERO, Interval.of(1.0))}
        undecided, broken = np.zeros(shape, bool), np.zeros(shape, bool)
        for node in self._steps:
            found[node.index] = y = self._step(node, [found[arg] for arg in node.args])
            broken |= ~np.isfinite(y.exact.size + y.simulated.size + y.error.size)
            if node.primitive.decides:
                undecided |= y.exact.width > 0
        rows = (y.where(~broken, math.nan) for y in found[self._end])
        return Cells(*(y.each(lambda a: a.reshape(len(a), -1)) for y in rows)), undecided.reshape(
            len(undecided), -1
        )

    def _step(self, node: Node, operands: Sequence[Cells]) -> Cells:
        exact, simulated, errors, slopes = zip(*operands, strict=True)
        y, unrounded = intervals.apply(node, exact), intervals.apply(node, simulated)
        if node.kind is Kind.IDENTITY:
            error, slope = errors[0], slopes[0]
        else:
            error = intervals.carried(node, exact, simulated, errors) & (unrounded - y)
            slope = (
                ZERO
                if node.primitive.decides
                else intervals.carried(node, exact, exact, slopes, changes=False)
            )
        result, own = rounded(self._table, node, unrounded & (y + error), simulated)
        return Cells(y, result, (error + own) & (result - y), slope)


class _Runs:
    """Joins any run of a table's rows in a few steps, from the joins of runs of 2^k rows."""

    def __init__(self, rows: Array, join: np.ufunc) -> None:
        self._join, levels = join, [rows]
        for k in range(len(rows).bit_length() - 1):
            last = levels[-1]
            levels.append(np.concatenate([join(last[: -(2**k)], last[2**k :]), last[-(2**k) :]]))
        self._levels = np.array(levels)

    def over(self, first: Array, last: Array, columns: Array) -> Array:
        """The two runs may overlap, which only makes a sum of sizes too large."""
        k = np.frexp(last - first + 1)[1] - 1
        ends = self._levels[k, first, columns], self._levels[k, last + 1 - 2**k, columns]
        return np.asarray(self._join(*ends))
