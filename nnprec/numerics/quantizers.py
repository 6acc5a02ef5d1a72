"""How a measurement is recorded: on a converter's even levels, or to so many decimal digits.

Each number is a float, or an array that broadcasts against a sample.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.numerics.arrays import Array

_LEAST_POWER, _MOST_POWER = -308, 308
# Parsed, since pow() need not be correctly rounded.
_POWERS = np.array([float(f"1e{n}") for n in range(_LEAST_POWER, _MOST_POWER + 1)])


@dataclass(frozen=True, eq=False)
class Levels:
    """low + k step, up to `high`. With no ends, every multiple of the step."""

    step: Array | float
    low: Array | float = -math.inf
    high: Array | float = math.inf

    def nearest(self, x: Array) -> Array:
        origin = np.where(np.isfinite(self.low), self.low, 0.0)
        steps = np.rint((np.clip(x, self.low, self.high) - origin) / self.step)
        level = origin + steps * self.step
        return np.where(self.high - level < self.step / 2, self.high, level)

    def step_at(self, x: Array) -> Array:
        return np.broadcast_to(self.step, x.shape)

    def cell(self, level: Array) -> tuple[Array, Array]:
        """The ends of the values that round to a level without being clipped."""
        return level - self.step / 2, level + self.step / 2


@dataclass(frozen=True, eq=False)
class SignificantDigits:
    digits: Array | float
    low = -math.inf
    high = math.inf

    def nearest(self, x: Array) -> Array:
        # One of the two is 1. Dividing by 100 is correctly rounded, and multiplying by 0.01 is not.
        place = self._last_place(x)
        up, down = _power(np.maximum(-place, 0)), _power(np.maximum(place, 0))
        return np.asarray(np.rint(x * up / down) / up * down)

    def step_at(self, x: Array) -> Array:
        return np.where(x == 0, 0.0, _power(self._last_place(x)))

    def cell(self, level: Array) -> tuple[Array, Array]:
        """To three digits, 1.00 stands for 0.9995 to 1.005: below it the step is finer."""
        below, above = (self.step_at(np.nextafter(level, end)) for end in (-math.inf, math.inf))
        below, above = np.where(level == 0, 0.0, [below, above])  # only 0 rounds to 0
        return level - below / 2, level + above / 2

    def _last_place(self, x: Array) -> Array:
        first = np.searchsorted(_POWERS, abs(x), "right") - 1 + _LEAST_POWER
        return np.asarray(np.maximum(first + 1 - np.asarray(self.digits, int), _LEAST_POWER))


Quantizer = Levels | SignificantDigits


def is_clipped(quantizer: Quantizer, x: Array) -> Array:
    """More than half a step outside the range, where no level is as near as a step promises."""
    half = quantizer.step_at(x) / 2
    return np.asarray((x < quantizer.low - half) | (x > quantizer.high + half))


def _power(exponents: Array) -> Array:
    return np.asarray(_POWERS[exponents - _LEAST_POWER])
