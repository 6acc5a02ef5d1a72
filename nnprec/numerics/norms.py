"""Sizes of rows, safe from overflow and underflow."""

import math
from itertools import accumulate
from operator import mul

import numpy as np

from nnprec.numerics.arrays import Array, flat, is_large_float32, memory_order
from nnprec.numerics.jit import bits, from_bits, kernel, statistic

_MAGNITUDE_BITS = 2**63 - 1
_INFINITY_BITS = 0x7FF << 52


@kernel
def _peaks_into(peaks: Array, finite: Array, rows: Array) -> None:
    for i in range(len(rows)):
        peak = finite_peak = 0  # as integers, whose maximum vectorises
        for j in range(rows.shape[1]):
            size = bits(rows[i, j]) & _MAGNITUDE_BITS
            peak = max(peak, size)
            finite_peak = max(finite_peak, size if size < _INFINITY_BITS else 0)
        peaks[i], finite[i] = from_bits(finite_peak), peak == finite_peak


@statistic
def _squares_into(squares: Array, rows: Array) -> None:
    for i in range(len(rows)):
        total = 0.0
        for j in range(rows.shape[1]):
            total += np.float64(rows[i, j]) * np.float64(rows[i, j])
        squares[i] = total


def _as_rows(values: Array, count: int) -> Array:
    """The order within a row is of no account, and so is that of memory."""
    values, own = values.real, np.float32 if is_large_float32(values) else np.float64
    if not values.flags.c_contiguous:
        leading = [*accumulate(values.shape, mul, initial=1)]
        if count in leading:
            values = values.transpose(memory_order(values, leading.index(count)))
    return flat(values, own).reshape(count, values.size // count)


def peaks(values: Array, count: int = 1) -> tuple[Array, Array]:
    """For `count` equal rows: the largest finite magnitude, and whether all values are finite."""
    largest, finite = np.empty(count), np.empty(count, bool)
    _peaks_into(largest, finite, _as_rows(values, count))
    return largest, finite


def peak(values: Array) -> float:
    """The largest finite magnitude."""
    return float(peaks(values)[0][0])


def all_finite(values: Array) -> bool:
    return bool(peaks(values)[1][0])


def norms(values: Array, count: int = 1) -> Array:
    """The Euclidean norms of `count` equal rows; infinite where a value is not finite."""
    rows, squares = _as_rows(values, count), np.empty(count)
    _squares_into(squares, rows)
    result = np.sqrt(squares)
    if squares.min() > 1e-280 and squares.max() < math.inf:
        return result
    largest, finite = peaks(rows, count)
    rescale = finite & (largest > 0) & ((largest < 1e-130) | (largest > 1e130))
    result[rescale] = largest[rescale] * np.linalg.norm(
        rows[rescale] / largest[rescale, None], axis=1
    )
    result[~finite] = math.inf
    return result
