"""The discrete Fourier transform, as a product with a table of sines and cosines.

A signal is (..., length, parts), with one part if it is real and two if it is complex.
"""

import numpy as np

from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops.linear import matmul
from nnprec.ops.positions import check_foldable, indices, positions


def dft(x: Tensor, period: int, count: int, *, inverse: bool = False) -> Tensor:
    """y[k] = sum of x[j] exp(-2 pi i j k / period), for k below `count`, and j below the period.

    The inverse turns the other way, and divides by the period.
    """
    if period < 1 or x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"the shape {list(x.shape)} has no transform of length {period}")
    x = x[*(slice(None),) * (x.ndim - 2), :period]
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
    """From the first half of a real signal's spectrum. The rest mirrors it, so it counts twice."""
    bins = positions(x.shape[-2], 1)
    repeats = (2 * bins <= period) * np.where(2 * bins % max(period, 1), 2, 1)
    y = dft(x * indices(x, repeats), period, period, inverse=True)
    return y[*(slice(None),) * (y.ndim - 1), :1]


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
