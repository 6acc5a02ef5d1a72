"""What is measured only of a model's outputs: extremes, agreement, spread, and whole numbers.

Each has a figure for one batch, and a way to merge those in order.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from nnprec.engine.model import OutputKind
from nnprec.harm import SMALL
from nnprec.measure.errors import Estimate, Groups
from nnprec.measure.features import feature_norms
from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.digits import relative_error
from nnprec.numerics.jit import bits, statistic
from nnprec.numerics.norms import norms
from nnprec.reference.judged import JudgedValues
from nnprec.results import MOST_TABLED_FEATURES

_LEAST_TYPICAL = 1e-300  # whose inverse float64 holds
# Shapes of a tolerance: its absolute and its relative part, at a value of the typical size.
SHAPES = np.array([(1.0, 0.0), (1.0, 1.0), (0.1, 1.0), (0.01, 1.0)])
_ROUNDED_TOTAL = 1e-6  # how far from 1 the reference's probabilities may add up
_PLACES = 4096  # in a sample, which stand for all


@dataclass(frozen=True)
class AgreementBatch:
    """How often an output leads to the same decision as the reference's.

    A vector decides by its largest element, one probability by its side of 0.5, and one logit by
    its side of 0. Only all the samples show which of the two a lone value is, so both are counted.
    """

    counts: Array  # (3, samples): the vectors; those that agree as logits; and as probabilities
    width: int
    low: float  # of the reference's values
    high: float
    distribution: bool  # every vector holds the probabilities of classes, or their logarithms

    def __add__(self, tile: "AgreementBatch") -> "AgreementBatch":
        ends = min(self.low, tile.low), max(self.high, tile.high)
        distribution = self.distribution and tile.distribution
        return AgreementBatch(self.counts + tile.counts, self.width, *ends, distribution)


def _measure_agreement(true: Array, found: Array, judged: Array, samples: int) -> AgreementBatch:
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


@dataclass(frozen=True)
class ColumnSums:
    """Of the errors at each position of a short last axis."""

    counts: Array
    totals: Array
    norms: Array

    @classmethod
    def of(cls, errors: Array, judged: Array) -> "ColumnSums":
        """Both are (vectors, width)."""
        sizes = norms(np.ascontiguousarray(errors.T), errors.shape[1])
        return cls(judged.sum(0), errors.sum(0, dtype=float), sizes)

    @np.errstate(all="ignore")  # infinities of both signs
    def __add__(self, other: "ColumnSums") -> "ColumnSums":
        sizes = np.hypot(self.norms, other.norms)
        return ColumnSums(self.counts + other.counts, self.totals + other.totals, sizes)

    @property
    def means(self) -> list[float]:
        return [*map(float, self.totals / np.maximum(self.counts, 1))]

    @property
    def typical(self) -> list[float]:
        return [*map(float, self.norms / np.sqrt(np.maximum(self.counts, 1)))]


@dataclass(frozen=True)
class OutputErrors:
    """They add up alike over a sample's tiles and over batches."""

    features: Array  # norms
    column_peaks: Array  # the largest |error| at each position of the last axis
    column_sums: ColumnSums | None
    magnitude: float  # the sum of |reference| / typical
    shaped_peaks: Array  # for each shape of tolerance, the largest |error| / shape
    shaped_norms: Array

    def __add__(self, other: "OutputErrors") -> "OutputErrors":
        ours, theirs = self.column_sums, other.column_sums
        return OutputErrors(
            np.hypot(self.features, other.features),
            np.maximum(self.column_peaks, other.column_peaks),
            ours + theirs if ours and theirs else ours or theirs,
            self.magnitude + other.magnitude,
            np.maximum(self.shaped_peaks, other.shaped_peaks),
            np.hypot(self.shaped_norms, other.shaped_norms),
        )


@dataclass(frozen=True)
class OutputBatch:
    errors: OutputErrors
    agreement: AgreementBatch

    def __add__(self, tile: "OutputBatch") -> "OutputBatch":
        """With more positions of the same samples."""
        return OutputBatch(self.errors + tile.errors, self.agreement + tile.agreement)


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
    columns, magnitude, peaks, totals = extremes(
        vectors(error), vectors(truth.live_reference), typical
    )
    sums = None
    is_vectors = len(node.shape) <= 3 and node.size % (width * rows) == 0  # and not an image
    if is_vectors and width <= MOST_TABLED_FEATURES:
        counted = truth.live(np.ones(error.shape))
        sums = ColumnSums.of(vectors(error, width), vectors(counted, width))
    by_feature = feature_norms(truth, error, rows, samples)
    columns = np.nan_to_num(columns, nan=np.inf, posinf=np.inf)
    return OutputBatch(
        OutputErrors(by_feature, columns, sums, magnitude, peaks, totals),
        _measure_agreement(true, found, np.asarray(judged), samples),
    )


def extremes(error: Array, true: Array, typical: float) -> tuple[Array, float, Array, Array]:
    """As in `OutputErrors`. Both are (vectors, width), and `typical` is a true value's size."""
    columns, (peaks, squares) = np.zeros(error.shape[1]), np.zeros((2, len(SHAPES)))
    unit = max(typical, _LEAST_TYPICAL)
    maxima = columns.view(np.int64), peaks.view(np.int64)
    magnitude = _extremes_into(*maxima, squares, contiguous(error), contiguous(true), unit)
    return columns, magnitude, peaks * unit, np.sqrt(squares) * unit


@statistic
def _extremes_into(
    columns: Array, peaks: Array, squares: Array, error: Array, true: Array, unit: float
) -> float:
    """Maxima are of bits, which run on vectors and rank NaN first."""
    magnitude, scale = 0.0, 1 / unit
    for i in range(len(error)):
        for j in range(len(columns)):
            columns[j] = max(columns[j], bits(abs(error[i, j])))
            magnitude += abs(true[i, j]) * scale
        for shape in range(len(SHAPES)):
            absolute, relative, peak, total = SHAPES[shape, 0], SHAPES[shape, 1], 0, 0.0
            for j in range(len(columns)):
                shaped = abs(error[i, j]) / max(absolute * unit, relative * abs(true[i, j]))
                peak, total = max(peak, bits(shaped)), total + shaped * shaped
            peaks[shape], squares[shape] = max(peaks[shape], peak), squares[shape] + total
    return magnitude


class OutputStats:
    def __init__(self, groups: Groups) -> None:
        none, shaped = np.zeros(1), np.zeros(len(SHAPES))
        self.errors = OutputErrors(none, none, None, 0.0, shaped, shaped)
        self.agreement = AgreementStats(groups)

    def add(self, first: int, batch: OutputBatch) -> None:
        self.errors += batch.errors
        self.agreement.add(first, batch.agreement)


@dataclass(frozen=True)
class OutputSpread:
    """How much an output varies from sample to sample. An offset adds to its size, not to this.

    Arrays are by place in a sample.
    """

    counts: Array
    means: Array
    squares: Array  # of the values' distances from their mean, summed

    @classmethod
    def of(cls, truth: JudgedValues, samples: int) -> "OutputSpread":
        def some(values: Array) -> Array:
            rows = truth.by_sample(values)[:samples]
            return rows[:, :: rows.shape[1] * truth.whole.size // truth.node.size // _PLACES | 1]

        values = some(truth.reference.real).astype(float)
        live = np.ones(values.shape, bool) if truth.hidden is None else ~some(truth.hidden)
        counts = live.sum(0)
        means = values.sum(0, where=live) / np.maximum(counts, 1)
        return cls(counts, means, ((values - means) ** 2).sum(0, where=live))

    @classmethod
    def of_tiles(cls, tiles: Sequence["OutputSpread"]) -> "OutputSpread":
        return cls(*map(np.concatenate, zip(*map(astuple, tiles), strict=True)))

    def __add__(self, other: "OutputSpread") -> "OutputSpread":
        """Chan's formula: M = M1 + M2 + (m2 - m1)^2 n1 n2 / n."""
        counts, gap = self.counts + other.counts, other.means - self.means
        part = other.counts / np.maximum(counts, 1)
        squares = self.squares + other.squares + gap**2 * self.counts * part
        return OutputSpread(counts, self.means + gap * part, squares)

    @property
    def value(self) -> float | None:
        """The standard deviation at one place or, for a single sample, over its places."""
        freedom = float(np.maximum(self.counts - 1, 0).sum())
        seen = self.means[self.counts > 0]
        if not len(seen):
            return None
        variance = self.squares.sum() / freedom if freedom else seen.var()
        return math.sqrt(variance) if 0 < variance < math.inf else None


@dataclass(frozen=True)
class LabelStats:
    """Of an integer output: how many labels change, or how many digits a quantity keeps."""

    values: float = 0.0
    changed: float = 0.0
    error: float = 0.0  # the norm of the differences, each less the one level that a cast may tip
    reference: float = 0.0
    largest: float = 0.0  # of those differences

    @classmethod
    def of(cls, truth: JudgedValues, value: Array, samples: int) -> "LabelStats":
        error = truth.error(value)
        beyond = np.maximum(np.abs(error) - 1, 0)
        return cls(
            truth.count(truth.live(np.ones(error.shape)), samples),
            truth.count(error != 0, samples),
            float(norms(truth.sample_norms(beyond)[:samples])[0]),
            float(norms(truth.norms[:samples])[0]),
            float(np.nan_to_num(beyond, nan=np.inf).max()),
        )

    def __add__(self, other: "LabelStats") -> "LabelStats":
        return LabelStats(
            self.values + other.values,
            self.changed + other.changed,
            math.hypot(self.error, other.error),
            math.hypot(self.reference, other.reference),
            max(self.largest, other.largest),
        )

    @property
    def has_digits(self) -> bool:
        """Whether one level is small beside the values. Those of a 0/1 mask are labels."""
        return SMALL * self.reference > math.sqrt(self.values)

    def harm(self, quantity: bool) -> float:
        """A quantity's relative error, or the part of the labels that changed."""
        if quantity and self.has_digits:
            return float(relative_error(self.error, self.reference))
        return self.changed / max(self.values, 1)
