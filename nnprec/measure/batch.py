"""Measures one batch: the reference and every reading go through the stages in step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.measure.features import feature_norms
from nnprec.measure.gradients import GradientStats
from nnprec.measure.outputs import LabelStats, OutputBatch, OutputSpread, measure_output
from nnprec.measure.readings import Reading
from nnprec.measure.vectors import measure_vectors
from nnprec.numerics.arrays import Array
from nnprec.reference.judged import JudgedStage, JudgedValues, Rider
from nnprec.reference.model import ReferenceModel
from nnprec.results import Omission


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
    features: dict[int, Array]  # by output, with a row for each field of `FeatureSizes`
    spreads: dict[int, OutputSpread]
    ranges: BatchRanges
    errors: list[BatchErrors]


@np.errstate(all="ignore")
def measure_batch(
    reference: ReferenceModel,
    readings: Sequence[Reading],
    limits: Mapping[int, float],
    riders: Sequence[Rider],
    batch: Batch,
) -> BatchFigures:
    """`limits` holds the least of the formats' largest values, by node."""
    feed, samples = batch.feed(), batch.model.samples_in(batch.evaluations)
    points, count, trace = reference.points, len(samples), reference.trace(feed)
    errors = [_ErrorsSoFar(reference, feed, count) for _ in readings]
    walks = [reading.walk(feed, batch.evaluations.start) for reading in readings]
    size_walks, ranges = reference.size_walks(trace), BatchRanges()
    norms: dict[int, Array] = {}
    uncancelled: dict[int, Array] = {}
    outputs: dict[int, JudgedValues] = {}
    for found in reference.judge(trace, batch=batch):
        for ride in riders:
            ride(found)
        ranges.note(found, limits, count)
        norms |= {index: judged.norms for index, judged in found.judged.items()}
        uncancelled |= {i: x.uncancelled for i, x in found.judged.items()}
        outputs |= {i: x for i, x in found.judged.items() if i in reference.program.ends}
        size_walks.advance(found.stage)
        for walk, own in zip(walks, errors, strict=True):
            walk.advance(found.stage, found.judged, partial(own.see, found.judged))

    sizes, features, spreads, rows = [], {}, {}, reference.graph.rows
    for position, point in enumerate(points.outputs):
        if position not in reference.sizes:
            sizes.append([norms[point.node], uncancelled[point.node]])
            continue
        judged = outputs[point.node]
        both = size_walks.finish(position, judged)
        sizes.append([judged.sample_norms(x)[:count] for x in both])
        arrays = judged.live_reference, *both, judged.dwarfing, np.sign(judged.dwarfing)
        features[position] = np.array([feature_norms(judged, x, rows, count) for x in arrays])
        spreads[position] = OutputSpread.of(judged, count)
    return BatchFigures(
        samples,
        points.by_point(norms, count),
        np.swapaxes(sizes, 0, 1),
        np.hypot.reduce(points.by_point(uncancelled, count), 1),
        features,
        spreads,
        ranges,
        [each.by_point() for each in errors],
    )


class _ErrorsSoFar:
    """One reading's values against the reference's, as they come."""

    def __init__(self, reference: ReferenceModel, feed: Mapping[int, Array], samples: int) -> None:
        self._reference, self._points, self._samples = reference, reference.points, samples
        self._tokens = {output: feed[index] for output, index in reference.tokens.items()}
        self._norms: dict[int, Array] = {}
        self._largest: dict[int, float] = {}
        self._totals: dict[int, float] = {}
        self._outputs: dict[int, OutputBatch] = {}
        self._gradients: dict[int, GradientStats] = {}
        self._labels: dict[int, LabelStats] = {}
        self._vectors: dict[int, Array] = {}

    def see(self, values: Mapping[int, JudgedValues], index: int, value: Array) -> None:
        judged = values[index]
        figures = judged.error_figures(value, self._samples)
        self._norms[index], self._largest[index], self._totals[index] = figures
        if judged.node.is_gradient:
            self._gradients[index] = GradientStats.of(judged, value)
        elif index in self._points.output_nodes:
            self._see_output(judged, value)
        elif index in self._points.all_output_nodes:
            self._labels[index] = LabelStats.of(judged, value, self._samples)

    def _see_output(self, judged: JudgedValues, value: Array) -> None:
        index, samples, rows = judged.node.index, self._samples, self._reference.graph.rows
        typical, tokens = self._reference.pilot.typical_value(index), self._tokens.get(index)
        self._outputs[index] = measure_output(judged, value, rows, samples, typical)
        for i, point in enumerate(self._points.outputs):
            if point.node == index and point.vectors != "values":
                self._vectors[i] = measure_vectors(point.vectors, judged, value, samples, tokens)

    def by_point(self) -> BatchErrors:
        points = self._points
        return BatchErrors(
            points.by_point(self._norms, self._samples),
            np.array([max((self._largest[i] for i in x.nodes), default=0.0) for x in points]),
            np.array([sum(self._totals[i] for i in x.nodes) for x in points]),
            points.by_output(self._outputs),
            points.by_output(self._gradients),
            [self._labels[point.node] for point in points.integer_outputs],
            self._vectors,
        )
