"""Linear and cubic interpolation along one axis."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from nnprec.graph.tensor import Tensor
from nnprec.ops.positions import check_foldable, indices

_MAX_TAPS = 4096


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
        weights = ((taps > -1) * (taps < length)).select(weights, 0.0)
    if shrink or inside:
        weights = weights / weights.sum(0)
    weights = store(weights)
    taps = (taps < length).select(taps.apply("maximum", 0), length - 1)  # NaN is clamped
    terms = (
        x.take(taps[i : i + 1].reshape(-1), axis) * on_axis(x, axis, weights[i : i + 1])
        for i in range(taps.shape[0])
    )
    return reduce(Tensor.__add__, terms)


def on_axis(x: Tensor, axis: int, values: Tensor) -> Tensor:
    """The values, shaped to broadcast along one of x's axes."""
    return values.reshape(-1, *(1,) * (x.ndim - axis - 1))


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance).apply("maximum", 0.0)


def cubic_near(a: float, distance: Tensor) -> Tensor:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(a: float, distance: Tensor) -> Tensor:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic(a: float, distance: Tensor) -> Tensor:
    near, far = cubic_near(a, distance), cubic_far(a, distance)
    return (distance < 1).select(near, (distance < 2).select(far, 0.0))


def _taps(at: Tensor, reach: int) -> Tensor:
    """The old positions around each point, as (taps, points)."""
    if 2 * reach > _MAX_TAPS:
        raise ValueError(f"its filter has {2 * reach:,} taps, and the limit is {_MAX_TAPS:,}")
    check_foldable(2 * reach, *at.shape)
    return at.to_integer() + indices(at, np.arange(1 - reach, 1 + reach)[:, None])
