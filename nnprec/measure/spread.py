"""How much an output varies from sample to sample. An offset adds to its size, and not to this."""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.reference.judged import JudgedValues

_PLACES = 4096  # in a sample, which stand for all


@dataclass(frozen=True)
class Spread:
    """Arrays are by place in a sample."""

    counts: Array
    means: Array
    squares: Array  # of the values' distances from their mean, summed

    @classmethod
    def of(cls, truth: JudgedValues, samples: int) -> "Spread":
        def some(values: Array) -> Array:
            rows = truth.by_sample(values)[:samples]
            return rows[:, :: rows.shape[1] // _PLACES | 1]

        values = some(truth.reference.real).astype(float)
        live = np.ones(values.shape, bool) if truth.hidden is None else ~some(truth.hidden)
        counts = live.sum(0)
        means = values.sum(0, where=live) / np.maximum(counts, 1)
        return cls(counts, means, ((values - means) ** 2).sum(0, where=live))

    def __add__(self, other: "Spread") -> "Spread":
        """Chan's formula: M = M1 + M2 + (m2 - m1)^2 n1 n2 / n."""
        counts, gap = self.counts + other.counts, other.means - self.means
        part = other.counts / np.maximum(counts, 1)
        squares = self.squares + other.squares + gap**2 * self.counts * part
        return Spread(counts, self.means + gap * part, squares)

    @property
    def value(self) -> float | None:
        """The standard deviation at one place or, for a single sample, over its places."""
        freedom = float(np.maximum(self.counts - 1, 0).sum())
        seen = self.means[self.counts > 0]
        variance = self.squares.sum() / freedom if freedom else seen.var() if len(seen) else 0.0
        return math.sqrt(variance) if 0 < variance < math.inf else None
