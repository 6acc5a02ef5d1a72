"""erf in float64, to about two units in the last place and several times faster than libm's."""

import math
from functools import cache

import numpy as np

from nnprec.numerics.arrays import Array, flat
from nnprec.numerics.jit import fma, kernel

_KNOTS_PER_UNIT = 256
_REACH = 6.0  # erf is 1 from here on


@cache
def _knots() -> Array:
    """erf and its slope at each knot."""
    points = np.arange(_REACH * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    return np.array([(math.erf(x), 2 / math.sqrt(math.pi) * math.exp(-x * x)) for x in points])


@kernel
def _erf_into(out: Array, x: Array, knots: Array) -> None:
    """Taylor's series about the nearest knot r, to the fifth power of the distance d."""
    for i in range(len(x)):
        size = _REACH if abs(x[i]) > _REACH else abs(x[i])
        knot = np.rint((size if size < _REACH else _REACH) * _KNOTS_PER_UNIT)  # NaN takes the last
        r = knot / _KNOTS_PER_UNIT
        d, square, index = size - r, r * r, np.uint32(knot)
        series = fma(square, fma(square, 2 / 15, -2 / 5), 1 / 10)
        series = fma(series, d, r * fma(square, -1 / 3, 1 / 2))
        series = fma(series, d, fma(square, 2 / 3, -1 / 3))
        series = fma(fma(series, d, -r), d * d, d)
        out[i] = math.copysign(fma(knots[index, 1], series, knots[index, 0]), x[i])


def erf(x: Array) -> Array:
    out = np.empty(np.shape(x))
    _erf_into(out.reshape(-1), flat(x), _knots())
    return out
