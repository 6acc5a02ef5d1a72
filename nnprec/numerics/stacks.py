"""Brings any product of stacked matrices into the one form that the kernels take."""

import math
from collections.abc import Callable

import numpy as np

from nnprec.numerics.arrays import Array

# (count, rows, terms) by (count, terms, columns); the flag says that the two were swapped.
StackProduct = Callable[[Array, Array, bool], Array]

_VECTOR = 16  # kernels vectorise across columns, so fewer than this waste most of the lanes


def stacked_product(product: StackProduct, a: Array, b: Array) -> Array:
    """a @ b with NumPy's broadcasting. `product` may add leading axes of its own."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count, (rows, terms), columns = math.prod(stack), a.shape[-2:], b.shape[-1]
    if math.prod(b.shape[:-2]) == 1:
        a, b = a.reshape(1, count * rows, terms), b.reshape(1, terms, columns)
    else:
        a = np.broadcast_to(a, (*stack, rows, terms)).reshape(count, rows, terms)
        b = np.broadcast_to(b, (*stack, terms, columns)).reshape(count, terms, columns)
    if columns < _VECTOR and columns < a.shape[1]:
        result = product(b.mT, a.mT, True).mT
    else:
        result = product(a, b, False)
    return result.reshape(*result.shape[:-3], *stack, rows, columns)


def as_product(terms: Array) -> tuple[Array, Array]:
    """A sum over the last axis is a product with a column of ones."""
    return terms, np.ones((terms.shape[-1], 1), terms.dtype)
