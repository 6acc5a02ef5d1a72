"""Sizes of rows, safe from overflow and underflow, and the distances between two vectors.

Vectors, whether logits or directions, lie along the last axis.
"""

import math
from itertools import accumulate
from operator import mul
from statistics import NormalDist

import numpy as np

from nnprec.numerics.arrays import Array, flat, is_large, is_large_float32, memory_order
from nnprec.numerics.jit import bits, from_bits, kernel, statistic

_MAGNITUDE_BITS = 2**63 - 1
_INFINITY_BITS = 0x7FF << 52
_LEAST_SQUARE = 1e-280  # a smaller sum may have lost terms to underflow

_LEAST_LOG = -700.0  # of a probability whose reciprocal float64 can still hold
_SMALL_KL = 1e-6  # above this, the plain sum's rounding errors are of no account
_SERIES = 1e-4  # below this, three terms give e^x - 1 - x more exactly than expm1(x) - x does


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


@statistic
def _axis_squares_into(
    by_row: Array, by_column: Array, rows: Array, chosen: Array
) -> tuple[float, int]:
    """Gives the chosen values' sum of squares, and how many values are too small to be squared."""
    total, lost = 0.0, 0
    for i in range(len(rows)):
        own = 0.0
        for j in range(rows.shape[1]):
            square = np.float64(rows[i, j]) * np.float64(rows[i, j])
            own += square
            by_column[j] += square
            total += square if chosen[i, j] else 0.0
            lost += (square < _LEAST_SQUARE) & (rows[i, j] != 0)
        by_row[i] = own
    return total, lost


@statistic
def _differences_into(squares: Array, totals: Array, rows: Array, others: Array) -> float:
    """Gives the largest magnitude."""
    peak = 0
    for i in range(len(rows)):
        square = total = 0.0
        for j in range(rows.shape[1]):
            difference = np.float64(rows[i, j]) - others[i, j]
            square += difference * difference
            total += difference
            peak = max(peak, bits(difference) & _MAGNITUDE_BITS)
        squares[i], totals[i] = square, total
    return from_bits(peak)


def _as_rows(values: Array, count: int, like: Array | None = None) -> Array:
    """The order within a row is of no account, so it is that of memory: its own, or `like`'s."""
    values, own = values.real, np.float32 if is_large_float32(values) else np.float64
    like = values if like is None else like
    if not like.flags.c_contiguous:
        leading = [*accumulate(values.shape, mul, initial=1)]
        if count in leading:
            values = values.transpose(memory_order(like, leading.index(count)))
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


def differences(values: Array, others: Array, count: int) -> tuple[Array, float, Array] | None:
    """Of values - others in `count` equal rows, in one pass: the norms, the peak, and the sums.

    None if a square may have left float64's range. Both are real, and have the same shape.
    """
    squares, totals = np.empty((2, count))
    rows = _as_rows(values, count, others), _as_rows(np.asarray(others, np.float64), count, others)
    largest = _differences_into(squares, totals, *rows)
    in_range = squares.min() > _LEAST_SQUARE and squares.max() < math.inf
    return (np.sqrt(squares), largest, totals) if in_range or largest == 0 else None


def axis_norms(values: Array, chosen: Array) -> tuple[list[Array], float]:
    """For each axis, those of its positions over all the other axes; and that of the chosen values.

    `chosen` has the same shape.
    """
    if is_large(values):  # in one pass, unless a square leaves float64's range
        rows, columns = np.empty(values.shape[:-1]), np.zeros(values.shape[-1])
        own = np.float32 if is_large_float32(values) else np.float64
        marks = flat(chosen, bool).reshape(rows.size, -1)
        total, lost = _axis_squares_into(
            rows.reshape(-1), columns, flat(values, own).reshape(marks.shape), marks
        )
        if not lost and rows.sum() < math.inf:
            others = ({*range(rows.ndim)} - {axis} for axis in range(rows.ndim))
            squares = [*(rows.sum(tuple(axes)) for axes in others), columns]
            return [*map(np.sqrt, squares)], math.sqrt(total)
    each = [norms(np.moveaxis(values, axis, 0), n) for axis, n in enumerate(values.shape)]
    return each, float(norms(np.where(chosen, values, 0.0))[0])


def norms(values: Array, count: int = 1) -> Array:
    """The Euclidean norms of `count` equal rows; infinite where a value is not finite."""
    rows, squares = _as_rows(values, count), np.empty(count)
    _squares_into(squares, rows)
    result = np.sqrt(squares)
    if squares.min() > _LEAST_SQUARE and squares.max() < math.inf:
        return result
    largest, finite = peaks(rows, count)
    rescale = finite & (largest > 0) & ((largest < 1e-130) | (largest > 1e130))
    result[rescale] = largest[rescale] * np.linalg.norm(
        rows[rescale] / largest[rescale, None], axis=1
    )
    result[~finite] = math.inf
    return result


def rms_quantile(degrees: Array, level: float) -> Array:
    """The multiple of its RMS that a norm with these degrees of freedom stays under by this chance.

    Wilson and Hilferty's cube root fails in the lower tail of few degrees, where the density's
    first term gives a lower bound: P(chi^2 < x) < (x / 2)^(k / 2) / gamma(k / 2 + 1).
    """
    variance = 2 / (9 * degrees)
    root = np.maximum(1 - variance + NormalDist().inv_cdf(level) * np.sqrt(variance), 0)
    log_gamma = np.vectorize(math.lgamma, otypes=[float])(degrees / 2 + 1)
    bound = 2 / degrees * np.exp((math.log(level) + log_gamma) * 2 / degrees)
    return np.asarray(np.sqrt(np.maximum(root**3, bound)))


def softmax(logits: Array) -> tuple[Array, Array]:
    """The probabilities and their logarithms, in float64."""
    logs = np.subtract(logits, logits.max(-1, keepdims=True), dtype=np.float64)
    chances = np.exp(logs)
    total = chances.sum(-1, keepdims=True)
    chances *= 1 / total
    logs -= np.log(total)
    return chances, logs


def kl_divergence(p: Array, log_p: Array, log_q: Array, error: Array) -> Array:
    """KL(p, q) in nats, where q's logits are p's plus `error`. A NaN makes it infinite.

    The terms of sum p (log p - log q) cancel, which leaves nothing of float32's 1e-12. With
    c = error - sum p error, it equals log(1 + sum p (e^c - 1 - c)), whose terms are all positive.
    """
    live, gaps = ~(log_p <= _LEAST_LOG), log_p - log_q
    plain = np.einsum("...i,...i", p, gaps if live.all() else np.where(live, gaps, 0.0))
    if (plain >= _SMALL_KL).all():
        return np.asarray(plain)
    error = np.where(live, error, 0.0)
    c = np.where(live, error - (p * error).sum(-1, keepdims=True), 0.0)
    excess = np.where(np.abs(c) < _SERIES, c * c / 2 * (1 + c / 3 + c * c / 12), np.expm1(c) - c)
    gained = np.exp(log_q, out=np.zeros_like(log_q), where=~live & (log_q > _LEAST_LOG))
    found = np.where(plain < _SMALL_KL, np.log1p((p * excess + gained).sum(-1)), plain)
    return np.where(np.isnan(found), np.inf, found)


def information(p: Array, log_p: Array) -> Array:
    """KL(p, uniform): what logits of all zeros would lose."""
    total = np.einsum("...i,...i", p, np.maximum(log_p, _LEAST_LOG))
    return np.asarray(np.fmax(total + np.log(log_p.shape[-1]), 0.0))


def cosine_distance(a: Array, b: Array) -> Array:
    """1 - cos, as |a/|a| - b/|b||^2 / 2.

    It is 0 between two zero vectors, 1 between one and any other, and 2, the most, for a NaN.
    """
    distance = ((_direction(a) - _direction(b)) ** 2).sum(-1) / 2
    distance = np.where((a.any(-1) != b.any(-1)) & ~np.isnan(distance), 1.0, distance)
    return np.asarray(np.fmin(distance, 2.0))


def _direction(x: Array) -> Array:
    peak = np.abs(x).max(-1, keepdims=True)
    x = x / np.where(peak == 0, 1.0, peak)  # so that no square leaves float64's range
    return np.asarray(x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1.0))
