"""The runtime's errors, sample by sample, beside those of the simulated variants."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.analysis.measure.gauge import Gauge
from nnprec.analysis.subject import Subject
from nnprec.analysis.sweep import Progress
from nnprec.analysis.verification.variants import Loose, Tight
from nnprec.engine.program import in_parallel
from nnprec.engine.simulation import Simulation
from nnprec.io.observed import Observed
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peaks
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding

NORM, PEAK, EVEN = range(3)  # the even norm takes each probability's error relative to it

_PROBABILITIES = ("softmax", "sigmoid")
_LEAST_PROBABILITY = 1e-3


@dataclass(frozen=True)
class Evidence:
    """Each array's last axis is the samples. A value that is not finite has infinite error."""

    reference: Array  # norms
    runtime: Array  # (3, samples): the error's NORM, PEAK and EVEN norm
    loose: Array  # (draws, 3, samples), likewise
    tight: Array  # (2, samples): the error's norm before its last rounding, and after
    strays: Array  # (2, samples): the runtime's and the tight values that are not round(reference)


def gather(
    subject: Subject,
    simulation: Simulation,
    observed: Sequence[Observed],
    loose: Sequence[Loose],
    batches: Sequence[range],
    progress: Progress | None = None,
) -> list[Evidence]:
    tight = Tight(simulation)
    graph, nodes = subject.graph, {each.node for each in observed}
    chances = {
        i for i in nodes if graph.layers[graph.nodes[i].layer].type.lower() in _PROBABILITIES
    }

    def run(batch: range) -> list[Evidence]:
        feed, count = subject.model.feed(batch), len(subject.samples_in(batch))
        values, padded = subject.reference.run(feed).of, len(batch) * graph.rows
        with np.errstate(all="ignore"):
            gauges = {index: subject.gauge(index, values[index], padded) for index in nodes}
            del values
            sizes = [
                {index: _sizes(gauges[index], found[index], index in chances) for index in nodes}
                for found in (variant.run(feed, batch.start, nodes) for variant in loose)
            ]
            fused = tight.run(feed, batch.start, nodes)
            found = []
            for each in observed:
                gauge, value = gauges[each.node], each.read(batch)
                keys = simulation.table.layers[gauge.node.layer]
                storing = Rounding(keys.storage, saturate=keys.saturate)
                best = round_array(fused[each.node], storing)
                figures = (
                    gauge.norms,
                    _sizes(gauge, value, each.node in chances),
                    np.array([size[each.node] for size in sizes]),
                    np.array(
                        [gauge.sample_norms(gauge.error(x)) for x in (fused[each.node], best)]
                    ),
                    np.array([_strays(gauge, x, storing) for x in (value, best)]),
                )
                found.append(Evidence(*(figure[..., :count] for figure in figures)))
        return found

    report = progress or (lambda stage, done, total: None)
    parts, total = [], subject.model.samples.count
    report("Verifying", 0, total)
    for batch, part in zip(batches, in_parallel(run, batches), strict=True):
        parts.append(part)
        report("Verifying", subject.samples_in(batch).stop, total)
    return [_joined(pieces) for pieces in zip(*parts, strict=True)]


def _joined(pieces: Sequence[Evidence]) -> Evidence:
    figures = zip(*(vars(piece).values() for piece in pieces), strict=True)
    return Evidence(*(np.concatenate(figure, -1) for figure in figures))


def _sizes(gauge: Gauge, value: Array, probabilities: bool) -> Array:
    error = gauge.error(value)
    rows = gauge.by_sample(error)
    largest = np.repeat(peaks(rows, len(rows))[0], gauge.samples // len(rows))
    even = norm = gauge.sample_norms(error)
    if probabilities:
        even = gauge.sample_norms(error / np.maximum(gauge.live_reference, _LEAST_PROBABILITY))
    return np.array([norm, largest, even])


def _strays(gauge: Gauge, value: Array, storing: Rounding) -> Array:
    differing = round_array(value, storing) != round_array(gauge.reference, storing)
    if gauge.hidden is not None:
        differing &= ~gauge.hidden
    rows = gauge.by_sample(differing)
    share = gauge.samples // len(rows)
    return np.repeat(rows.sum(1) / share, share)
