"""Fourier transforms, in the two ways that runtimes compute them.

`fft` follows FFT libraries, along the last axis. With n = r m, j = m j1 + j2 and k = k1 + r k2, a
transform of length n is one of length r over j1, a turn by j2 k1 / n, and one of length m over j2.
Its error grows as the root of log n.

`dft` is one product with a table of sines and cosines. Its signal is (..., length, parts), with one
part if it is real and two if it is complex.
"""

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.numerics.arrays import Array
from nnprec.ops.complex import Complex
from nnprec.ops.indexing import along, check_foldable, indices, positions, with_length
from nnprec.ops.linear import matmul

_LARGEST_RADIX = 64  # a length with a larger prime factor goes through a convolution


def fft(x: Complex, *, inverse: bool = False) -> Complex:
    """y[k] = sum of x[j] exp(-2 pi i j k / n). The inverse turns the other way, and is unscaled."""
    if inverse:
        return fft(x.conjugate()).conjugate()
    *outer, n = x.shape
    radix = _first_radix(n)
    if radix > _LARGEST_RADIX:
        return _by_convolution(x)
    rest = n // radix
    y = _direct(x.each(lambda part: part.reshape(-1, radix, rest).mT))
    if rest > 1:
        y = y * _turns(x.real, positions(rest, 1) * positions(radix), n)
        y = fft(y.each(lambda part: part.mT)).each(lambda part: part.mT)
    return y.each(lambda part: part.reshape(*outer, n))


def real_fft(x: Tensor, count: int) -> Complex:
    """The first `count` bins."""
    return fft(Complex.of(x)).each(lambda part: along(part, -1, slice(count)))


def real_inverse_fft(x: Complex, n: int) -> Tensor:
    """From the first half of a real signal's spectrum."""
    bins = positions(n // 2 + 1)
    repeats = indices(x.real, _repeats(bins, n))
    half = x.each(lambda part: with_length(part, len(bins)) * repeats)
    return fft(half.each(lambda part: with_length(part, n)), inverse=True).real


def dft(x: Tensor, period: int, count: int, *, inverse: bool = False) -> Tensor:
    """y[k] = sum of x[j] exp(-2 pi i j k / period), for k below `count`, and j below the period.

    The inverse turns the other way, and divides by the period.
    """
    if period < 1 or x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"the shape {list(x.shape)} has no transform of length {period}")
    x = along(x, -2, slice(period))
    *outer, length, parts = x.shape
    check_foldable(length, parts, count, 2)
    table = _circle if period.bit_count() == 1 else _chirps
    cos, sin = table(x, positions(length, 1, 1, 1), positions(count, 1), period)
    sin = sin if inverse else -sin
    # What a real part gives to the (real, imaginary) parts, and then what an imaginary part does.
    rows = [concat(pair, -1) for pair in ([cos, sin], [-sin, cos])[:parts]]
    y = matmul(x.reshape(*outer, -1), concat(rows, 1).reshape(length * parts, -1))
    return (y / period if inverse else y).reshape(*outer, count, 2)


def real_inverse_dft(x: Tensor, period: int) -> Tensor:
    """From the first half of a real signal's spectrum."""
    bins = positions(x.shape[-2], 1)
    repeats = np.where(2 * bins <= period, _repeats(bins, max(period, 1)), 0)
    y = dft(x * indices(x, repeats), period, period, inverse=True)
    return along(y, -1, slice(1))


def _repeats(bins: Array, period: int) -> Array:
    """A real signal's other bins mirror these, which so count twice, but for 0 and period / 2."""
    return np.where(2 * bins % period, 2, 1)


def _first_radix(n: int) -> int:
    """Even ones come last, so that a real signal's bin n / 2 is never turned, and stays real."""
    odd = n // (n & -n)
    if odd == 1:
        return min(n, 4)
    return next((p for p in range(3, _LARGEST_RADIX, 2) if odd % p == 0), odd)


def _direct(x: Complex) -> Complex:
    """As one product. Its table is no weight, so no recipe narrows it."""
    *outer, n = x.shape
    table = _turns(x.real, positions(n, 1) * positions(n), n)
    rows = [concat(pair, -1) for pair in ([table.real, table.imag], [-table.imag, table.real])]
    y = dot(concat([x.real, x.imag], -1).reshape(-1, 2 * n), concat(rows, 0))
    return Complex(*(y[:, i : i + n].reshape(*outer, n) for i in (0, n)))


def _by_convolution(x: Complex) -> Complex:
    """By Bluestein's rule, 2 j k = j^2 + k^2 - (k - j)^2, in transforms of a power of 2."""
    n = x.shape[-1]
    length = 2 ** (2 * n - 2).bit_length()
    chirp = _turns(x.real, positions(n) ** 2, 2 * n)
    lags = np.minimum(positions(length), length - positions(length))
    response = fft(_turns(x.real, -(lags**2), 2 * n))
    spectrum = fft((x * chirp).each(lambda part: with_length(part, length)))
    y = fft(spectrum * response, inverse=True)
    return y.each(lambda part: with_length(part, n) / length) * chirp


def _turns(beside: Tensor, steps: Array, period: int) -> Complex:
    """exp(-2 pi i steps / period), rounded once, as libraries' tables are. Its zeros are exact."""
    check_foldable(*steps.shape)
    steps = steps % period
    angles = 2 * np.pi * steps / period
    cos = np.where(4 * steps % (2 * period) == period, 0.0, np.cos(angles))
    sin = np.where(2 * steps % period == 0, 0.0, -np.sin(angles))
    builder = beside.builder
    return Complex(*(builder.cast(builder.literal(x), Role.CONSTANT) for x in (cos, sin)))


def _circle(beside: Tensor, j: Array, k: Array, period: int) -> tuple[Tensor, Tensor]:
    """cos and sin of 2 pi j k / period, from the angles of one turn. Their zeros are exact."""
    n, at = positions(period), indices(beside, j * k % period)
    angles = indices(beside, 2 * n) * _pi(beside) / period
    cos = indices(beside, 4 * n % (2 * period) == period).select(0.0, angles.apply("cos"))
    sin = indices(beside, 2 * n % period == 0).select(0.0, angles.apply("sin"))
    return cos.take(at), sin.take(at)


def _chirps(beside: Tensor, j: Array, k: Array, period: int) -> tuple[Tensor, Tensor]:
    """The same by Bluestein's rule, 2 j k = j^2 + k^2 - (k - j)^2.

    ONNX Runtime uses it for any length but a power of 2. Its angles, pi n^2 / period, are not
    reduced to one turn, so a length of 400 costs it two digits.
    """
    n = indices(beside, positions(period))
    angles = n * _pi(beside) * n / period
    chirp = angles.apply("cos"), angles.apply("sin")
    (a, b), (c, d), (e, f) = (
        [part.take(indices(beside, at)) for part in chirp] for at in (j, k, abs(k - j))
    )
    cos, sin = a * c - b * d, a * d + b * c
    return cos * e + sin * f, sin * e - cos * f


def _pi(beside: Tensor) -> Tensor:
    """As a computed value, since `verify` holds even careful kernels to a constant's rounding."""
    return beside.builder.literal(1.0).apply("atan") * 4.0
