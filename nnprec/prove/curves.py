"""Activations as tables of bounds, whatever steps they are spelt in.

A sigmoid's steps read the same value several times, which intervals take for several values. That
costs little on a narrow interval. So a chain of elementwise steps with a single source is bounded
once, on thousands of narrow cells that cover every number, and a box then looks its cells up.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnprec.engine.rounder import Rounder
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array, Shape
from nnprec.precision.rules import LookUp
from nnprec.precision.table import Table
from nnprec.prove import intervals
from nnprec.prove.forms import Form
from nnprec.prove.intervals import LARGEST, ZERO, Interval
from nnprec.prove.roundings import may_overflow, rounded
from nnprec.prove.steps import Enclosed

_VALUES = 2**14  # cells times channels
_FEWEST_CELLS = 256
_MOST_CHANNELS = 256  # a step with more constants is left to the rules for single steps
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
    channels: dict[int, Shape] = {}
    results = {index for layer in graph.layers for index in layer.results}
    for node in graph.nodes:
        varying = [arg for arg in node.args if not graph.nodes[arg].constant]
        own = {sources.get(arg, arg) for arg in varying}
        if len(own) != 1 or not (node.primitive.elementwise or node.op == "cast"):
            continue
        constants = (graph.nodes[arg].shape for arg in node.args if arg not in varying)
        shape = np.broadcast_shapes(*(channels.get(arg, ()) for arg in varying), *constants)
        if math.prod(shape) > _MOST_CHANNELS:
            continue
        if _bends(table, node, varying) or not bent.isdisjoint(varying):
            bent.add(node.index)
        if node.index in bent or node.index not in results:  # a straight layer starts no curve
            sources[node.index], channels[node.index] = own.pop(), shape
    return {i: source for i, source in sources.items() if i in bent and graph.nodes[i].op != "cast"}


def _bends(table: Table, node: Node, varying: Sequence[int]) -> bool:
    """A ReLU's `maximum` does too, but has a tighter rule of its own."""
    if node.kind is Kind.PRODUCT:
        return len(varying) > 1 or (node.op == "div" and varying[0] == node.args[1])
    looked_up = isinstance(table.rules.get(node.index), LookUp)
    return looked_up or node.kind is Kind.FUNCTION or node.primitive.decides


def curves_of(
    table: Table, sources: Mapping[int, int], constants: Mapping[int, Enclosed]
) -> dict[int, "CurveBounds"]:
    """By their last steps. Equal ones, such as a recurrent layer's, share their tables."""
    made: dict[Hashable, CurveBounds] = {}
    curves = {}
    for end, source in sources.items():
        steps = _chain(table.graph, source, end)
        if (key := _identity(table, source, steps, constants)) not in made:
            made[key] = CurveBounds(table, source, steps, constants)
        curves[end] = made[key]
    return curves


def _chain(graph: Graph, source: int, end: int) -> list[Node]:
    """The steps after the source, in order."""
    found, waiting = set[int](), [end]
    while waiting:
        index = waiting.pop()
        if index != source and index not in found and not graph.nodes[index].constant:
            found.add(index)
            waiting += graph.nodes[index].args
    return [graph.nodes[index] for index in sorted(found)]


def _identity(
    table: Table, source: int, steps: Sequence[Node], constants: Mapping[int, Enclosed]
) -> Hashable:
    """All that a curve's tables depend on."""
    places = {source: -1} | {node.index: place for place, node in enumerate(steps)}

    def operand(index: int) -> Hashable:
        if index in places:
            return places[index]
        x = constants[index]
        points = x.exact.bounds.low, x.error.bounds.low, x.rounded.low
        return tuple((point.shape, point.tobytes()) for point in points)

    def step(node: Node) -> Hashable:
        rounding = Rounder(table.rules).method(node), table.steps.get(node.index)
        own = _answers_for(table.graph, steps[-1], node)
        return node.op, node.integer, len(node.shape), rounding, own, *map(operand, node.args)

    return tuple(map(step, steps))


def _answers_for(graph: Graph, end: Node, step: Node) -> bool:
    """Whether an overflow in the step is this curve's to report. A layer's result has its own."""
    return step.layer == end.layer or not graph.layers[step.layer].results


class CurveBounds:
    def __init__(
        self, table: Table, source: int, steps: Sequence[Node], constants: Mapping[int, Enclosed]
    ) -> None:
        self._table, self._source, self._steps = table, source, steps
        read = {arg for node in self._steps for arg in node.args} & constants.keys()
        self._constants = {
            i: Cells(x.exact.bounds, x.rounded, x.error.bounds, ZERO)
            for i, x in constants.items()
            if i in read
        }
        ones = (1,) * (1 + len(steps[-1].shape))
        channels = np.broadcast_shapes(ones, *(constants[i].rounded.low.shape for i in read))
        self._channels = np.arange(math.prod(channels)).reshape(channels)
        half = max(_VALUES // self._channels.size, _FEWEST_CELLS) // 2
        edges = _CLOSE * np.sinh(np.linspace(0, math.asinh(_FAR / _CLOSE), half))
        self._edges = self._cut(np.concatenate([-edges[:0:-1], edges]))

        cells, undecided, overflowing = self._on(Interval(self._edges[:-1], self._edges[1:]))
        # Where a decision changes, g may jump: by its whole range there, less what a slope gave.
        gaps = cells.exact.width + cells.slope.size * np.diff(self._edges)[:, None]
        self._jumps = _Runs(np.where(undecided, gaps, 0.0), np.add)
        self._overflowing = _Runs(overflowing, np.logical_or)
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

    def may_overflow(self, x: Enclosed) -> Array:
        return self._overflowing.over(*self._places(x.simulated))

    def _places(self, x: Interval) -> tuple[Array, Array, Array]:
        """The first and the last cell, and the channel."""
        most = len(self._edges) - 2
        first = np.clip(np.searchsorted(self._edges, x.low, "right") - 1, 0, most)
        last = np.clip(np.searchsorted(self._edges, x.high, "left") - 1, first, most)
        return first, last, self._channels

    def _over(self, x: Interval) -> tuple[Cells, Array]:
        """And the sum of g's jumps. Past the last cell, nothing is known."""
        places = self._places(x)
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
    def _on(self, cells: Interval) -> tuple[Cells, Array, Array]:
        """As (cells, channels), with where a decision changes and where a step may overflow."""
        shape, end = (len(cells.low), *self._channels.shape[1:]), self._steps[-1]
        x = cells.each(lambda ends: ends.reshape(-1, *[1] * (len(shape) - 1)))
        found = {**self._constants, self._source: Cells(x, x, ZERO, Interval.of(1.0))}
        undecided, overflowing, broken = np.zeros((3, *shape), bool)
        for node in self._steps:
            operands = [found[arg] for arg in node.args]
            y, unrounded = self._step(node, operands)
            found[node.index] = y
            broken |= ~np.isfinite(y.exact.size + y.simulated.size + y.error.size)
            if not node.primitive.exact:
                for each in (*operands, y):
                    broken |= (each.exact | each.simulated).size >= LARGEST
            if node.primitive.decides:
                undecided |= y.exact.width > 0
            if _answers_for(self._table.graph, end, node):
                overflowing |= may_overflow(self._table, node, unrounded)

        def flat(values: Array) -> Array:
            return values.reshape(len(values), -1)

        rows = (y.where(~broken, math.nan).each(flat) for y in found[end.index])
        return Cells(*rows), flat(undecided), flat(overflowing)

    def _step(self, node: Node, operands: Sequence[Cells]) -> tuple[Cells, Interval]:
        """With the simulated value before its rounding."""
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
        unrounded &= y + error
        result, own = rounded(self._table, node, unrounded, simulated)
        return Cells(y, result, (error + own) & (result - y), slope), unrounded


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
