"""What is measured only of a model's outputs: each feature, the largest one, and the extremes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnprec.analysis.measure.gauge import Gauge
from nnprec.analysis.measure.tally import Estimate, Groups
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms

# Shapes of a tolerance: its absolute and its relative part, at a value of the typical size.
SHAPES = np.array([(1.0, 0.0), (1.0, 1.0), (0.1, 1.0), (0.01, 1.0)])


@dataclass(frozen=True)
class OutputBatch:
    feature_errors: Array
    feature_references: Array
    agreement: Array  # by sample
    probabilities: bool
    magnitude: float  # the sum of |reference| / typical
    shaped_peaks: Array  # for each shape of tolerance, the largest |error| / shape
    shaped_norms: Array


def measure_output(gauge: Gauge, value: Array, samples: int, typical: float) -> OutputBatch:
    """`samples` leaves out any that pad a fixed batch size."""
    node = gauge.node
    features = node.shape[-1] if node.shape else 1

    def vectors(x: Array) -> Array:
        if node.constant or gauge.order is None or node.size < features * gauge.samples // len(x):
            return x.reshape(-1, features)
        return gauge.by_sample(x)[:samples].reshape(-1, features)

    error, reference = vectors(gauge.error(value)), vectors(gauge.live_reference)
    truth, found = vectors(gauge.reference.real), vectors(value.real)
    same = (truth.argmax(1) == found.argmax(1)) & ~np.isnan(found.sum(1, dtype=float))
    by_sample = len(same) % samples == 0 and not node.constant
    agreement = same.reshape(samples, -1).mean(1) if by_sample else np.full(samples, same.mean())

    sizes = np.abs(reference) / typical
    shaped = shaped_errors(np.abs(error), sizes)
    peaks, totals = zip(*((x.max(), norms(x)[0]) for x in shaped), strict=True)
    return OutputBatch(
        _column_norms(error),
        _column_norms(reference),
        agreement,
        _are_probabilities(truth),
        float(sizes.sum()),
        np.array(peaks),
        np.array(totals),
    )


def shaped_errors(errors: Array, sizes: Array) -> Iterator[Array]:
    """As multiples of each shape of tolerance. `sizes` is |reference| / its typical value."""
    for absolute, relative in SHAPES:
        yield errors / (np.maximum(absolute, sizes) if relative else absolute)


def _column_norms(x: Array) -> Array:
    return norms(x.T, x.shape[1])


def _are_probabilities(vectors: Array) -> bool:
    """Over classes, or their logarithms."""
    some = vectors[:64]
    chances = some if some.min() >= 0 else np.exp(np.minimum(some, 1))
    return bool(np.allclose(chances.sum(1), 1, rtol=0, atol=1e-4))


class OutputTally:
    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.feature_errors = self.feature_references = np.zeros(1)
        self.probabilities = True
        self.magnitude = 0.0
        self.shaped_peaks = self.shaped_norms = np.zeros(len(SHAPES))
        self._agreeing = np.zeros((2, groups.count))  # and how many there are

    def add(self, first: int, batch: OutputBatch) -> None:
        self.feature_errors = np.hypot(self.feature_errors, batch.feature_errors)
        self.feature_references = np.hypot(self.feature_references, batch.feature_references)
        self.probabilities &= batch.probabilities
        self.magnitude += batch.magnitude
        self.shaped_peaks = np.maximum(self.shaped_peaks, batch.shaped_peaks)
        self.shaped_norms = np.hypot(self.shaped_norms, batch.shaped_norms)
        slots = (first + np.arange(len(batch.agreement))) % self.groups.count
        np.add.at(self._agreeing[0], slots, batch.agreement)
        np.add.at(self._agreeing[1], slots, 1)

    def agreement(self) -> Estimate | None:
        if len(self.feature_errors) == 1:
            return None
        agreeing, count = self._agreeing.sum(1)
        sums = self.groups.resample(self._agreeing)
        return Estimate.of(float(agreeing / count), None if sums is None else sums[0] / sums[1])
