"""Measures one batch: the reference and every simulation go through the stages in step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.engine.model import vector_kind
from nnprec.engine.simulation import Simulation
from nnprec.measure.features import feature_norms
from nnprec.measure.input_walk import InputWalk
from nnprec.measure.labels import LabelStats
from nnprec.measure.outputs import OutputBatch, measure_output
from nnprec.measure.spread import Spread
from nnprec.measure.vectors import measure_vectors
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.precision.input_error import InputError
from nnprec.reference.judged import JudgedStage, JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.results import Omission


@dataclass
class BatchErrors:
    """Of one simulation."""

    norms: Array  # (points, samples)
    largest: Array  # |error|, by point
    totals: Array  # of the signed errors, by point
    outputs: list[OutputBatch]
    labels: list[LabelStats]
    vectors: dict[int, Array]  # by the position of each output that is logits or an embedding


@dataclass
class BatchFigures:
    """Small enough to send, and merged in order by `Measurement.add`."""

    samples: range
    norms: Array = field(init=False)  # of the reference: (points, samples)
    sizes: Array = field(init=False)  # as `Yardstick` takes them
    features: list[Array] = field(init=False)
    spreads: list[Spread] = field(init=False)
    errors: list[BatchErrors] = field(init=False)
    peaks: dict[int, float] = field(default_factory=dict)
    # Each evaluation's peak, for the nodes at which some simulation's format gives out.
    past_limits: dict[int, Array] = field(default_factory=dict)
    masked: set[int] = field(default_factory=set)
    left_out: Counter[tuple[int, Omission]] = field(default_factory=Counter)
    rescued: set[int] = field(default_factory=set)  # evaluations


@np.errstate(all="ignore")
def measure_batch(
    reference: ReferenceModel,
    simulations: Sequence[Simulation],
    limits: Mapping[int, float],
    batch: Batch,
) -> BatchFigures:
    """`limits` holds the least of the formats' largest values, by node."""
    feed, first = batch.feed(), batch.evaluations.start
    figures = BatchFigures(batch.model.samples_in(batch.evaluations))
    count, trace = len(figures.samples), reference.trace(feed)
    comparisons = [_Comparison(reference, feed, count) for _ in simulations]
    walks = [
        InputWalk(reference, x, feed, first)
        if InputError.alone_in(x.table)
        else x.walk(feed, first)
        for x in simulations
    ]
    size_walks = reference.size_walks(trace)
    norms: dict[int, Array] = {}
    outputs: dict[int, JudgedValues] = {}
    for found in reference.judge(trace, batch=batch):
        _note(figures, found, limits)
        norms |= {index: judged.norms for index, judged in found.judged.items()}
        outputs |= {i: x for i, x in found.judged.items() if i in reference.points.output_nodes}
        size_walks.advance(found.stage)
        for walk, comparison in zip(walks, comparisons, strict=True):
            walk.advance(found.stage, found.judged, partial(comparison.see, found.judged))

    by_sample, figures.features = [], []
    for position, point in enumerate(reference.points.outputs):
        judged = outputs[point.nodes[0]]
        own = size_walks.finish(position, judged)
        by_sample.append([judged.sample_norms(x)[:count] for x in own])
        arrays = judged.live_reference, *own, judged.dwarfing, np.sign(judged.dwarfing)
        rows = reference.graph.rows
        figures.features.append(np.array([feature_norms(judged, x, rows, count) for x in arrays]))
    figures.spreads = [
        Spread.of(outputs[point.nodes[0]], count) for point in reference.points.outputs
    ]
    figures.norms, figures.sizes = (
        reference.points.by_point(norms, count),
        np.swapaxes(by_sample, 0, 1),
    )
    figures.errors = [comparison.errors() for comparison in comparisons]
    return figures


def _note(figures: BatchFigures, found: JudgedStage, limits: Mapping[int, float]) -> None:
    figures.masked |= found.masked
    figures.rescued.update(np.flatnonzero(found.rescued).tolist())
    for index, peaks in found.peaks.items():
        figures.peaks[index] = largest = float(peaks.max())
        if largest > limits.get(index, np.inf):
            figures.past_limits[index] = peaks
    for index, judged in found.judged.items():
        for reason, where in judged.left_out.items():
            figures.left_out.update({(index, reason): judged.count(where, len(figures.samples))})


class _Comparison:
    """One simulation's values against the reference's, as they come."""

    def __init__(self, reference: ReferenceModel, feed: Mapping[int, Array], samples: int) -> None:
        self._reference, self._samples = reference, samples
        self._tokens = {output: feed[index] for output, index in reference.tokens.items()}
        self._vectors: dict[int, Array] = {}
        self._norms: dict[int, Array] = {}
        self._largest: dict[int, float] = {}
        self._totals: dict[int, float] = {}
        self._outputs: dict[int, OutputBatch] = {}
        self._labels: dict[int, LabelStats] = {}

    def see(self, values: Mapping[int, JudgedValues], index: int, value: Array) -> None:
        reference, judged = self._reference, values[index]
        error = judged.error(value)
        self._norms[index], self._largest[index] = judged.sample_norms(error), peak(error)
        self._totals[index] = judged.total(error, self._samples)
        if index in reference.points.output_nodes:
            rows, typical = reference.graph.rows, reference.pilot.typical_value(index)
            self._outputs[index] = measure_output(judged, value, rows, self._samples, typical)
            self._see_vectors(judged, value)
        elif index in reference.points.all_output_nodes:
            self._labels[index] = LabelStats.of(judged, value, self._samples)

    def _see_vectors(self, judged: JudgedValues, value: Array) -> None:
        reference, index = self._reference, judged.node.index
        for position, point in enumerate(reference.points.outputs):
            kind = vector_kind(reference.model, point.tensor or "")
            if point.nodes == (index,) and kind != "values":
                tokens = self._tokens.get(index)
                self._vectors[position] = measure_vectors(
                    kind, judged, value, self._samples, tokens
                )

    def errors(self) -> BatchErrors:
        reference = self._reference
        largest = ([self._largest[index] for index in point.nodes] for point in reference.points)
        return BatchErrors(
            reference.points.by_point(self._norms, self._samples),
            np.array([max(each, default=0.0) for each in largest]),
            np.array([sum(self._totals[i] for i in point.nodes) for point in reference.points]),
            [self._outputs[point.nodes[0]] for point in reference.points.outputs],
            [self._labels[point.nodes[0]] for point in reference.points.integer_outputs],
            self._vectors,
        )
