"""The kinds of array that hold a value.

Values are float64, or double-double, or mpmath numbers in an object array. A double-double is kept
as a complex number (high part real, low part imaginary), so NumPy can move all three alike.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


def pair(high: Array | float, low: Array | float = 0.0) -> Array:
    """The double-double high + low, where low is at most half a unit in high's last place."""
    value = np.empty(np.broadcast(high, low).shape, np.complex128)
    value.real, value.imag = high, low
    return value


def flat(value: Array, dtype: type = np.float64) -> Array:
    """The contiguous, writable vector that kernels take, so that each is compiled only once."""
    return np.require(value, dtype, "CW").reshape(-1)


def difference(value: Array, reference: Array) -> Array:
    """value - reference in float64, where the reference may be a double-double."""
    error: Array = value - reference.real
    return error - reference.imag if np.iscomplexobj(reference) else error
