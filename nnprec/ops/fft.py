"""The fast Fourier transform along the last axis, as FFT libraries compute it.

With n = r m, j = m j1 + j2 and k = k1 + r k2, a transform of length n is one of length r over j1,
a turn by j2 k1 / n, and one of length m over j2. Its error grows as the root of log n.
"""

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.numerics.arrays import Array
from nnprec.ops.complex import Complex
from nnprec.ops.indexing import along
from nnprec.ops.positions import check_foldable, indices, positions
from nnprec.ops.windows import pad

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
    """From the first half of a real signal's spectrum. The rest mirrors it, so it counts twice."""
    bins = positions(n // 2 + 1)
    repeats = indices(x.real, np.where(2 * bins % n, 2, 1))
    half = x.each(lambda part: resized(part, len(bins)) * repeats)
    return fft(half.each(lambda part: resized(part, n)), inverse=True).real


def resized(x: Tensor, length: int) -> Tensor:
    """The last axis is cut, or filled with zeros."""
    return pad(x, [(0, length - x.shape[-1])], first_axis=x.ndim - 1)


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
    spectrum = fft((x * chirp).each(lambda part: resized(part, length)))
    y = fft(spectrum * response, inverse=True)
    return y.each(lambda part: resized(part, n) / length) * chirp


def _turns(beside: Tensor, steps: Array, period: int) -> Complex:
    """exp(-2 pi i steps / period), rounded once, as libraries' tables are. Its zeros are exact."""
    check_foldable(*steps.shape)
    steps = steps % period
    angles = 2 * np.pi * steps / period
    cos = np.where(4 * steps % (2 * period) == period, 0.0, np.cos(angles))
    sin = np.where(2 * steps % period == 0, 0.0, -np.sin(angles))
    builder = beside.builder
    return Complex(*(builder.cast(builder.literal(x), Role.CONSTANT) for x in (cos, sin)))
