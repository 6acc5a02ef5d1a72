"""The runtime's errors, by sample and by feature, beside those of the simulated variants."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnprec.engine.program import in_parallel
from nnprec.engine.progress import Progress, silent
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
    runtime: Array  # (3, samples): the error's NORM, PEAK and EVEN norm
    loose: Array  # (draws, 3, samples), likewise
    tight: Array  # (2, samples): the error's norm before its last rounding, and after
    strays: Array  # (2, samples): the runtime's and the tight values that are not round(reference)
    features: Features


def gather(
    subject: ReferenceModel,
    simulation: Simulation,
    observed: Sequence[Observed],
    loose: Sequence[Loose],
    batches: Sequence[range],
    progress: Progress | None = None,
) -> list[RuntimeErrors]:
    tight = Tight(simulation)
    graph, nodes = subject.graph, {each.node for each in observed}
    chances = {i for i in nodes if Trait.PROBABILITY in graph.traits_of_result(i)}
    operands = _saturating_operands(graph, nodes)

    def run(batch: range) -> list[tuple[list[Array], Features]]:
        feed, count = subject.model.feed(batch), len(subject.samples_in(batch))
        values = subject.reference.run(feed).of
        with np.errstate(all="ignore"):
            gauges = subject.gauges(values, len(batch), nodes)
            read = {i: values[x].real.reshape(values[i].shape) for i, x in operands.items()}
            del values

            def measured(index: int, value: Array) -> tuple[Array, Array]:
                gauge, error = gauges[index], gauges[index].error(value)
                return _sizes(gauge, error, index in chances), by_feature(gauge, error)

            by_feature = partial(feature_norms, rows=graph.rows, count=count)
            draws = [
                {index: measured(index, found[index]) for index in nodes}
                for found in (variant.run(feed, batch.start, nodes) for variant in loose)
            ]
            fused = tight.run(feed, batch.start, nodes)
            found = []
            for each in observed:
                gauge, value = gauges[each.node], each.read(batch)
                keys = simulation.table.layers[gauge.node.layer]
                storing = Rounding(keys.storage, saturate=keys.saturate)
                best = round_array(fused[each.node], storing)
                own = measured(each.node, value)
                others = [np.array(x) for x in zip(*(d[each.node] for d in draws), strict=True)]
                operand = read.get(each.node, gauge.live_reference)
                features = Features(
                    by_feature(gauge, gauge.live_reference),
                    by_feature(gauge, operand),
                    own[1],
                    others[1],
                )
                figures = (
                    gauge.norms,
                    gauge.sample_norms(operand),
                    own[0],
                    others[0],
                    np.array(
                        [gauge.sample_norms(gauge.error(x)) for x in (fused[each.node], best)]
                    ),
                    np.array([_strays(gauge, x, storing) for x in (value, best)]),
                )
                found.append(([figure[..., :count] for figure in figures], features))
        return found

    report = progress or silent
    parts, total = [], subject.model.samples.count
    features: list[Features] = []
    report("Verifying", 0, total)
    for batch, part in zip(batches, in_parallel(run, batches), strict=True):
        parts.append([figures for figures, _ in part])
        more = [each for _, each in part]
        features = list(map(_merged, features, more)) if features else more
        report("Verifying", subject.samples_in(batch).stop, total)
    return list(map(_joined, zip(*parts, strict=True), features))


def _joined(pieces: Sequence[list[Array]], features: Features) -> RuntimeErrors:
    figures = (np.concatenate(figure, -1) for figure in zip(*pieces, strict=True))
    reference, operand, runtime, loose, tight, strays = figures
    return RuntimeErrors(reference, operand, runtime, loose, tight, strays, features)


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
        node = graph.nodes[index]
        while node.op in ("cast", "reshape"):
            node = graph.nodes[node.args[0]]
        if (read := reads.get(node.layer)) and read.size == graph.nodes[index].size:
            found[index] = read.index
    return found


def _sizes(gauge: JudgedValues, error: Array, probabilities: bool) -> Array:
    rows = gauge.by_sample(error)
    largest = np.repeat(peaks(rows, len(rows))[0], gauge.samples // len(rows))
    even = norm = gauge.sample_norms(error)
    if probabilities:
        even = gauge.sample_norms(error / np.maximum(gauge.live_reference, _LEAST_PROBABILITY))
    return np.array([norm, largest, even])


def _strays(gauge: JudgedValues, value: Array, storing: Rounding) -> Array:
    differing = round_array(value, storing) != round_array(gauge.reference, storing)
    if gauge.hidden is not None:
        differing &= ~gauge.hidden
    rows = gauge.by_sample(differing)
    share = gauge.samples // len(rows)
    return np.repeat(rows.sum(1) / share, share)
