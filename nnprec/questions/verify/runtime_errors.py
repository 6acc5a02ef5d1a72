"""The runtime's errors, by sample and by feature, beside those of the simulated variants."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose, Tight
from nnprec.measure.features import feature_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift
from nnprec.numerics.norms import all_finite, peak, peaks
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.questions.verify.bounds import REACH, Bounded, Bounds, Square
from nnprec.questions.verify.firmware import FixedPoint
from nnprec.questions.verify.observed import Observed
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel

# The error's norm. Then its norm and its largest value, each value being in units of its bound.
# In fixed point, these last two are of the difference from the simulation, in steps.
NORM, EVEN, PEAK = range(3)

_EXACT = 1e-140  # stands for 0, so that errors can be divided by it, and squared


@dataclass(frozen=True)
class Features:
    """EVEN norms over all samples, of each position on each of the `feature_axes` in turn."""

    inexact: Array  # that of a 1 at each value that may have an error
    runtime: Array
    loose: Array  # (draws, positions)


@dataclass(frozen=True)
class RuntimeErrors:
    """Each array's last axis is the samples. A value that is not finite has infinite error."""

    reference: Array  # norms
    inexact: Array  # as for `Features`
    runtime: Array  # (3, samples): NORM, EVEN and PEAK
    loose: Array  # (draws, 3, samples), likewise
    tight: Array  # (2, samples): the error's norm before its last rounding, and after
    strays: Array  # (2, samples): the runtime's and the tight values that are not round(reference)
    worst: Array  # the place in its sample of the runtime's PEAK
    unequal: Array  # (2, samples): how many values have an EVEN error, and the first one's place
    features: Features


def gather(
    reference: ReferenceModel,
    simulation: Simulation,
    every_step: bool,
    fixed: FixedPoint,
    observed: Sequence[Observed],
    loose: Sequence[Loose],
    batches: Sequence[range],
) -> list[RuntimeErrors]:
    """`every_step` is as for `Bounds`."""
    tight = Tight.of(simulation)
    job = partial(_batch_errors, reference, simulation, every_step, fixed, tight, observed, loose)
    parts = []
    features: list[Features] = []
    for part in reference.executor.map(
        job, reference.model, reference.program, batches, "Verifying"
    ):
        parts.append([figures for figures, _ in part])
        more = [each for _, each in part]
        features = list(map(_merged, features, more)) if features else more
    return list(map(_joined, zip(*parts, strict=True), features))


@np.errstate(all="ignore")
def _batch_errors(
    reference: ReferenceModel,
    simulation: Simulation,
    every_step: bool,
    fixed: FixedPoint,
    tight: Tight,
    observed: Sequence[Observed],
    loose: Sequence[Loose],
    batch: Batch,
) -> list[tuple[list[Array], Features]]:
    """For each array, the fields of `RuntimeErrors`. All the variants go in step."""
    graph, feed, first = reference.graph, batch.feed(), batch.evaluations.start
    count, trace = (
        len(batch.model.samples_in(batch.evaluations)),
        reference.trace(feed, remember=True),
    )
    positions = defaultdict(list)
    for position, each in enumerate(observed):
        positions[each.node].append(position)
    bounding = Bounds(loose[0], every_step, trace).walk(feed, first)
    walks, fusing = [variant.walk(feed, first) for variant in loose[1:]], tight.walk(feed, first)
    simulating = simulation.walk(feed, first)
    simulated: dict[int, Array] = {}
    by_feature = partial(feature_norms, rows=graph.rows, count=count)
    bounds: dict[int, Array] = {}
    draws: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
    results: dict[int, tuple[list[Array], Features]] = {}

    def measured(truth: JudgedValues, error: Array, even: Array) -> tuple[Array, Array]:
        sizes = truth.sample_norms(error), truth.sample_norms(even), _sample_peaks(truth, even)
        return np.array(sizes), by_feature(truth, even)

    def evened(truth: JudgedValues, error: Array) -> Array:
        index = truth.node.index
        if index in simulated:
            error = error - truth.error(simulated[index])
        return np.asarray(error / bounds[index])

    def see_simulated(index: int, value: Array) -> None:
        storage = tight.table.layers[graph.nodes[index].layer].storage
        step = max(storage.smallest, peak(value) * 2.0**-storage.precision)
        simulated[index], bounds[index] = value, np.full(value.shape, step)

    def see_draw(index: int, value: Array) -> None:
        truth = stage.judged[index]
        error = truth.error(value)
        draws[index].append(measured(truth, error, evened(truth, error)))

    def see_bounded(index: int, bounded: Bounded) -> None:
        truth, (value, square) = stage.judged[index], bounded
        if index not in simulated:
            bounds[index] = _bounds_of(truth, square, truth.error(value))
        see_draw(index, value)

    def see_fused(index: int, fused: Array) -> None:
        truth = stage.judged[index]
        keys, bound = tight.table.layers[truth.node.layer], bounds[index]
        storing = Rounding(keys.storage, saturate=keys.saturate)
        best = round_array(fused, storing)
        inexact = (bound > _EXACT).astype(float)
        sizes, features = (np.array(x) for x in zip(*draws.pop(index), strict=True))
        for position in positions[index]:
            value = observed[position].read(batch.evaluations)
            error = truth.error(value)
            even = evened(truth, error)
            if index in fixed.defined:
                even = _in_whole_steps(even, value, simulated[index], observed[position])
            own = measured(truth, error, even)
            figures = (
                truth.norms,
                truth.sample_norms(inexact),
                own[0],
                sizes,
                np.array([truth.sample_norms(truth.error(x)) for x in (fused, best)]),
                np.array([_strays(truth, x, storing) for x in (value, best)]),
                _places(truth, np.abs(even)),
                np.array([_counts(truth, even != 0), _places(truth, even != 0)]),
            )
            parts = Features(by_feature(truth, inexact), own[1], features)
            results[position] = [figure[..., :count] for figure in figures], parts
        del bounds[index]
        simulated.pop(index, None)

    for stage in reference.judge(trace, positions.keys(), batch):
        if fixed.reached:
            simulating.advance(stage.stage, fixed.reached & stage.judged.keys(), see_simulated)
        bounding.advance(stage.stage, stage.judged, see_bounded)
        for walk in walks:
            walk.advance(stage.stage, stage.judged, see_draw)
        fusing.advance(stage.stage, stage.judged, see_fused)
    trace.close()
    return [results[position] for position in range(len(observed))]


def _bounds_of(truth: JudgedValues, square: Square, error: Array) -> Array:
    """A clipped value errs by far more than its bound, in one draw as in every implementation."""
    bounds = np.zeros(error.shape) if square is None else np.sqrt(lift(square))
    sizes = np.abs(error)
    bounds = np.where((sizes > REACH * bounds) & (sizes < np.inf), sizes, bounds)
    if not all_finite(bounds):  # where nothing was stored since the bound was lost
        bounds = np.fmin(bounds, peak(truth.live_reference))
    return np.asarray(np.maximum(truth.live(bounds), _EXACT))


def _joined(pieces: Sequence[list[Array]], features: Features) -> RuntimeErrors:
    figures = (np.concatenate(figure, -1) for figure in zip(*pieces, strict=True))
    reference, inexact, runtime, loose, tight, strays, worst, unequal = figures
    return RuntimeErrors(
        reference, inexact, runtime, loose, tight, strays, worst, unequal, features
    )


def _merged(one: Features, other: Features) -> Features:
    return Features(*map(np.hypot, vars(one).values(), vars(other).values()))


def _in_whole_steps(steps: Array, value: Array, simulated: Array, observed: Observed) -> Array:
    """A file may have fewer digits than the format does, as text or as float32."""
    dtype = observed.stored.dtype
    as_stored = (
        simulated.real.astype(dtype) if dtype.kind == "f" and dtype.itemsize >= 4 else simulated
    )
    return np.where(value == as_stored, 0.0, np.rint(steps))


def _places(truth: JudgedValues, values: Array) -> Array:
    """Of the first of each sample's largest values."""
    rows = truth.by_sample(values)
    return np.repeat(rows.argmax(1), truth.samples // len(rows))


def _counts(truth: JudgedValues, where: Array) -> Array:
    rows = truth.by_sample(where)
    share = truth.samples // len(rows)
    return np.repeat(rows.sum(1) / share, share)


def _sample_peaks(truth: JudgedValues, values: Array) -> Array:
    rows = truth.by_sample(values)
    return np.repeat(peaks(rows, len(rows))[0], truth.samples // len(rows))


def _strays(truth: JudgedValues, value: Array, storing: Rounding) -> Array:
    differing = round_array(value, storing) != round_array(truth.reference, storing)
    if truth.hidden is not None:
        differing &= ~truth.hidden
    return _counts(truth, differing)
