"""Each sample's error at every point, merged in bounded memory, and the digits with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnprec.engine.memory import MOST_GROUPS
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of, relative_error
from nnprec.numerics.norms import norms
from nnprec.reference.yardstick import Yardstick

_GROUPS = 9_973  # prime, so that no period in the data's order fills a group with one kind
_RESAMPLES = 200  # which give a standard error to 1 / sqrt(2 x 200) = 5%
_FEWEST_TO_RESAMPLE = 8  # samples. With fewer, no figure has an interval
_NORMAL_ENDS = np.array([[-1.96], [1.96]])  # of 95%, in standard errors


class Groups:
    """Each sample is a group of its own, or past 10,000 they are dealt into groups in turn."""

    def __init__(self, samples: int, seed: int) -> None:
        self.samples = samples
        self.count = samples if samples <= MOST_GROUPS else _GROUPS
        self.seed = seed

    def chunks(self, first: int, count: int) -> list[tuple[slice, Array]]:
        """A batch's samples, in stretches that meet no group twice, with their numbers."""
        starts = range(0, count, self.count)
        stops = (min(start + self.count, count) for start in starts)
        return [(slice(a, b), first + np.arange(a, b)) for a, b in zip(starts, stops, strict=True)]

    def resample(self, sums: Array) -> Array | None:
        """Bootstrap totals of (figures, groups), as (figures, resamples)."""
        if self.samples < _FEWEST_TO_RESAMPLE:
            return None
        totals: Array = sums @ self._counts.T
        return totals

    @cached_property
    def _counts(self) -> Array:
        """How often each resample draws each group. Every figure of every dtype shares them."""
        random = np.random.default_rng(self.seed)
        draws = (random.integers(self.count, size=self.count) for _ in range(_RESAMPLES))
        return np.array([np.bincount(each, minlength=self.count) for each in draws], float)


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None
    stderr: float | None = None

    @classmethod
    def of(cls, value: float, resampled: Array | None) -> "Estimate":
        return cls(value) if resampled is None else cls.each(np.array([value]), resampled[None])[0]

    @classmethod
    def each(cls, values: Array, resampled: Array) -> list["Estimate"]:
        """With a row of resamples for each value."""
        # Percentiles of so few resamples cover too little, so the normal interval may widen them.
        stderrs = resampled.std(1, ddof=1)
        normal = np.clip(values + _NORMAL_ENDS * stderrs, resampled.min(1), resampled.max(1))
        ends = [*np.percentile(resampled, [2.5, 97.5], 1, method="weibull"), values, *normal]
        columns = (
            x.tolist() for x in (values, np.fmin.reduce(ends), np.fmax.reduce(ends), stderrs)
        )
        return [cls(x, (low, high), stderr) for x, low, high, stderr in zip(*columns, strict=True)]


class TypicalSamples:
    """One sample of each group stands for it, in the medians that errors are held against."""

    def __init__(self, points: int, widths: Sequence[float], groups: Groups) -> None:
        """`widths` are the values in one sample of each output."""
        self.groups, self.widths = groups, widths
        self.norms = np.zeros((points, groups.count))
        self.sizes = np.zeros((2, len(widths), groups.count))

    def add(self, first: int, references: Array, sizes: Array) -> None:
        rounds, slots = np.divmod(first + np.arange(references.shape[1]), self.groups.count)
        stands = rounds == slots % (self.groups.samples // self.groups.count)
        self.norms[:, slots[stands]] = references[:, stands]
        self.sizes[..., slots[stands]] = sizes[..., stands]

    @cached_property
    def yardstick(self) -> Yardstick:
        """Once all samples are added."""
        return Yardstick(self.norms, self.sizes, self.widths)


class ErrorStats:
    """Norms are (points, groups): the layers, and then the outputs."""

    def __init__(self, typical: TypicalSamples) -> None:
        self.groups, self._typical, shape = typical.groups, typical, typical.norms.shape
        self.error, self.reference = np.zeros((2, *shape))
        self.nonfinite = np.zeros(shape[0], int)
        # Each group's worst sample is kept whole.
        self._worst_error, self._worst_reference = np.zeros((2, *shape))
        self._worst_sizes = np.zeros(typical.sizes.shape)
        self._worst_sample = np.tile(np.arange(shape[1]), (shape[0], 1))

    def add(self, first: int, errors: Array, references: Array, sizes: Array) -> None:
        """`sizes` are the outputs', as `Yardstick` takes them."""
        self.nonfinite += np.isinf(errors).sum(1)
        for part, samples in self.groups.chunks(first, errors.shape[1]):
            error, reference = errors[:, part], references[:, part]
            rounds, slots = np.divmod(samples, self.groups.count)
            self.error[:, slots] = np.hypot(self.error[:, slots], error)
            self.reference[:, slots] = np.hypot(self.reference[:, slots], reference)
            kept = self._worst_error[:, slots], self._worst_reference[:, slots]
            worse = np.broadcast_to(rounds == 0, error.shape)
            if rounds.any():
                against = Yardstick(reference, sizes[..., part], self._typical.widths).of_points
                worse = worse | (
                    relative_error(error, against(reference, sizes[..., part]))
                    > relative_error(kept[0], against(kept[1], self._worst_sizes[..., slots]))
                )
            self._worst_error[:, slots] = np.where(worse, error, kept[0])
            self._worst_reference[:, slots] = np.where(worse, reference, kept[1])
            self._worst_sample[:, slots] = np.where(worse, samples, self._worst_sample[:, slots])
            self._worst_sizes[..., slots] = np.where(
                worse[-sizes.shape[1] :], sizes[..., part], self._worst_sizes[..., slots]
            )

    @cached_property
    def worst_samples(self) -> tuple[Array, Array]:
        """Relative errors and the numbers of their samples, the worst first, once all are added."""
        against = self._typical.yardstick.of_points(self._worst_reference, self._worst_sizes)
        errors = relative_error(self._worst_error, against)
        order = np.argsort(-errors, axis=1, kind="stable")
        return (
            np.take_along_axis(errors, order, 1),
            np.take_along_axis(self._worst_sample, order, 1),
        )

    def relative_errors(self) -> Array:
        points = len(self.error)
        return relative_error(norms(self.error, points), norms(self.reference, points))

    def digits(self, caps: Array) -> list[Estimate]:
        values = np.minimum(digits_of(self.relative_errors(), 1.0, np.inf), caps)
        broken = np.isinf(self.error)
        parts = np.stack([np.where(broken, 0.0, self.error), self.reference])
        scales = np.maximum(parts.max(axis=2, keepdims=True), np.finfo(float).tiny)
        sums = self.groups.resample(np.concatenate([(parts / scales) ** 2, [broken]]))
        if sums is None:
            return [Estimate(float(value)) for value in values]
        error, reference = np.sqrt(sums[:2]) * scales
        draws = digits_of(np.where(sums[2] > 0, np.inf, error), reference, np.inf)
        return Estimate.each(values, np.minimum(draws, caps[:, None]))
