"""How far an error may lie from those of a few simulated implementations, by chance and by design.

A squared error norm is a weighted sum of squared Gaussians. It is treated as a chi-squared variable
with the simulated draws' mean and variance: one output has about one degree of freedom, a
saturated softmax hardly more, and a million independent values leave chance no room at all.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import rms_quantile

_SLACK = 2.0  # for what no variant models, such as unfused steps inside a layer; 0.3 digits
_SLACK_BESIDE_CHANCE = 1.15  # both are seldom at their worst together
_USUAL = 0.1, 0.5  # the least and the most of its bound that a value's RMS error is taken to be
_BEYOND_ROUNDING = 1e100  # only the bound of an exact value gives such a ratio
_LEAST_FREEDOM = 0.5  # under 1, for the tails of a sample at the edge of saturation


@dataclass(frozen=True)
class Excess:
    """An error as a multiple of the loosest correct implementations' usual one."""

    ratio: float
    limit: float

    def __bool__(self) -> bool:
        return bool(self.ratio > self.limit)

    def __str__(self) -> str:
        if self.ratio > _BEYOND_ROUNDING:
            return "not 0, where a correct implementation is exact"
        ratio = f"{self.ratio:,.{1 if self.ratio < 100 else 0}f}"
        return f"{ratio} times that of a correct implementation, where {self.limit:.1f} would pass"


def usual(draws: Array, floors: Array | float) -> Array:
    """Each sample's RMS error. `draws` is (draws, samples), of error norms, here and below."""
    return np.asarray(np.maximum(np.sqrt((draws**2).mean(0)), floors))


def overall_freedom(draws: Array, values: int) -> float:
    return max(float(_freedom((draws**2).sum(1), values)), 1.0)


def overall_limit(draws: Array, values: int, chance: float) -> float:
    """For all samples together, as a multiple of their usual error."""
    degrees = np.asarray(overall_freedom(draws, values))
    return max(_SLACK, _SLACK_BESIDE_CHANCE * float(_reach(degrees, chance)))


def evenly(errors: Array, draws: Array, floors: Array, values: int, chance: float) -> Excess:
    """Of all samples together."""
    sizes = np.hypot.reduce(usual(draws, 0.0)), np.hypot.reduce(floors)
    ratio = relative_error(np.hypot.reduce(errors), max(sizes))
    return Excess(float(ratio), overall_limit(draws, values, chance))


def share_of_bound(draws: Array, inexact: Array) -> float:
    """A value's usual error, in units of its bound. In those all values are alike, so all of them
    tell what a few draws of one sample or feature would understate.
    """
    share = relative_error(np.hypot.reduce(usual(draws, 0.0)), np.hypot.reduce(inexact))
    return float(np.clip(share, *_USUAL))


def by_part(
    errors: Array, draws: Array, floors: Array, values: int, chance: float
) -> tuple[Array, Array]:
    """Each sample's or feature's ratio and limit. `values` is the number in one of them."""
    limits = _SLACK * _reach(_freedom(draws**2, values), chance)
    return relative_error(errors, usual(draws, floors)), limits


def by_value(errors: Array, draws: Array, values: int, chance: float) -> tuple[Array, Array]:
    """Each sample's worst value and its limit, both in units of that value's bound."""
    reached = usual(draws, 0.0) * _reach(_freedom(draws**2, values), chance)
    return errors, _SLACK * np.maximum(reached, 1.0)


def least_ratio(draws: Array, values: int, chance: float) -> float:
    """The part of its usual size that an error falls below with this chance (Chernoff's bound)."""
    return math.pow(chance, 1 / overall_freedom(draws, values)) / math.sqrt(math.e)


def _freedom(squares: Array, values: float) -> Array:
    """Degrees of freedom, from draws along the first axis, and on the low side if they are few."""
    draws, mean = len(squares), squares.mean(0)
    with np.errstate(all="ignore"):
        spread = np.nan_to_num((squares / mean).var(0, ddof=1), nan=2.0)
        spread = np.maximum(spread, spread.mean()) * (1 + 3 * math.sqrt(2 / (draws - 1)))
        return np.asarray(np.clip(2 / spread, _LEAST_FREEDOM, values))


def _reach(degrees: Array, chance: float) -> Array:
    """The multiple of its RMS that a norm passes with this chance."""
    return rms_quantile(degrees, 1 - chance)
