"""Exact arithmetic on integer tensors, and the ways into them."""

import numpy as np

from nnprec.graph.tensor import Tensor


def truncate(x: Tensor) -> Tensor:
    if x.integer:
        return x
    size = abs(x).to_integer()
    return (x < 0.0).select(-size, size)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    shape = np.broadcast_shapes(a.shape, b.shape)
    operands = a.with_rank(len(shape)), b.with_rank(len(shape))
    # Marked as an integer, the quotient escapes rounding.
    return a.builder.emit("div", operands, shape, integer=True).apply("floor")


def truncated_divide(a: Tensor, b: Tensor) -> Tensor:
    size = floor_divide(abs(a), abs(b))
    return (a * b < 0).select(-size, size)


def wrap(x: Tensor, lowest: int, highest: int) -> Tensor:
    """x as a two's complement type of that range holds it."""
    period = x.builder.literal(highest - lowest + 1, integer=True)
    return x - floor_divide(x - lowest, period) * period


def argmax(x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """The axis stays, with length 1. The index is in range even where x holds a NaN."""
    top = x.shape[axis] - 1
    if top < 0:
        raise ValueError("no values to choose from")
    x = x.moveaxis(axis, -1)
    ranks = x.builder.literal(np.arange(top + 1)[:: 1 if last else -1], integer=True)
    best = (x.apply("equal", x.max()) * ranks).max().moveaxis(-1, axis)
    return best if last else top - best
