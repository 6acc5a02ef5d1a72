"""Measures a runtime's errors, by sample and by feature, beside those of the simulated draws."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnprec.engine.evaluate import Stage, Walk
from nnprec.engine.executor import Batch
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose, Tight
from nnprec.measure.features import feature_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift
from nnprec.numerics.norms import all_finite, peak, peaks
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.questions.verify.bounds import REACH, Bounded, Bounds, Square
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.slabs import in_slabs
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel

# The three sizes of an error: its norm; and then its norm and its largest value, with each value
# in units of its bound. In fixed point, the last two are of the difference from the simulation,
# in steps.
NORM, EVEN, PEAK = range(3)

EXACT = 1e-140  # an exact value's bound, since errors are divided by it and then squared


class SampleErrors(NamedTuple):
    """Each array's last axis is the samples. A value that is not finite has infinite error."""

    reference: Array  # its norms
    inexact: Array  # the EVEN size of a 1 at each value that may have an error
    runtime: Array  # (3, samples): NORM, EVEN and PEAK
    draws: Array  # (draws, 3, samples), likewise
    tight: Array  # (2, samples): the NORM of the tight run, before its last rounding and after
    misrounded: Array  # (2, samples): the runtime's and the tight values that are not round(exact)
    worst: Array  # the place of the runtime's PEAK
    unequal: Array  # how many of the runtime's values have an EVEN error
    first_unequal: Array


class FeatureErrors(NamedTuple):
    """EVEN sizes over all samples, of each position on each of the `feature_axes` in turn."""

    inexact: Array
    runtime: Array
    draws: Array  # (draws, positions)


class RuntimeErrors(NamedTuple):
    samples: SampleErrors
    features: FeatureErrors


@dataclass(frozen=True)
class ErrorMeter:
    reference: ReferenceModel
    simulation: Simulation
    arrays: Sequence[Observed]
    every_step: bool  # as for `Bounds`
    fixed: Collection[int]  # the nodes that fixed point reaches
    defined: Collection[int]  # those of them whose every bit the keys define

    def measure(self, draws: Sequence[Loose], batches: Sequence[range]) -> list[RuntimeErrors]:
        """For each array."""
        reference, job = self.reference, partial(self._in_batch, draws, Tight.of(self.simulation))
        found = reference.executor.map(
            job, reference.model, reference.program, batches, "Verifying"
        )
        samples: list[list[SampleErrors]] = [[] for _ in self.arrays]
        features: dict[int, FeatureErrors] = {}
        for batch in found:
            for position, (by_sample, by_feature) in enumerate(batch):
                samples[position].append(by_sample)
                if position in features:
                    by_feature = FeatureErrors(*map(np.hypot, features[position], by_feature))
                features[position] = by_feature
        return [RuntimeErrors(_joined(parts), features[i]) for i, parts in enumerate(samples)]

    @np.errstate(all="ignore")
    def _in_batch(self, draws: Sequence[Loose], tight: Tight, batch: Batch) -> list[RuntimeErrors]:
        """All the runs go in step, so that only one stage's values are in memory.

        If only outputs are judged, each run would hold its own to the end. So they then go in turn,
        unless that would read a large model's weights again for each.
        """
        feed, first = exact_inputs(batch.feed()), batch.evaluations.start
        program, positions = self.reference.program, defaultdict(list)
        for position, array in enumerate(self.arrays):
            positions[array.node].append(position)
        nodes: dict[int, _NodeErrors] = {}
        results: dict[int, RuntimeErrors] = {}

        def finish(index: int, fused: Array) -> None:
            node, defined = nodes.pop(index), index in self.defined
            for position in positions[index]:
                array = self.arrays[position]
                results[position] = node.of_runtime(array, batch.evaluations, fused, defined)

        def see_draw(index: int, value: Array) -> None:
            nodes[index].see_draw(value)

        def walk_of(run: Simulation) -> Walk[Array]:
            return Walk(in_slabs(run.step_from(first), run.table), feed, run.constants)

        runs = [*((walk_of(draw), see_draw) for draw in draws[1:]), (walk_of(tight), finish)]
        stages = self._bounded(draws[0], batch, feed, positions.keys(), nodes)
        in_turn = positions.keys() <= program.ends and not program.cache.streams
        for stretch in [[*stages]] if in_turn else ([each] for each in stages):
            for walk, see in runs:
                for stage, judged in stretch:
                    walk.advance(stage, judged, see)
                if in_turn:
                    walk.values.clear()
        return [results[position] for position in range(len(self.arrays))]

    def _bounded(
        self,
        draw: Loose,
        batch: Batch,
        feed: Mapping[int, Array],
        wanted: Collection[int],
        nodes: dict[int, "_NodeErrors"],
    ) -> Iterator[tuple[Stage, list[int]]]:
        """Each stage with the nodes that it judges, once they are in `nodes` with their bounds."""
        first, count = batch.evaluations.start, len(batch.model.samples_in(batch.evaluations))
        trace = self.reference.trace(feed, remember=True, whole=True)
        simulating = self.simulation.walk(feed, first)
        bounding = Bounds(draw, self.every_step, trace).walk(feed, first)
        for stage in self.reference.judge(trace, wanted, batch):
            for index, truth in stage.judged.items():
                keys = draw.table.layers[truth.node.layer]
                storing = Rounding(keys.storage, saturate=keys.saturate)
                nodes[index] = _NodeErrors(truth, storing, self.reference.graph.rows, count)
            if self.fixed:
                fixed = [index for index in stage.judged if index in self.fixed]
                simulating.advance(stage.stage, fixed, lambda i, x: nodes[i].see_fixed(x))
            bounding.advance(stage.stage, stage.judged, lambda i, x: nodes[i].see_bounded(x))
            yield stage.stage, [*stage.judged]
        trace.close()


class _NodeErrors:
    """Of one node, in one batch with `count` samples. It sees the bounds before any other draw."""

    _bounds: Array

    def __init__(self, truth: JudgedValues, storing: Rounding, rows: int, count: int) -> None:
        self._truth, self._storing, self._count = truth, storing, count
        self._by_feature = partial(feature_norms, truth, rows=rows, count=count)
        self._simulated: Array | None = None  # in fixed point
        self._draws: list[tuple[Array, Array]] = []  # the sizes by sample, and by feature

    def see_fixed(self, simulated: Array) -> None:
        format = self._storing.format
        step = max(format.smallest, peak(simulated) * 2.0**-format.precision)
        self._simulated, self._bounds = simulated, np.full(simulated.shape, step)

    def see_bounded(self, bounded: Bounded) -> None:
        value, square = bounded
        if self._simulated is None:
            self._bounds = _bounds_of(self._truth, square, self._truth.error(value))
        self.see_draw(value)

    def see_draw(self, value: Array) -> None:
        error = self._truth.error(value)
        self._draws.append(self._sizes(error, self._in_bounds(error)))

    def of_runtime(
        self, array: Observed, evaluations: range, fused: Array, defined: bool
    ) -> RuntimeErrors:
        truth, value = self._truth, array.read(evaluations)
        error = truth.error(value)
        even = self._in_bounds(error)
        if defined:
            even = np.where(value == self._as_stored(array), 0.0, np.rint(even))
        best, inexact = round_array(fused, self._storing), (self._bounds > EXACT).astype(float)
        by_sample, by_feature = self._sizes(error, even)
        draws_by_sample, draws_by_feature = map(np.array, zip(*self._draws, strict=True))
        samples = SampleErrors(
            reference=truth.norms,
            inexact=truth.sample_norms(inexact),
            runtime=by_sample,
            draws=draws_by_sample,
            tight=np.array([truth.sample_norms(truth.error(x)) for x in (fused, best)]),
            misrounded=np.array([self._misrounded(x) for x in (value, best)]),
            worst=self._places(np.abs(even)),
            unequal=self._counts(even != 0),
            first_unequal=self._places(even != 0),
        )
        return RuntimeErrors(
            SampleErrors(*(figure[..., : self._count] for figure in samples)),
            FeatureErrors(self._by_feature(inexact), by_feature, draws_by_feature),
        )

    def _in_bounds(self, error: Array) -> Array:
        if self._simulated is not None:
            error = error - self._truth.error(self._simulated)
        return np.asarray(error / self._bounds)

    def _as_stored(self, array: Observed) -> Array:
        """The simulated words. A file may have fewer digits than they do, as text or as float32."""
        assert self._simulated is not None
        dtype = array.stored.dtype
        if dtype.kind == "f" and dtype.itemsize >= 4:
            return self._simulated.real.astype(dtype)
        return self._simulated

    def _sizes(self, error: Array, even: Array) -> tuple[Array, Array]:
        truth, rows = self._truth, self._truth.by_sample(even)
        largest = self._each_sample(peaks(rows, len(rows))[0])
        by_sample = np.array([truth.sample_norms(error), truth.sample_norms(even), largest])
        return by_sample, self._by_feature(even)

    def _misrounded(self, value: Array) -> Array:
        truth, storing = self._truth, self._storing
        differing = round_array(value, storing) != round_array(truth.reference, storing)
        return self._counts(differing if truth.hidden is None else differing & ~truth.hidden)

    def _places(self, values: Array) -> Array:
        """Of the first of each sample's largest values."""
        return self._each_sample(self._truth.by_sample(values).argmax(1))

    def _counts(self, where: Array) -> Array:
        rows = self._truth.by_sample(where)
        return self._each_sample(rows.sum(1) / (self._truth.samples // len(rows)))

    def _each_sample(self, by_row: Array) -> Array:
        """Samples that cannot be told apart share a row."""
        return np.repeat(by_row, self._truth.samples // len(by_row))


def _bounds_of(truth: JudgedValues, square: Square, error: Array) -> Array:
    """A clipped value errs by far more than its bound, in one draw as in every implementation."""
    bounds = np.zeros(error.shape) if square is None else np.sqrt(lift(square))
    sizes = np.abs(error)
    bounds = np.where((sizes > REACH * bounds) & (sizes < np.inf), sizes, bounds)
    if not all_finite(bounds):  # where nothing was stored since the bound was lost
        bounds = np.fmin(bounds, peak(truth.live_reference))
    return np.asarray(np.maximum(truth.live(bounds), EXACT))


def _joined(parts: Sequence[SampleErrors]) -> SampleErrors:
    return SampleErrors(*(np.concatenate(figure, -1) for figure in zip(*parts, strict=True)))
