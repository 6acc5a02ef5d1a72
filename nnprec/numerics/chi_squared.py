"""Quantiles of a norm of Gaussian errors."""

import math
from statistics import NormalDist

import numpy as np

from nnprec.numerics.arrays import Array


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
