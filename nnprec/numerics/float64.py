"""The primitives in float64. Booleans are 0.0 and 1.0."""

from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from nnprec.numerics.arrays import Array, where
from nnprec.numerics.erf import erf
from nnprec.numerics.native_product import Native, native_product

__all__ = ["FUNCTIONS", "Native", "lift", "product"]

_RUN = 256
_SHORT = 16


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
