"""How far an error may lie from those of a few simulated implementations, by chance and by design.

A squared error norm is a weighted sum of squared Gaussians. It is treated as a chi-squared variable
with the simulated draws' mean and variance: one output has about one degree of freedom, a
saturated softmax hardly more, and a million independent values leave chance no room at all.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from nnprec.numerics.arrays import Array

SLACK = 2.0  # for what no variant models, such as unfused steps inside a layer; 0.3 digits
_SLACK_BESIDE_CHANCE = 1.3  # both are seldom at their worst together
_LEAST_FREEDOM = 0.5  # under 1, for the tails of a sample at the edge of saturation


@dataclass(frozen=True)
class Excess:
    """An error as a multiple of the loosest correct implementations' usual one."""

    ratio: float
    limit: float
    sample: int | None = None

    def __bool__(self) -> bool:
        return self.ratio > self.limit


def freedom(squares: Array, values: float) -> Array:
    """Degrees of freedom, from draws along the first axis, and on the low side if they are few."""
    draws, mean = len(squares), squares.mean(0)
    with np.errstate(all="ignore"):
        spread = np.nan_to_num((squares / mean).var(0, ddof=1), nan=2.0)
        spread = np.maximum(spread, spread.mean()) * (1 + 3 * math.sqrt(2 / (draws - 1)))
        return np.asarray(np.clip(2 / spread, _LEAST_FREEDOM, values))


def reach(degrees: Array, chance: float) -> Array:
    """The multiple of its RMS that a norm passes with this chance, by Wilson and Hilferty."""
    variance = 2 / (9 * degrees)
    return np.asarray((1 - variance - NormalDist().inv_cdf(chance) * np.sqrt(variance)) ** 1.5)


def overall(errors: Array, draws: Array, floors: Array, values: int, chance: float) -> Excess:
    """Of all samples together. `draws` is (draws, samples), of error norms like `errors`."""
    totals = (draws**2).sum(1)
    usual = np.maximum((draws**2).mean(0), floors**2).sum()
    degrees = np.maximum(freedom(totals, values), 1)
    limit = max(SLACK, _SLACK_BESIDE_CHANCE * float(reach(degrees, chance)))
    return Excess(float(_ratio(math.sqrt((errors**2).sum()), math.sqrt(usual))), limit)


def evenly(errors: Array, draws: Array, floors: Array, values: int, chance: float) -> Excess:
    """The same with every sample counting alike, since a few sensitive ones can hide the rest."""
    usual = _usual(draws, floors)
    scales = np.hypot(usual, positive_median(usual)) + np.finfo(float).tiny
    return overall(errors / scales, draws / scales, floors / scales, values, chance)


def by_sample(
    errors: Array, draws: Array, floors: Array, values: int, chance: float
) -> tuple[Array, Array]:
    """Each sample's ratio and limit. `values` is the number in one sample."""
    limits = SLACK * reach(freedom(draws**2, values), chance)
    return _ratio(errors, _usual(draws, floors)), limits


def least_ratio(draws: Array, values: int, chance: float) -> float:
    """The part of its usual size that an error falls below with this chance."""
    degrees = max(float(freedom((draws**2).sum(1), values)), 1)
    return math.pow(chance, 1 / degrees) / math.sqrt(math.e)  # Chernoff's bound


def positive_median(x: Array) -> float:
    return float(np.median(x[x > 0])) if (x > 0).any() else 0.0


def _usual(draws: Array, floors: Array) -> Array:
    return np.asarray(np.maximum(np.sqrt((draws**2).mean(0)), floors))


def _ratio(error: Array | float, usual: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.where(np.equal(error, 0), 0.0, np.divide(error, usual))
