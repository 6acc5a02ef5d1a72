"""Measures one batch: the reference and every reading go through the stages in step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.measure.features import feature_sizes
from nnprec.measure.gradients import GradientStats
from nnprec.measure.outputs import LabelStats, OutputBatch, OutputSpread, measure_output
from nnprec.measure.readings import Reading
from nnprec.measure.vectors import joined_vectors, measure_vectors
from nnprec.numerics.arrays import Array
from nnprec.reference.judged import JudgedStage, JudgedValues, Rider
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import SizeWalks
from nnprec.reference.yardstick import FeatureSizes
from nnprec.results import Omission

Watcher = Callable[[JudgedValues, Array], None]  # takes the truth, and a reading's value


@dataclass(frozen=True)
class BatchErrors:
    """Of one reading."""

    norms: Array  # (points, samples)
    largest: Array  # |error|, by point
    totals: Array  # of the signed errors, by point
    # By the outputs' positions. Each is either among `outputs` or among `gradients`.
    outputs: dict[int, OutputBatch]
    gradients: dict[int, GradientStats]
    labels: list[LabelStats]
    vectors: dict[int, Array]  # by the position of each output that is logits or an embedding


@dataclass
class BatchRanges:
    """How far the reference's values reach, and which are not judged. All are by node."""

    peaks: dict[int, float] = field(default_factory=dict)
    # Each evaluation's peak, for the nodes at which some reading's format gives out.
    past_limits: dict[int, Array] = field(default_factory=dict)
    masked: set[int] = field(default_factory=set)
    broken: set[int] = field(default_factory=set)  # gradients that are not finite
    left_out: Counter[tuple[int, Omission]] = field(default_factory=Counter)
    rescued: set[int] = field(default_factory=set)  # evaluations

    def note(self, found: JudgedStage, limits: Mapping[int, float], samples: int) -> None:
        self.masked |= found.masked
        self.rescued.update(np.flatnonzero(found.rescued).tolist())
        for index, peaks in found.peaks.items():
            self.peaks[index] = float(peaks.max())
            if self.peaks[index] > limits.get(index, np.inf):
                self.past_limits[index] = peaks
        for index, judged in found.judged.items():
            if judged.node.is_gradient and "infinite" in judged.left_out:
                self.broken.add(index)
            for reason, where in judged.left_out.items():
                self.left_out.update({(index, reason): judged.count(where, samples)})


@dataclass(frozen=True)
class BatchFigures:
    """Small enough to send, and merged in order by `Measurement.add`."""

    samples: range
    norms: Array  # of the reference: (points, samples)
    sizes: Array  # as `Yardstick` takes them
    uncancelled: Array  # by point, over these samples
    features: dict[int, FeatureSizes]  # by output
    spreads: dict[int, OutputSpread]
    ranges: BatchRanges
    errors: list[BatchErrors]


@np.errstate(all="ignore")
def measure_batch(
    reference: ReferenceModel,
    readings: Sequence[Reading],
    limits: Mapping[int, float],
    riders: Sequence[Rider],
    watchers: Sequence[Watcher | None],
    batch: Batch,
) -> BatchFigures:
    """`limits` holds the least of the formats' largest values, by node."""
    feed, samples = batch.feed(), batch.model.samples_in(batch.evaluations)
    points, count, trace = reference.points, len(samples), reference.trace(feed)
    if batch.evaluations.start:
        riders, watchers = (), ()
    errors = [_ErrorsSoFar(reference, feed, count, x) for _, x in zip_longest(readings, watchers)]
    walks = [reading.walk(feed, batch.evaluations.start) for reading in readings]
    ranges = BatchRanges()
    norms: dict[int, Array] = {}
    uncancelled: dict[int, Array] = {}
    outputs = _OutputsSoFar(reference, reference.size_walks(trace), count)
    for found in reference.judge(trace, batch=batch):
        for ride in riders:
            ride(found)
        ranges.note(found, limits, count)
        norms |= {index: judged.norms for index, judged in found.judged.items()}
        uncancelled |= {i: x.uncancelled for i, x in found.judged.items()}
        outputs.advance(found)
        for walk, own in zip(walks, errors, strict=True):
            walk.advance(found.stage, found.judged, partial(own.see, found.judged))

    plain = [points.by_point(each, count) for each in (norms, uncancelled)]
    sizes = np.array([each[points.at_outputs] for each in plain])
    for position, both in outputs.sizes.items():
        sizes[:, position] = both
    return BatchFigures(
        samples,
        plain[0],
        sizes,
        np.hypot.reduce(plain[1], 1),
        outputs.features,
        {position: OutputSpread.of_tiles(x) for position, x in outputs.spreads.items()},
        ranges,
        [each.by_point() for each in errors],
    )


class _OutputsSoFar:
    """The reference's own figures, by the position of each output that has `Sizes`."""

    def __init__(self, reference: ReferenceModel, walks: SizeWalks, samples: int) -> None:
        self._reference, self._walks, self._samples = reference, walks, samples
        self.sizes: dict[int, Array] = {}
        self.features: dict[int, FeatureSizes] = {}
        self.spreads: dict[int, list[OutputSpread]] = defaultdict(list)

    def advance(self, found: JudgedStage) -> None:
        self._walks.advance(found.stage)
        for index, judged in found.judged.items():
            for position in self._reference.points.positions_of(index):
                if position in self._reference.sizes:
                    self._add(position, judged)

    def _add(self, position: int, judged: JudgedValues) -> None:
        both, count = self._walks.finish(position, judged), self._samples
        sizes = [judged.sample_norms(x)[:count] for x in both]
        features = feature_sizes(judged, both, self._reference.graph.rows, count)
        self.sizes[position] = np.hypot(self.sizes.get(position, 0.0), sizes)
        before = self.features.get(position)
        self.features[position] = before.joined(features) if before else features
        self.spreads[position].append(OutputSpread.of(judged, count))


class _ErrorsSoFar:
    """One reading's values against the reference's, as they come."""

    def __init__(
        self,
        reference: ReferenceModel,
        feed: Mapping[int, Array],
        samples: int,
        watcher: Watcher | None,
    ) -> None:
        self._watcher = watcher
        self._reference, self._points, self._samples = reference, reference.points, samples
        self._tokens = {output: feed[index] for output, index in reference.tokens.items()}
        self._norms: dict[int, Array] = {}
        self._largest: dict[int, float] = {}
        self._totals: dict[int, float] = {}
        self._outputs: dict[int, OutputBatch] = {}
        self._gradients: dict[int, GradientStats] = {}
        self._labels: dict[int, LabelStats] = {}
        self._vectors: dict[int, list[Array]] = defaultdict(list)  # of each tile

    def see(self, values: Mapping[int, JudgedValues], index: int, value: Array) -> None:
        judged = values[index]
        if self._watcher:
            self._watcher(judged, value)
        figures = judged.error_figures(value, self._samples)
        self._norms[index], self._largest[index], self._totals[index] = figures
        if judged.node.is_gradient:
            self._gradients[index] = GradientStats.of(judged, value)
        elif index in self._points.output_nodes:
            self._see_output(judged, value)
        elif index in self._points.all_output_nodes:
            self._labels[index] = LabelStats.of(judged, value, self._samples)

    def _see_output(self, judged: JudgedValues, value: Array) -> None:
        index, samples, rows = judged.whole.index, self._samples, self._reference.graph.rows
        typical, tokens = self._reference.pilot.typical_value(index), self._tokens.get(index)
        figures = measure_output(judged, value, rows, samples, typical)
        self._outputs[index] = self._outputs[index] + figures if index in self._outputs else figures
        for position in self._points.positions_of(judged.node.index):
            if (kind := self._points.outputs[position].vectors) != "values":
                self._vectors[position].append(
                    measure_vectors(kind, judged, value, samples, tokens)
                )

    def by_point(self) -> BatchErrors:
        points = self._points
        return BatchErrors(
            points.by_point(self._norms, self._samples),
            np.array([max((self._largest[i] for i in x.nodes), default=0.0) for x in points]),
            np.array([sum(self._totals[i] for i in x.nodes) for x in points]),
            points.by_output(self._outputs),
            points.by_output(self._gradients),
            [self._labels[point.node] for point in points.integer_outputs],
            {position: joined_vectors(tiles) for position, tiles in self._vectors.items()},
        )
