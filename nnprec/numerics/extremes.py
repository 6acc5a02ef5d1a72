"""The lowest and largest finite values of a type: how exporters spell `finfo(dtype).min`."""

import numpy as np
from numpy.typing import DTypeLike

from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FORMATS, Format


def extreme_in(values: Array, dtype: DTypeLike) -> float:
    """The floating-point type's largest value, if it or its negative is there, and otherwise 0.

    Types of 8 bits have none: their values are scaled to reach the largest.
    """
    if np.dtype(dtype).name not in FORMATS or np.dtype(dtype).itemsize < 2:
        return 0.0
    largest = FORMATS[np.dtype(dtype).name].largest
    if not values.size or -largest < values.min() <= values.max() < largest:
        return 0.0
    return largest if (values == largest).any() or (values == -largest).any() else 0.0


def with_extremes_of(format: Format, values: Array, extreme: float) -> Array:
    """`values`, with the format's own largest and lowest in the place of +extreme and -extreme."""
    if extreme <= format.largest:
        return values
    capped = np.where(values == extreme, format.largest, values)
    return np.where(values == -extreme, format.lowest, capped)
