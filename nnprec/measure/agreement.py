"""How often an output leads to the same decision as the reference's.

A vector decides by its largest element. One probability decides by its side of 0.5, and one logit
by its side of 0. Only all the samples show which of the two a lone value is, so both are counted.
"""

from dataclasses import dataclass

import numpy as np

from nnprec.engine.model import OutputKind
from nnprec.measure.errors import Estimate, Groups
from nnprec.numerics.arrays import Array

_ROUNDED_TOTAL = 1e-6  # how far from 1 the reference's probabilities may add up


@dataclass(frozen=True)
class AgreementBatch:
    counts: Array  # (3, samples): the vectors; those that agree as logits; and as probabilities
    width: int
    low: float  # of the reference's values
    high: float
    distribution: bool  # every vector holds the probabilities of classes, or their logarithms


def measure_agreement(true: Array, found: Array, judged: Array, samples: int) -> AgreementBatch:
    """Both are (vectors, width), in the order of their samples. `judged` leaves out padding."""
    width = true.shape[1]
    if width == 1:
        same = [(true[:, 0] > middle) == (found[:, 0] > middle) for middle in (0.0, 0.5)]
    else:
        same = [true.argmax(1) == found.argmax(1)] * 2
    valid = judged & ~np.isnan(found.sum(1, dtype=float))
    parts = samples if len(judged) % samples == 0 else 1
    counts = np.array([judged, *(valid & x for x in same)]).reshape(3, parts, -1).sum(2)
    low = float(true.min(1)[judged].min(initial=np.inf))
    high = float(true.max(1)[judged].max(initial=-np.inf))
    distribution = False
    if width > 1 and (low >= 0 or high <= 0):
        totals = (true if high > 0 else np.exp(true)).sum(1, dtype=float)[judged]
        distribution = bool((np.abs(totals - 1) < _ROUNDED_TOTAL).all())
    by_sample = np.repeat(counts * (parts / samples), samples // parts, 1)
    return AgreementBatch(by_sample, width, low, high, distribution)


class AgreementStats:
    def __init__(self, groups: Groups) -> None:
        self._groups, self._counts = groups, np.zeros((3, groups.count))
        self._width, self._low, self._high = 1, np.inf, -np.inf
        self.distribution = True

    def add(self, first: int, batch: AgreementBatch) -> None:
        slots = (first + np.arange(batch.counts.shape[1])) % self._groups.count
        np.add.at(self._counts.T, slots, batch.counts.T)
        self._width = batch.width
        self._low, self._high = min(self._low, batch.low), max(self._high, batch.high)
        self.distribution &= batch.distribution

    def estimate(self, kind: OutputKind) -> Estimate | None:
        """None for a lone value that is no probability and never changes its sign."""
        if kind == "logits" or self._width > 1 or self._low < 0 < self._high:
            counts = self._counts[[0, 1]]
        elif self._low >= 0 and self._high <= 1:
            counts = self._counts[[0, 2]]
        else:
            return None
        vectors, agreeing = counts.sum(1)
        sums = self._groups.resample(counts)
        return Estimate.of(float(agreeing / vectors), None if sums is None else sums[1] / sums[0])
