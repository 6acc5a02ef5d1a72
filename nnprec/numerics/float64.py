"""The primitives in float64. Booleans are 0.0 and 1.0."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.erf import erf
from nnprec.numerics.native_product import Native, native_product

__all__ = ["FUNCTIONS", "Native", "lift", "product"]

_RUN = 256


def lift(value: Array | float | Fraction) -> Array:
    return np.asarray(value.real, np.float64)


def _select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition != 0, a, b)


def product(a: Array, b: Array, dtype: Native = np.float64) -> Array:
    """a @ b, in whatever order is quickest."""
    if b.flags.c_contiguous or math.prod(b.shape[:-2]) != 1 or a.ndim < b.ndim:
        return native_product(a, b, _RUN, dtype)
    # BLAS reads transposed weights where they lie.
    rows = np.asarray(a, dtype).reshape(math.prod(a.shape[:-1]), a.shape[-1])
    found: Array = rows @ np.asarray(b, dtype).reshape(b.shape[-2:])
    return found.reshape(*a.shape[:-1], b.shape[-1])


def _dot(a: Array, b: Array, bias: Array | None = None) -> Array:
    return product(a, b) if bias is None else product(a, b) + bias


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
    "max": lambda x: x.max(-1, keepdims=True, initial=-np.inf),
    "dot": _dot,
}
