"""Double-double arithmetic: about 31 digits from pairs of float64, kept as complex arrays.

It rests on error-free transformations: a float64 operation's result, and what it rounded away.
"""

import math

import numpy as np

from nnprec.numerics.arrays import Array, flat, pair, result_shape, stacked_product
from nnprec.numerics.jit import fma, inline, kernel

_ADD, _MUL, _DIV = range(3)
_COLUMNS = 256  # sums that advance together


@inline
def two_sum(a: float, b: float) -> tuple[float, float]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@inline
def two_product(a: float, b: float) -> tuple[float, float]:
    product = a * b
    return product, fma(a, b, -product)


@inline
def normalized(high: float, low: float) -> tuple[float, float]:
    """The double-double high + low, for a `low` that is no larger. An infinite `high` stands."""
    low = low if abs(low) < math.inf else 0.0
    total = high + low if low != 0 else high
    return total, low - (total - high) if abs(total) < math.inf else 0.0


@inline
def _plus(a: float, a_low: float, b: float, b_low: float) -> tuple[float, float]:
    high, low = two_sum(a, b)
    tail, tail_low = two_sum(a_low, b_low)
    high, low = normalized(high, low + tail)
    return normalized(high, low + tail_low)


@inline
def _times(a: float, a_low: float, b: float, b_low: float) -> tuple[float, float]:
    """Not yet normalised."""
    high, low = two_product(a, b)
    return high, fma(a_low, b, fma(a, b_low, low))


@kernel
def _combine_into(out: Array, left: Array, right: Array, op: int) -> None:
    for i in range(len(out) // 2):
        a, a_low, b, b_low = left[2 * i], left[2 * i + 1], right[2 * i], right[2 * i + 1]
        if op == _ADD:
            high, low = _plus(a, a_low, b, b_low)
        elif op == _MUL:
            high, low = _times(a, a_low, b, b_low)
        else:
            high = a / b
            low = fma(-high, b_low, fma(-high, b, a) + a_low) / b
        out[2 * i], out[2 * i + 1] = normalized(high, low)


def _parts(x: Array) -> Array:
    return flat(x, np.complex128).view(np.float64)


def _combine(a: Array | complex, b: Array | complex, op: int) -> Array:
    shape = np.broadcast(a, b).shape
    left, right = (np.asarray(x) if np.shape(x) == shape else np.full(shape, x) for x in (a, b))
    out = np.empty(shape, np.complex128)
    _combine_into(_parts(out), _parts(left), _parts(right), op)
    return out


def add(a: Array | complex, b: Array | complex) -> Array:
    return _combine(a, b, _ADD)


def sub(a: Array | complex, b: Array | complex) -> Array:
    return _combine(a, -b, _ADD)


def mul(a: Array | complex, b: Array | complex) -> Array:
    return _combine(a, b, _MUL)


def div(a: Array | complex, b: Array | complex) -> Array:
    return _combine(a, b, _DIV)


@kernel
def _cumsum_into(out: Array, terms: Array, length: int) -> None:
    high = low = 0.0
    for i in range(len(out) // 2):
        if i % length == 0:
            high = low = 0.0
        high, low = _plus(high, low, terms[2 * i], terms[2 * i + 1])
        out[2 * i], out[2 * i + 1] = high, low


def cumsum(x: Array) -> Array:
    out = np.empty(x.shape, np.complex128)
    _cumsum_into(_parts(out), _parts(x), x.shape[-1])
    return out


@kernel
def _horner_into(high: Array, low: Array, x: Array, coefficients: Array) -> None:
    for start in range(0, len(high), _COLUMNS):
        block, block_low, at = high[start : start + _COLUMNS], low[start:], x[2 * start :]
        for k in range(len(coefficients) // 2):
            c, c_low = coefficients[2 * k], coefficients[2 * k + 1]
            for i in range(len(block)):
                term, term_low = _times(block[i], block_low[i], at[2 * i], at[2 * i + 1])
                total, total_low = two_sum(term, c)
                block[i], block_low[i] = two_sum(total, total_low + term_low + c_low)


def polynomial(coefficients: Array, x: Array) -> Array:
    """The sum of coefficients[n] * x^n."""
    high, low = np.zeros(x.size), np.zeros(x.size)
    _horner_into(high, low, _parts(x), _parts(coefficients[::-1].copy()))
    return pair(high, low).reshape(x.shape)


@kernel
def _dot_into(high: Array, low: Array, a: Array, b: Array) -> None:
    """`a` and `b` hold their high and low parts along a first axis; terms come in twos."""
    for stack in range(len(high)):
        of_a, of_b = stack % a.shape[1], stack % b.shape[1]
        for left in range(0, high.shape[2], _COLUMNS):
            for row in range(high.shape[1]):
                sums, sums_low = high[stack, row][left : left + _COLUMNS], low[stack, row][left:]
                for k in range(0, a.shape[3], 2):
                    x, x_low = a[0, of_a, row, k], a[1, of_a, row, k]
                    z, z_low = a[0, of_a, row, k + 1], a[1, of_a, row, k + 1]
                    u, u_low = b[0, of_b, k][left:], b[1, of_b, k][left:]
                    v, v_low = b[0, of_b, k + 1][left:], b[1, of_b, k + 1][left:]
                    for j in range(len(sums)):
                        first, first_low = _times(x, x_low, u[j], u_low[j])
                        second, second_low = _times(z, z_low, v[j], v_low[j])
                        both, both_low = two_sum(first, second)
                        total, total_low = two_sum(sums[j], both)
                        rest = (first_low + second_low + both_low) + (total_low + sums_low[j])
                        sums[j], sums_low[j] = two_sum(total, rest)


def dot(a: Array, b: Array) -> Array:
    def product(a: Array, b: Array, swapped: bool) -> Array:
        terms = a.shape[2]
        padded = terms + terms % 2
        left, right = np.zeros((2, *a.shape[:2], padded)), np.zeros((2, len(b), padded, b.shape[2]))
        left[0, ..., :terms], left[1, ..., :terms] = a.real, a.imag
        right[0, :, :terms], right[1, :, :terms] = b.real, b.imag
        high, low = np.zeros((2, *result_shape(a, b)))
        _dot_into(high, low, left, right)
        return pair(high, low)

    return stacked_product(product, a, b)
