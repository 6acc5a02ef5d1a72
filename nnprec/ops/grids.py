"""Reads an image at the points of a grid, whose coordinates run from -1 to 1."""

import math
from functools import reduce
from itertools import product
from operator import mul

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.indexing import entry
from nnprec.ops.integers import wrap
from nnprec.ops.linear import matmul
from nnprec.ops.positions import indices, positions
from nnprec.ops.resampling import cubic_far, cubic_near

_CUBIC_A = -0.75
_MAX_AXES = 3  # a point has 4^axes taps at most


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, *, corners: bool) -> Tensor:
    """x is (batch, channels, *space), and the grid (batch, *points, axes) with the last axis first.

    With `corners`, -1 and 1 are the centres of the outer pixels, and otherwise their outer edges.
    """
    batch, channels, *space = x.shape
    if not 0 < len(space) <= _MAX_AXES or (grid.shape[0], grid.shape[-1]) != (batch, len(space)):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit {list(x.shape)}")
    pixels, coordinates = x.moveaxis(1, -1).reshape(-1, channels), grid.moveaxis(-1, 0)
    by_axis = []
    for axis, length in enumerate(space):
        unit = entry(coordinates, len(space) - 1 - axis).reshape(batch, -1, 1) + 1.0
        at = unit * 0.5 * (length - 1) if corners else (unit * length - 1.0) * 0.5
        by_axis.append([_padded(*tap, length, padding, corners) for tap in _taps(at, mode)])
    terms = []
    for taps in product(*by_axis):
        row = indices(x, positions(batch, 1, 1))
        for (index, _), length in zip(taps, space, strict=True):
            row = row * length + index
        terms.append(pixels.take(row.reshape(batch, -1)) * reduce(mul, (w for _, w in taps)))
    return reduce(Tensor.__add__, terms).mT.reshape(batch, channels, *grid.shape[1:-1])


def affine_grid(theta: Tensor, space: list[int], *, corners: bool) -> Tensor:
    """Each pixel's own coordinates, through the (batch, axes, axes + 1) matrices."""
    columns = [theta.builder.literal(1.0)]
    for axis, length in enumerate(space):
        steps = indices(theta, 2 * positions(length, *(1,) * (len(space) - axis)) + 1 - length)
        columns.insert(0, steps / (length - corners) if length > 1 else steps - float(corners))
    points = concat([column.broadcast_to((*space, 1)) for column in columns], -1)
    moved = matmul(points.reshape(math.prod(space), -1), theta.mT)
    return moved.reshape(theta.shape[0], *space, len(space))


def _taps(at: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels around each point, and their weights."""
    if mode == "nearest":
        return [(at.apply("rint").to_integer(), indices(at, 1))]
    low = at.builder.mark(at.to_integer(), Trait.SEAMLESS)
    rest = at - low
    if mode == "linear":
        return [(low, 1.0 - rest), (low + 1, rest)]
    near = [cubic_near(_CUBIC_A, distance) for distance in (rest, 1.0 - rest)]
    before, after = (cubic_far(_CUBIC_A, distance) for distance in (rest + 1.0, 2.0 - rest))
    return [(low + i, weight) for i, weight in enumerate([before, *near, after], -1)]


def _padded(
    index: Tensor, weight: Tensor, length: int, padding: str, corners: bool
) -> tuple[Tensor, Tensor]:
    if padding == "zeros":
        weight = ((index > -1) * (index < length)).select(weight, 0)
    elif padding == "reflection":
        period = max(2 * (length - corners), 1)
        index = wrap(index, 0, period - 1)
        index = (index < length).select(index, period - (not corners) - index)
    return (index < length).select(index.apply("maximum", 0), length - 1), weight  # NaN is clamped
