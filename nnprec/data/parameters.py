"""Stored parameters, which are widened anew for each use."""

import math
from typing import Any

import numpy as np

from nnprec.data.stored import Stored, widened
from nnprec.graph.nodes import LazyArray
from nnprec.numerics.arrays import Array

_SMALL = 2**12  # values; opening a file again would cost more than keeping these


class StoredParameter(LazyArray):
    def __init__(self, stored: Stored, dtype: np.dtype[Any]) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, dtype

    def read(self) -> Array:
        return widened(self.stored.open(), self.dtype)


class ScaledCodes(StoredParameter):
    """(code - zero) x scale, in float64."""

    def __init__(self, codes: Stored, scale: Array, zero: Array | float) -> None:
        super().__init__(codes, np.dtype(np.float64))
        self.scale, self.zero = scale, zero

    def read(self) -> Array:
        values = super().read()  # a new array, since codes are never float64
        values -= self.zero
        values *= self.scale
        return values


def plain_if_small(values: LazyArray) -> Array | LazyArray:
    return np.array(values.read()) if math.prod(values.shape) <= _SMALL else values
