"""Computes a large tensor's elementwise steps a slab at a time, to the same bits.

One step of a draw or of its bounds makes a dozen temporary arrays. In slabs they stay in the CPU's
cache, and take no memory to speak of.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from nnprec.engine.simulation import Step
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, Shape
from nnprec.precision.rules import Round
from nnprec.precision.table import Table

SLAB = 2**16  # values

Part = Callable[[Array], Array]  # of an array that broadcasts to the whole, what lies in one slab


def goes_by_slabs(node: Node, table: Table) -> bool:
    """Not if a value's rounding depends on others, as a scale does, or on its place's draw."""
    if node.size <= SLAB:
        return False
    if (rule := table.rules.get(node.index)) is None:
        return node.primitive.elementwise
    is_drawn = rule.rounding.mode == "stochastic" or table.layers[node.layer].storage.fixed
    is_plain = type(rule) is Round and not is_drawn
    return is_plain and (node.primitive.elementwise or node.op == "cast")


def in_slabs(step: Step, table: Table) -> Step:
    def sliced(node: Node, args: list[Array]) -> Array:
        if not goes_by_slabs(node, table):
            return step(node, args)
        shape = np.broadcast_shapes(*(x.shape for x in args))
        value = joined(shape, lambda part: step(node, [*map(part, args)]))
        assert value is not None
        return value

    return sliced


def joined(shape: Shape, compute: Callable[[Part], Array | None]) -> Array | None:
    """None stands for zeros, in a slab and in the whole."""
    whole = None
    for slab in _slabs(shape):
        if (value := compute(partial(_part, slab))) is None:
            continue
        if whole is None:
            whole = np.zeros(shape, value.dtype)
        whole = whole.astype(np.promote_types(whole.dtype, value.dtype), copy=False)
        whole[slab] = value
    return whole


def _slabs(shape: Shape) -> Iterator[tuple[slice, ...]]:
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= SLAB)
    rest, length = shape[axis + 1 :], shape[axis]
    count = -(-length // (SLAB // math.prod(rest)))
    for place in np.ndindex(shape[:axis]):
        for i in range(count):
            rows = slice(length * i // count, length * (i + 1) // count)
            yield *(slice(j, j + 1) for j in place), rows, *[slice(None)] * len(rest)


def _part(slab: Sequence[slice], x: Array) -> Array:
    own = zip(x.shape, slab[len(slab) - x.ndim :], strict=True)
    return np.asarray(x[tuple(rows if length > 1 else slice(None) for length, rows in own)])
