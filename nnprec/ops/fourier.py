"""The discrete Fourier transform, as a product with a table of sines and cosines.

A signal is (..., length, parts), with one part if it is real and two if it is complex.
"""

import numpy as np

from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.constants import PI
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
    cos, sin = _circle(x, period)
    sin = sin if inverse else -sin
    # For each angle: what a real part gives to (real, imaginary), and then an imaginary part.
    turns = concat([cos, sin, -sin, cos][: 2 * parts], -1).reshape(period, parts, 2)
    table = turns.take(indices(x, np.outer(positions(length), positions(count)) % period))
    y = matmul(x.reshape(*outer, -1), table.moveaxis(2, 1).reshape(length * parts, -1))
    return (y / period if inverse else y).reshape(*outer, count, 2)


def real_inverse_dft(x: Tensor, period: int) -> Tensor:
    """From the first half of a real signal's spectrum. The rest mirrors it, so it counts twice."""
    bins = positions(x.shape[-2], 1)
    repeats = (2 * bins <= period) * np.where(2 * bins % max(period, 1), 2, 1)
    y = dft(x * indices(x, repeats), period, period, inverse=True)
    return y[*(slice(None),) * (y.ndim - 1), :1]


def _circle(beside: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """cos and sin of 2 pi k / period, as columns. Their zeros are exact."""
    k = positions(period, 1)
    nearest = np.where(2 * k > period, k - period, k)  # a smaller angle has a smaller error
    angles = indices(beside, nearest) * (2 * PI / period)
    flat = indices(beside, 2 * k % period == 0)
    upright = indices(beside, 4 * k % (2 * period) == period)
    return upright.select(0.0, angles.apply("cos")), flat.select(0.0, angles.apply("sin"))
