"""The primitives in float64. Booleans are 0.0 and 1.0."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from nnprec.numerics.arrays import Array, flat, is_large_float32, where
from nnprec.numerics.jit import fma, kernel
from nnprec.numerics.native_product import Native, native_product

_KNOTS_PER_UNIT = 256  # so that d^6, which erf's series leaves out, is under 2^-54
_REACH = 6.0  # erf is 1 from here on

_RUN = 256  # terms whose panel stays in the cache
_SHORT = 16  # values along an axis

_SLAB = 2**19  # of weights, whose squares the CPU's cache then holds
_MODERATE = 1e6  # its fourth power, and that of its inverse, are well within float32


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
    """To about two units in the last place, and several times faster than libm's."""
    out = np.empty(np.shape(x))
    _erf_into(out.reshape(-1), flat(x), _knots())
    return out


def lift(value: Array | float | Fraction) -> Array:
    return np.asarray(value.real, np.float64)


def _select(condition: Array, a: Array, b: Array) -> Array:
    return where(np.asarray(condition != 0), np.asarray(a), np.asarray(b))


def _max(x: Array) -> Array:
    if 1 < x.shape[-1] <= _SHORT < x.size // x.shape[-1]:  # NumPy is slow along a short axis
        return np.asarray(reduce(np.maximum, np.moveaxis(x, -1, 0))[..., None])
    return np.asarray(x.max(-1, keepdims=True, initial=-np.inf))


def product(a: Array, b: Array, dtype: Native = np.float64) -> Array:
    """a @ b, in whatever order is quickest."""
    return native_product(a, b, _RUN, dtype)


def _dot(a: Array, b: Array, bias: Array | None = None) -> Array:
    total = product(a, b)
    fits = bias is not None and np.broadcast_shapes(total.shape, bias.shape) == total.shape
    return total if bias is None else np.add(total, bias, out=total if fits else None)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": erf,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "neg": np.negative,
    "abs": np.abs,
    "maximum": np.maximum,
    "select": _select,
    "floor": np.floor,
    "rint": np.rint,
    "less": lambda a, b: np.less(a, b).astype(np.float64),
    "equal": lambda a, b: np.equal(a, b).astype(np.float64),
    "sum": lambda x: x.sum(-1, keepdims=True),
    "cumsum": lambda x: x.cumsum(-1),
    "max": _max,
    "dot": _dot,
}


def _is_moderate(rows: Array) -> bool:
    """Whether float32 holds the squares of each row's larger values, and their products."""
    sizes = np.maximum(rows.max(-1, initial=0), -rows.min(-1, initial=0))
    return bool(((sizes == 0) | ((sizes > 1 / _MODERATE) & (sizes < _MODERATE))).all())


def term_sizes(a: Array, b: Array) -> Array:
    """sqrt(sum of (a b)^2), to a few digits."""
    quick = is_large_float32(b) and _is_moderate(a) and _is_moderate(b.mT)
    dtype = np.float32 if quick else np.float64
    squares = np.square(a, dtype=dtype)
    out = np.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    count = min(b.size // _SLAB + 1, max(b.shape[-1], 1))
    for slab, part in zip(*(np.array_split(x, count, -1) for x in (b, out)), strict=True):
        np.sqrt(product(squares, np.square(slab, dtype=dtype), dtype), out=part, dtype=np.float64)
    return out
