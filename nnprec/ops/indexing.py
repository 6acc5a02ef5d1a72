"""Reading by position."""

import math
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops.positions import indices, positions


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[*(slice(None),) * normalize_axis_index(axis, x.ndim), part]


def entry(x: Tensor, index: int) -> Tensor:
    """x[index], which has one axis fewer."""
    return x[index : index + 1].reshape(*x.shape[1:])


def from_start(index: Tensor, length: int) -> Tensor:
    """Negative indices made positive. Looking them up also checks their range."""
    return indices(index, positions(length)).take(index)


def gather_elements(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """y[i, j] = x[i, index[i, j]], for axis 1."""
    axis = normalize_axis_index(axis, x.ndim)
    corner = [slice(1 if each == axis else n) for each, n in enumerate(index.shape)]
    starts = indices(x, positions(*x.shape)[tuple(corner)])
    offsets = from_start(index, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    return x.reshape(x.node.size).take((starts + offsets).broadcast_to(index.shape))


def picked(parts: Sequence[Tensor], sources: Array) -> Tensor:
    """The values at these positions, which count through all the parts."""
    pool = concat([x.reshape(x.node.size) for x in parts], 0)
    return pool.take(indices(pool, sources))


def triangle(x: Tensor, shift: int, *, upper: bool) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonal = indices(x, positions(columns)) - indices(x, positions(rows, 1))
    return (diagonal < shift if upper else diagonal > shift).select(0, x)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape(*(n for length in x.shape for n in (1, length)))
    tiled = spread.broadcast_to(tuple(n for pair in pairs for n in pair))
    return tiled.reshape(*map(math.prod, pairs))
