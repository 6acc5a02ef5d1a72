"""A stable softmax as one step. Its parts, bounded one by one, would forget that its sum is over 1.

An error dz of the logits moves p_i by p_i (1 - p_i) (dz_i - a mean of the other dz), with p taken
somewhere between z and z + dz. The rounding of z - max z counts as part of dz. With an error r in
each of the n powers and s in their sum, p moves by at most (r + n r + s) / (1 - n r - s) more.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Trait
from nnprec.numerics.arrays import Array
from nnprec.precision.table import Table
from nnprec.prove import intervals
from nnprec.prove.forms import Form
from nnprec.prove.intervals import STEP_ERROR, Interval
from nnprec.prove.roundings import may_overflow, rounded
from nnprec.prove.steps import Enclosed

_UNIT = Interval(np.zeros(()), np.ones(()))
_UNDERFLOW = 1e-300  # more than any power that float64 rounds to 0


class SoftmaxBounds(NamedTuple):
    shift: Node
    power: Node
    total: Node
    axes: tuple[int, ...]  # that it sums over, in arrays that have the boxes first

    @classmethod
    def ending_in(cls, graph: Graph, node: Node) -> Self | None:
        if node.op != "div" or node.constant or node.traits != Trait.PROBABILITY:
            return None
        power, total = graph.nodes[node.args[0]], origin(graph, node.args[1])
        if power.op != "exp" or total.op != "sum" or origin(graph, total.args[0]) is not power:
            return None
        shift = graph.nodes[power.args[0]]
        if shift.op != "sub" or origin(graph, shift.args[1]).op != "max":
            return None
        shape = graph.nodes[node.args[1]].shape
        return cls(shift, power, total, tuple(i + 1 for i, n in enumerate(shape) if n == 1))

    @property
    def source(self) -> int:
        return self.shift.args[0]

    def of(self, table: Table, z: Enclosed) -> Enclosed:
        """Before the division's own rounding."""
        _, shift_error = rounded(table, self.shift, self._shifted(z), ())
        dz = z.error.bounds + shift_error
        p = self._probabilities(z.between | (z.simulated + shift_error))
        most = Interval.of(np.clip(0.5, p.low, p.high))
        others = Interval(
            dz.low.min(self.axes, keepdims=True), dz.high.max(self.axes, keepdims=True)
        )
        own = self._own_error(table)
        error = (dz - others) * (most * (1.0 - most)) + own
        exact = self._probabilities(z.exact.bounds)
        simulated = (p + own) & Interval(np.zeros(()), np.asarray(math.inf))
        return Enclosed(Form(exact), Form(error), simulated)

    def may_overflow(self, table: Table, z: Enclosed) -> Array:
        """If its sum may, then nothing is known of its error."""
        in_powers = may_overflow(table, self.power, _UNIT)
        return np.asarray(may_overflow(table, self.shift, self._shifted(z)) | in_powers)

    def _shifted(self, z: Enclosed) -> Interval:
        top = np.asarray(z.simulated.high.max(self.axes, keepdims=True))
        return (z.simulated - top) | intervals.ZERO

    def _own_error(self, table: Table) -> Interval:
        count = table.graph.nodes[self.total.args[0]].shape[-1]
        power, power_error = rounded(table, self.power, _UNIT, ())
        terms = power.each(lambda end: np.full((1, count), end))
        total = intervals.apply(self.total, [terms])
        _, sum_error = rounded(table, self.total, total, [terms])
        lost = float(count * power_error.size + sum_error.size.max()) * (1 + STEP_ERROR)
        return Interval.within(
            (power_error.size + lost) / (1 - lost) if lost < 1 else math.nan
        ).outward()

    def _probabilities(self, z: Interval) -> Interval:
        """p_i is least where z_i is, and the others are at their most."""
        powers = intervals.RULES["exp"](z - z.high.max(self.axes, keepdims=True))
        low, high = powers.low, powers.high + _UNDERFLOW
        least, most = (x.sum(self.axes, keepdims=True) for x in (low, high))
        slack = most * math.prod(low.shape[axis] for axis in self.axes) * STEP_ERROR
        rest = Interval(np.maximum(least - low - slack, 0.0), most - high + slack)
        return Interval(low / (low + rest.high), high / (high + rest.low)).outward() & _UNIT
