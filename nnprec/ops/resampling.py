"""Interpolation: along one axis, and at the points of a grid."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from itertools import product
from operator import mul

import numpy as np

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.elementwise import wrap
from nnprec.ops.indexing import check_foldable, entry, indices, on_axis, positions
from nnprec.ops.linear import matmul

_MAX_TAPS = 4096

_CUBIC_A = -0.75
_MAX_AXES = 3  # a point has 4^axes taps at most


def resample(
    x: Tensor,
    axis: int,
    at: Tensor,
    cubic: float | None = None,
    shrink: tuple[Fraction, Tensor] | None = None,
    *,
    inside: bool = False,
    store: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """x at the fractional positions `at`, by a straight line or by Keys' cubic with that `a`.

    Against aliasing, the filter widens by `shrink`: the new length over the old, exactly and as the
    kernel computes it. Taps past the ends repeat the end's value, or with `inside` are left out.
    The weights pass through `store`.
    """
    kernel, reach = (_tent, 1) if cubic is None else (partial(_cubic, cubic), 2)
    taps, length = _taps(at, math.ceil(reach / shrink[0]) if shrink else reach), x.shape[axis]
    weights = kernel(abs(taps - at) * shrink[1] if shrink else abs(taps - at))
    if inside:
        weights = _is_within(taps, length).select(weights, 0.0)
    if shrink or inside:
        weights = weights / weights.sum(0)
    weights = store(weights)
    taps = _clamped(taps, length)
    terms = (
        x.take(taps[i : i + 1].reshape(-1), axis) * on_axis(x, axis, weights[i : i + 1])
        for i in range(taps.shape[0])
    )
    return reduce(Tensor.__add__, terms)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, *, corners: bool) -> Tensor:
    """x is (batch, channels, *space), and the grid (batch, *points, axes) with the last axis first.

    Coordinates run from -1 to 1: with `corners` from the centres of the outer pixels, and otherwise
    from their outer edges.
    """
    batch, channels, *space = x.shape
    if not 0 < len(space) <= _MAX_AXES or (grid.shape[0], grid.shape[-1]) != (batch, len(space)):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit {list(x.shape)}")
    pixels, coordinates = x.moveaxis(1, -1).reshape(-1, channels), grid.moveaxis(-1, 0)
    by_axis = []
    for axis, length in enumerate(space):
        unit = entry(coordinates, len(space) - 1 - axis).reshape(batch, -1, 1) + 1.0
        at = unit * 0.5 * (length - 1) if corners else (unit * length - 1.0) * 0.5
        by_axis.append(
            [_padded(*tap, length, padding, corners) for tap in _weighted_taps(at, mode)]
        )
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
        if length == 1:
            columns.insert(0, steps - (1.0 if corners else 0.0))
        else:
            columns.insert(0, steps / (length - 1 if corners else length))
    points = concat([column.broadcast_to((*space, 1)) for column in columns], -1)
    moved = matmul(points.reshape(math.prod(space), -1), theta.mT)
    return moved.reshape(theta.shape[0], *space, len(space))


def _weighted_taps(at: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels around each point, and their weights."""
    if mode == "nearest":
        return [(at.apply("rint").to_integer(), indices(at, 1))]
    low = at.builder.mark(at.to_integer(), Trait.SEAMLESS)
    rest = at - low
    if mode == "linear":
        return [(low, 1.0 - rest), (low + 1, rest)]
    near = [_cubic_near(_CUBIC_A, distance) for distance in (rest, 1.0 - rest)]
    before, after = (_cubic_far(_CUBIC_A, distance) for distance in (rest + 1.0, 2.0 - rest))
    return [(low + i, weight) for i, weight in enumerate([before, *near, after], -1)]


def _padded(
    index: Tensor, weight: Tensor, length: int, padding: str, corners: bool
) -> tuple[Tensor, Tensor]:
    if padding == "zeros":
        weight = _is_within(index, length).select(weight, 0)
    elif padding == "reflection":
        period = max(2 * (length - 1 if corners else length), 1)
        index = wrap(index, 0, period - 1)
        index = (index < length).select(index, (period if corners else period - 1) - index)
    return _clamped(index, length), weight


def _is_within(index: Tensor, length: int) -> Tensor:
    return (index > -1) * (index < length)


def _clamped(index: Tensor, length: int) -> Tensor:
    """Unlike `clip`, it brings NaN into range too."""
    return (index < length).select(index.apply("maximum", 0), length - 1)


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance).apply("maximum", 0.0)


def _cubic_near(a: float, distance: Tensor) -> Tensor:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(a: float, distance: Tensor) -> Tensor:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic(a: float, distance: Tensor) -> Tensor:
    near, far = _cubic_near(a, distance), _cubic_far(a, distance)
    return (distance < 1).select(near, (distance < 2).select(far, 0.0))


def _taps(at: Tensor, reach: int) -> Tensor:
    """The old positions around each point, as (taps, points)."""
    if 2 * reach > _MAX_TAPS:
        raise ValueError(f"its filter has {2 * reach:,} taps, and the limit is {_MAX_TAPS:,}")
    check_foldable(2 * reach, *at.shape)
    return at.to_integer() + indices(at, np.arange(1 - reach, 1 + reach)[:, None])
