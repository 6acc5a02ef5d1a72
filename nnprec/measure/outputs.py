"""What is measured only of a model's outputs: each feature, the largest one, and the extremes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnprec.measure.agreement import AgreementBatch, AgreementStats, measure_agreement
from nnprec.measure.errors import Groups
from nnprec.measure.features import feature_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms
from nnprec.reference.judged import JudgedValues

_CHUNK = 2**15
# Shapes of a tolerance: its absolute and its relative part, at a value of the typical size.
SHAPES = np.array([(1.0, 0.0), (1.0, 1.0), (0.1, 1.0), (0.01, 1.0)])


@dataclass(frozen=True)
class OutputBatch:
    feature_errors: Array  # norms
    column_peaks: Array  # the largest |error| at each position of the last axis
    agreement: AgreementBatch
    magnitude: float  # the sum of |reference| / typical
    shaped_peaks: Array  # for each shape of tolerance, the largest |error| / shape
    shaped_norms: Array


def measure_output(
    truth: JudgedValues, value: Array, rows: int, samples: int, typical: float
) -> OutputBatch:
    """`samples` leaves out any that fill a fixed batch size."""
    node = truth.node
    features = node.shape[-1] if node.shape else 1

    def vectors(x: Array, width: int = features) -> Array:
        if node.constant or truth.order is None or node.size < width * rows:
            return x.reshape(-1, width)
        return truth.by_sample(x)[:samples].reshape(-1, width)

    error = truth.error(value)
    width = 1 if node.size == rows else features  # the last axis may be that of a fixed batch
    true, found = vectors(truth.reference.real, width), vectors(value.real, width)
    padding = truth.left_out.get("padding")
    judged = np.ones(len(true), bool) if padding is None else ~vectors(padding, width).all(1)
    columns, magnitude, peaks, totals = _extremes(
        vectors(error), vectors(truth.live_reference), typical
    )
    return OutputBatch(
        feature_norms(truth, error, rows, samples),
        np.nan_to_num(columns, nan=np.inf, posinf=np.inf),
        measure_agreement(true, found, np.asarray(judged), samples),
        magnitude,
        peaks,
        totals,
    )


def _extremes(error: Array, true: Array, typical: float) -> tuple[Array, float, Array, Array]:
    """As in `OutputBatch`. A few rows at a time stay in the CPU's cache."""
    columns, magnitude = np.zeros(error.shape[1]), 0.0
    peaks, totals, step = np.zeros(len(SHAPES)), np.zeros(len(SHAPES)), _CHUNK // len(columns) + 1
    for rows in (slice(start, start + step) for start in range(0, len(error), step)):
        sizes, distances = np.abs(true[rows]) / typical, np.abs(error[rows])
        columns, magnitude = np.maximum(columns, distances.max(0)), magnitude + float(sizes.sum())
        for i, x in enumerate(shaped_errors(distances, sizes)):
            peaks[i], totals[i] = np.maximum(peaks[i], x.max()), np.hypot(totals[i], norms(x)[0])
    return columns, magnitude, peaks, totals


def shaped_errors(errors: Array, sizes: Array) -> Iterator[Array]:
    """As multiples of each shape of tolerance. `sizes` is |reference| / its typical value."""
    for absolute, relative in SHAPES:
        yield errors / (np.maximum(absolute, sizes) if relative else absolute)


class OutputStats:
    def __init__(self, groups: Groups) -> None:
        self.feature_errors = self.column_peaks = np.zeros(1)
        self.magnitude = 0.0
        self.shaped_peaks = self.shaped_norms = np.zeros(len(SHAPES))
        self.agreement = AgreementStats(groups)

    def add(self, first: int, batch: OutputBatch) -> None:
        self.feature_errors = np.hypot(self.feature_errors, batch.feature_errors)
        self.column_peaks = np.maximum(self.column_peaks, batch.column_peaks)
        self.magnitude += batch.magnitude
        self.shaped_peaks = np.maximum(self.shaped_peaks, batch.shaped_peaks)
        self.shaped_norms = np.hypot(self.shaped_norms, batch.shaped_norms)
        self.agreement.add(first, batch.agreement)
