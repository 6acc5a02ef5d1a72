"""What is measured only of gradients: their direction, their bias, and whether they still work.

Training averages noise away, so a gradient with under one digit may serve. It is judged as a
direction, as an embedding is.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array, flat, memory_order
from nnprec.numerics.digits import relative_error
from nnprec.numerics.jit import statistic
from nnprec.reference.gradients import ZERO
from nnprec.reference.judged import JudgedValues
from nnprec.results import Health

# Relative errors that can turn a vector to the cosines 0.9 and 0.5.
MOST_WORKING, _MOST_DEGRADED = (math.sqrt(1 - cosine**2) for cosine in (1 - SMALL, 0.5))
_ROUNDS_TO_ZERO = SMALL**2  # of its terms: rounding them may make a smaller sum 0, by chance


@dataclass(frozen=True)
class GradientStats:
    """Over some batches."""

    size: float = 0.0  # the norm of the reference
    along: float = 0.0  # the error's part in the reference's direction, over that norm
    nonzero: float = 0.0  # of the reference's values
    flushed: float = 0.0  # of those, which became 0
    lost: float = 0.0  # the norm of those

    @classmethod
    def of(cls, truth: JudgedValues, value: Array) -> "GradientStats":
        size = float(np.hypot.reduce(truth.norms))
        order = memory_order(truth.reference, 0)
        true, found = (x.real.transpose(order) for x in (truth.reference, value))
        held = np.float64 if found.dtype == np.float64 else np.float32  # a real run's has 16 bits
        unit = 1 / size if size else 0.0
        along, nonzero, flushed, lost = _compared(flat(true), flat(found, held), unit)
        return cls(size, along, nonzero, flushed, size * math.sqrt(lost))

    def __add__(self, other: "GradientStats") -> "GradientStats":
        size = math.hypot(self.size, other.size)
        along = sum(x.along * (x.size / size) ** 2 for x in (self, other) if x.size)
        counts = self.nonzero + other.nonzero, self.flushed + other.flushed
        return GradientStats(size, along, *counts, math.hypot(self.lost, other.lost))

    @property
    def gain(self) -> float:
        """g' . g / g . g"""
        return 1 + self.along

    @property
    def underflow(self) -> float:
        return self.flushed / max(self.nonzero, 1)

    def cosine(self, error: float) -> float:
        """From the error's norm: |g'|^2 = |g|^2 (1 + 2 along + relative error^2)."""
        relative = float(relative_error(error, self.size))
        length = math.sqrt(max(1 + 2 * self.along + relative * relative, 0.0))
        return min(self.gain / length, 1.0) if 0 < length < math.inf and self.gain else 0.0

    def health(self, error: float, uncancelled: float) -> Health:
        """Both are norms. Other batches drown an error, but not values that become 0 in each."""
        if math.isfinite(error) and is_zero(self.size, uncancelled):
            return "works"
        vanished = relative_error(self.lost, max(self.size, _ROUNDS_TO_ZERO * uncancelled))
        relative = max(float(relative_error(error, uncancelled)), float(vanished))
        if relative <= MOST_WORKING:
            return "works"
        return "degraded" if relative <= _MOST_DEGRADED else "ruined"


@statistic
def _compared(true: Array, found: Array, unit: float) -> tuple[float, float, float, float]:
    along = nonzero = flushed = lost = 0.0
    for i in range(len(true)):
        along += (np.float64(found[i]) - true[i]) * unit * (true[i] * unit)
        nonzero += true[i] != 0
        flushed += (true[i] != 0) & (found[i] == 0)
        lost += (found[i] == 0) * (true[i] * unit) ** 2
    return along, nonzero, flushed, lost


def is_zero(size: float, uncancelled: float) -> bool:
    """As that of a bias before a batch norm is. All that any format computes of it is noise."""
    return size <= ZERO * uncancelled
