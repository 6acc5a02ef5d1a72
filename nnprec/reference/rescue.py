"""Carries values that leave float64's range in mpmath, for just as long as they are outside it."""

from collections.abc import Mapping

import numpy as np

from nnprec.errors import UserError
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array
from nnprec.reference.arithmetic import Arithmetic

_TINY = 1e-290  # below this, a double-double's low part underflows
_MOST_TERMS = 2e7  # of a dot product in mpmath, for one evaluation


def overflowed(node: Node, value: Array, args: list[Array]) -> Array:
    if not node.primitive.has(Fact.OVERFLOWS):
        return np.zeros(value.shape, bool)
    if node.primitive.accumulates:
        return ~np.isfinite(value) & all(np.isfinite(x).all() for x in args)
    regular = np.isfinite(args[0]) & np.isfinite(args[-1])
    if node.primitive.pole is not None:
        regular &= args[-1] != node.primitive.pole
    return np.asarray(np.isinf(value) & regular)


def underflowed(node: Node, value: Array, args: list[Array]) -> Array:
    if not node.primitive.has(Fact.UNDERFLOWS):
        return np.zeros(value.shape, bool)
    regular = [np.isfinite(x) & (x != 0) for x in (args[0], args[-1])]
    return np.asarray((np.abs(value.real) < np.float64(_TINY)) & regular[0] & regular[1])


def misses_tiny_values(graph: Graph, node: Node, values: Mapping[int, Array]) -> Array | None:
    """An underflow is harmless until something divides by it or takes its logarithm."""
    if node.primitive.pole != 0 or graph.nodes[node.args[-1]].constant:
        return None
    operand = values[node.args[-1]]
    tiny = (np.abs(operand.real) < _TINY).reshape(len(operand), -1).any(1)
    if not tiny.any():
        return None
    vanished = np.zeros_like(tiny)
    for step in graph.ancestors(node.args[-1:]):
        if not step.constant and step.primitive.has(Fact.UNDERFLOWS):
            if not all(i in values for i in (step.index, *step.args)):  # of an earlier stage
                return np.asarray(tiny)
            places = underflowed(step, values[step.index], [values[arg] for arg in step.args])
            vanished |= places.reshape(len(tiny), -1).any(1)
    return np.asarray(tiny & vanished)


class Rescue:
    """A step whose values are the usual arithmetic's, or mpmath's where those will not do."""

    def __init__(self, graph: Graph, usual: Arithmetic, wide: Arithmetic) -> None:
        self.graph, self.usual, self.wide = graph, usual, wide

    def step(self, node: Node, args: list[Array]) -> Array:
        if node.op == "dot":
            args = [self._back(x, beside_others=True) for x in args]
        if all(x.dtype != object for x in args):
            value = self.usual.step(node, args)
            if not (overflowed(node, value, args) | underflowed(node, value, args)).any():
                return value
        if node.op == "dot" and node.size * args[0].shape[-1] > _MOST_TERMS:
            layer = self.graph.layers[node.layer].name
            cause = (
                f"the exact values in '{layer}' are beyond float64, in a layer too large for mpmath"
            )
            raise UserError(cause, hint="scale the inputs, or use the stable variants before it")
        return self._back(self.wide.step(node, [self.wide.lift(x) for x in args]))

    def lower(self, value: Array) -> Array:
        return self.usual.lift(self.wide.lower(value)) if value.dtype == object else value

    def _back(self, value: Array, beside_others: bool = False) -> Array:
        """In the usual arithmetic, if it fits. In a sum, tiny terms vanish beside ordinary ones."""
        if value.dtype != object:
            return value
        lowered = self.wide.lower(value)
        sizes = np.abs(lowered.real)
        tiny = (sizes < _TINY) & (value != 0).astype(bool)
        if beside_others:
            tiny &= sizes.max(-1, keepdims=True, initial=0) < _TINY**0.5
        huge = np.isnan(sizes) & (abs(value) > 0).astype(bool)
        return value if (tiny | huge).any() else self.usual.lift(lowered)
