"""Brings any product of stacked matrices into the one form that the kernels take."""

import math
from collections.abc import Callable

import numpy as np

from nnprec.numerics.arrays import Array, Shape

# A stack of (rows, terms) by a stack of (terms, columns), where the shorter stack repeats.
# The flag says that the two were swapped.
StackProduct = Callable[[Array, Array, bool], Array]

_VECTOR = 16


def stacked_product(
    product: StackProduct, a: Array, b: Array, columns_wanted: int = _VECTOR
) -> Array:
    """a @ b with NumPy's broadcasting. `product` may add leading axes of its own.

    Kernels vectorise across columns, so a product with too few of them is transposed.
    """
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    a, b = stacked_pair(a, b)
    if columns < columns_wanted and columns < a.shape[1]:
        result = product(b.mT, a.mT, True).mT
    else:
        result = product(a, b, False)
    return result.reshape(*result.shape[:-3], *stack, rows, columns)


def stacked_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Each with three axes. Where b is one matrix, so is a."""
    stack, (rows, terms) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:]
    if math.prod(b.shape[:-2]) == 1:
        return a.reshape(1, math.prod(stack) * rows, terms), b.reshape(1, *b.shape[-2:])
    return _stacked(a, stack), _stacked(b, stack)


def _stacked(x: Array, stack: Shape) -> Array:
    """Weights are not copied along the leading axes, over which they only repeat."""
    own = (1,) * (len(stack) + 2 - x.ndim) + x.shape[:-2]
    leading = next((axis for axis, n in enumerate(own) if n != 1 or stack[axis] == 0), len(own))
    wanted = own[:leading] + stack[leading:]
    return np.broadcast_to(x, wanted + x.shape[-2:]).reshape(math.prod(wanted), *x.shape[-2:])


def result_shape(a: Array, b: Array) -> Shape:
    return max(len(a), len(b)) if len(a) and len(b) else 0, a.shape[1], b.shape[2]


def as_product(terms: Array) -> tuple[Array, Array]:
    """A sum over the last axis is a product with a column of ones."""
    return terms, np.ones((terms.shape[-1], 1), terms.dtype)
