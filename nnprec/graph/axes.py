"""Follows an axis back through steps that may merge it with others, or split those again."""

import math
from typing import NamedTuple

from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Reach
from nnprec.numerics.arrays import Shape


class Axis(NamedTuple):
    """By how it runs through a tensor's values in row-major order, which no reshape changes."""

    stride: int
    length: int

    @classmethod
    def of(cls, shape: Shape, position: int) -> "Axis":
        return cls(math.prod(shape[position:][1:]), shape[position])

    def within(self, shape: Shape) -> int | None:
        """The position, from the right, of the axis that this is all or part of."""
        for position in range(-1, -len(shape) - 1, -1):
            stride, length = Axis.of(shape, position)
            if self.stride % stride == 0 and stride * length % (self.stride * self.length) == 0:
                return position
        return None


def axis_before(node: Node, source: Node, axis: Axis) -> Axis | None:
    """Where an axis of a step's result lies in an operand. None if the step makes or mixes it.

    A slice or a concatenation along the axis changes its length.
    """
    moves = node.op in ("reshape", "transpose", "broadcast", "slice", "concat", "take")
    if not (moves or node.primitive.reach is Reach.PLACE) or not (node.size and source.size):
        return None
    if axis.length == 1:
        return Axis(1, 1)
    if node.op == "reshape":
        return axis
    position = axis.within(node.shape)
    if position is None or position < -len(source.shape) or (node.op, position) == ("take", -2):
        return None
    now = Axis.of(node.shape, position)
    if node.op == "transpose":
        position = node.attrs["axes"][position]
    then = Axis.of(source.shape, position)
    if then.length == now.length:
        return Axis(axis.stride // now.stride * then.stride, axis.length)
    return then if axis == now and node.op in ("slice", "concat") else None
