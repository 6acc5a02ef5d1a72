"""How much larger the worst error may be in fresh samples than in those that were run."""

import math
from statistics import NormalDist

import numpy as np

from nnprec.numerics.arrays import Array

FRESH = 10  # times as many samples as were run
CONFIDENCE = 0.95
_FEWEST_TO_FIT = 32


def growth(errors: Array, values: float) -> float:
    """`errors` holds a norm for each sample, or group of them, over so many `values` in all.

    The k largest exceed the next, u, by b on average. If the tail falls as exp(-x / b), one of
    FRESH times as many passes u + b ln(k FRESH / p) with the chance p. A normal tail falls faster,
    which leaves room for errors whose size differs from sample to sample.
    """
    rarity, ranked = FRESH / (1 - CONFIDENCE), np.sort(errors)[::-1]
    normal = _normal_peak(values * rarity) / _normal_peak(values)
    if len(ranked) < _FEWEST_TO_FIT or not 0 < ranked[0] < math.inf:
        return normal
    k = math.isqrt(len(ranked))
    level = ranked[k] + (ranked[:k].mean() - ranked[k]) * math.log(k * rarity)
    # A norm of several values varies less than the largest of them does.
    return max(float(level / ranked[0]), normal if values > len(ranked) else 1.0)


def _normal_peak(count: float) -> float:
    """The typical largest magnitude among so many standard normal values."""
    return -NormalDist().inv_cdf(0.5 / (count + 1))
