"""The runtime's errors, by sample and by feature, beside those of the simulated variants."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnprec.engine.executor import Batch
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose, Tight, saturates
from nnprec.graph.nodes import Graph, Role, Trait
from nnprec.measure.features import feature_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peaks
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.questions.verify.observed import Observed
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel

NORM, PEAK, EVEN = range(3)  # the even norm takes each probability's error relative to it

_LEAST_PROBABILITY = 1e-3


@dataclass(frozen=True)
class Features:
    """Norms over all samples, of each position on each of the `feature_axes` in turn."""

    reference: Array
    operand: Array
    runtime: Array
    loose: Array  # (draws, positions)


@dataclass(frozen=True)
class RuntimeErrors:
    """Each array's last axis is the samples. A value that is not finite has infinite error."""

    reference: Array  # norms
    operand: Array  # norms of what a saturating layer reads, or else of the reference
    last_place: Array  # the most that storing the largest value can cost
    runtime: Array  # (3, samples): the error's NORM, PEAK and EVEN norm
    loose: Array  # (draws, 3, samples), likewise
    tight: Array  # (2, samples): the error's norm before its last rounding, and after
    strays: Array  # (2, samples): the runtime's and the tight values that are not round(reference)
    features: Features


def gather(
    reference: ReferenceModel,
    simulation: Simulation,
    observed: Sequence[Observed],
    loose: Sequence[Loose],
    batches: Sequence[range],
) -> list[RuntimeErrors]:
    job = partial(_batch_errors, reference, Tight.of(simulation), observed, loose)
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
    operands = _saturating_operands(graph, positions)
    walks, fusing = [variant.walk(feed, first) for variant in loose], tight.walk(feed, first)
    by_feature = partial(feature_norms, rows=graph.rows, count=count)
    draws: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
    results: dict[int, tuple[list[Array], Features]] = {}

    def measured(truth: JudgedValues, value: Array) -> tuple[Array, Array]:
        error, traits = truth.error(value), graph.traits_of_result(truth.node.index)
        return _sizes(truth, error, Trait.PROBABILITY in traits), by_feature(truth, error)

    def see_draw(index: int, value: Array) -> None:
        draws[index].append(measured(stage.judged[index], value))

    def see_fused(index: int, fused: Array) -> None:
        truth = stage.judged[index]
        keys, live = tight.table.layers[truth.node.layer], truth.live_reference
        storing = Rounding(keys.storage, saturate=keys.saturate)
        operand = trace(operands[index]).real.reshape(live.shape) if index in operands else live
        best = round_array(fused, storing)
        sizes, features = (np.array(x) for x in zip(*draws.pop(index), strict=True))
        for position in positions[index]:
            value = observed[position].read(batch.evaluations)
            own = measured(truth, value)
            figures = (
                truth.norms,
                truth.sample_norms(operand),
                _sample_peaks(truth, live) * 2.0**-keys.storage.precision,
                own[0],
                sizes,
                np.array([truth.sample_norms(truth.error(x)) for x in (fused, best)]),
                np.array([_strays(truth, x, storing) for x in (value, best)]),
            )
            parts = Features(by_feature(truth, live), by_feature(truth, operand), own[1], features)
            results[position] = [figure[..., :count] for figure in figures], parts

    for stage in reference.judge(trace, positions.keys(), batch):
        for walk in walks:
            walk.advance(stage.stage, stage.judged, see_draw)
        fusing.advance(stage.stage, stage.judged, see_fused)
    trace.close()
    return [results[position] for position in range(len(observed))]


def _joined(pieces: Sequence[list[Array]], features: Features) -> RuntimeErrors:
    figures = (np.concatenate(figure, -1) for figure in zip(*pieces, strict=True))
    reference, operand, last_place, runtime, loose, tight, strays = figures
    return RuntimeErrors(reference, operand, last_place, runtime, loose, tight, strays, features)


def _merged(one: Features, other: Features) -> Features:
    return Features(*map(np.hypot, vars(one).values(), vars(other).values()))


def _saturating_operands(graph: Graph, nodes: Collection[int]) -> dict[int, int]:
    """For each value that an activation or a softmax gave, perhaps since reshaped, its operand."""
    saturating = {node.layer for node in graph.nodes if saturates(node)}
    reads = {
        node.layer: node
        for node in graph.nodes
        if node.layer in saturating and node.role == Role.READ and not node.constant
    }
    found = {}
    for index in nodes:
        *_, node = graph.lineage(index, ("cast", "reshape"))
        if (read := reads.get(node.layer)) and read.size == graph.nodes[index].size:
            found[index] = read.index
    return found


def _sample_peaks(truth: JudgedValues, values: Array) -> Array:
    rows = truth.by_sample(values)
    return np.repeat(peaks(rows, len(rows))[0], truth.samples // len(rows))


def _sizes(truth: JudgedValues, error: Array, probabilities: bool) -> Array:
    even = norm = truth.sample_norms(error)
    if probabilities:
        even = truth.sample_norms(error / np.maximum(truth.live_reference, _LEAST_PROBABILITY))
    return np.array([norm, _sample_peaks(truth, error), even])


def _strays(truth: JudgedValues, value: Array, storing: Rounding) -> Array:
    differing = round_array(value, storing) != round_array(truth.reference, storing)
    if truth.hidden is not None:
        differing &= ~truth.hidden
    rows = truth.by_sample(differing)
    share = truth.samples // len(rows)
    return np.repeat(rows.sum(1) / share, share)
