"""One pass over the samples: the reference, and each precision's measurement and prediction."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import in_parallel
from nnprec.engine.progress import Progress, silent
from nnprec.engine.simulation import Simulation
from nnprec.engine.simulator import exact_inputs
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import STAIRCASES
from nnprec.measure.errors import ErrorStats, Groups
from nnprec.measure.features import feature_norms
from nnprec.measure.labels import LabelStats
from nnprec.measure.outputs import OutputBatch, OutputStats, measure_output
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms, peak
from nnprec.precision.table import Quantize
from nnprec.predict.propagation import Propagated, Propagation
from nnprec.predict.sensitivity import Sensitivity
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import Point, ReferenceModel
from nnprec.results import Omission

_DRAWS = 2048  # of samples times probes, which leaves about 0.007 digits of noise
_FEWEST_PROBES = 4
_MOST_PROBES = 64
_PROBE_WORK = 3e8


class Reading:
    """All that a sweep learns about one precision. Norms are by point."""

    def __init__(self, subject: ReferenceModel, simulation: Simulation, groups: Groups) -> None:
        self.simulation = simulation
        # Of predicted errors, if none are measured.
        self.tally = ErrorStats(len(subject.points), len(subject.outputs), groups)
        self.limits = np.array([_limit(simulation, node) for node in subject.program.live])
        # For each node that passes its format's limit, the worst sample that it does so in.
        self.offenders: dict[int, tuple[float, int]] = {}
        self.outputs = [OutputStats(groups) for _ in subject.outputs]
        self.labels = [LabelStats() for _ in subject.integer_outputs]
        self.largest_errors, self.predicted, self.echoes = np.zeros((3, len(subject.points)))
        self.variances: Counter[int] = Counter()  # at the outputs, by the node of origin
        self.reads: Counter[int] = Counter()  # what each read would add, were its source wider


@dataclass(frozen=True)
class Sweep:
    readings: list[Reading]
    norms: Array  # of the reference, by point
    peaks: dict[int, float]  # each live node's largest finite magnitude in the reference
    masked: set[int]  # the nodes that hold masked values
    left_out: Counter[tuple[int, Omission]]  # how many values, by node and reason
    # By output, as (5, features): norms of the reference, its two `Sizes`, `dwarfing` and ones.
    features: list[Array]
    rescued: int  # evaluations whose reference needed mpmath
    measured: bool


@dataclass(frozen=True)
class _Measured:
    errors: Array
    largest: Array  # |error|, by point
    outputs: list[OutputBatch]
    labels: list[LabelStats]


@dataclass(frozen=True)
class _Batch:
    samples: range
    norms: Array
    sizes: Array  # as `Yardstick` takes them
    features: list[Array]
    peaks: Array  # by live node and evaluation
    masked: set[int]
    left_out: dict[tuple[int, Omission], float]
    rescued: int
    measured: list[_Measured]
    predicted: list[Propagated]


def sweep(
    subject: ReferenceModel,
    simulations: Sequence[Simulation],
    *,
    measure: bool = True,
    predict: bool = True,
    pricing: Point | None = None,
    evaluations: range | None = None,
    progress: Progress | None = None,
    stage: str = "Analysing",
) -> Sweep:
    """With `pricing`, variances are those at that point and not the outputs, and reads have one."""
    model, program = subject.model, subject.program
    evaluations = evaluations or range(model.evaluations)
    probes, backward = _probe_counts(subject, len(evaluations)) if predict else (0, 0)
    sensitivity = _sensitivity(subject, simulations, backward, pricing) if predict else None

    def run(part: range) -> _Batch:
        batch = evaluations[part.start : part.stop]
        feed, samples = model.feed(batch), subject.samples_in(batch)
        values = subject.reference.run(feed)
        with np.errstate(all="ignore"):
            left_out = subject.left_out(values.of)
            gauges = subject.gauges(values.of, len(batch), left_out=left_out)
            sizes, features = _output_norms(subject, values.of, gauges, len(samples))
            measured = [_measure(subject, s, feed, gauges, batch) for s in simulations if measure]
            predicted = []
            if sensitivity:
                slopes = sensitivity.run(values.of, gauges, model.seed, batch.start)
                predicted = [
                    Propagation(simulation, values.of, gauges, slopes, probes, batch.start).run(
                        feed
                    )
                    for simulation in simulations
                ]
        own = subject.by_point({i: gauge.norms for i, gauge in gauges.items()}, len(samples))
        peaks = np.empty((len(program.live), len(batch)))
        for row, node in zip(peaks, program.live, strict=True):
            row[:] = values.peaks[node.index]
        counts = {
            (index, reason): gauge.count(where, len(samples))
            for index, gauge in gauges.items()
            for reason, where in gauge.left_out.items()
        }
        masked = set(left_out["masked"])
        return _Batch(
            samples,
            own,
            sizes,
            features,
            peaks,
            masked,
            counts,
            values.rescued,
            measured,
            predicted,
        )

    everything = subject.samples_in(evaluations)
    groups = Groups(len(everything), model.seed)
    readings = [Reading(subject, simulation, groups) for simulation in simulations]
    total, peaks, rescued = np.zeros(len(subject.points)), np.zeros(len(program.live)), 0
    masked: set[int] = set()
    left_out: Counter[tuple[int, Omission]] = Counter()
    features = [np.zeros(1) for _ in subject.outputs]
    report = progress or silent
    report(stage, 0, len(everything))
    for batch in in_parallel(run, program.batches(len(evaluations), copies=1 + backward)):
        total = np.hypot(total, norms(batch.norms, len(total)))
        peaks, rescued = np.maximum(peaks, batch.peaks.max(1)), rescued + batch.rescued
        masked |= batch.masked
        left_out.update(batch.left_out)
        features = list(map(np.hypot, features, batch.features))
        _merge(subject, readings, batch, batch.samples.start - everything.start)
        report(stage, batch.samples.stop - everything.start, len(everything))
    by_node = {node.index: peak for node, peak in zip(program.live, peaks.tolist(), strict=True)}
    return Sweep(readings, total, by_node, masked, left_out, features, rescued, measure)


def _output_norms(
    subject: ReferenceModel,
    values: Mapping[int, Array],
    gauges: Mapping[int, JudgedValues],
    samples: int,
) -> tuple[Array, list[Array]]:
    """By sample, and by feature."""
    found, rows = subject.output_sizes(values, gauges), subject.graph.rows
    by_sample = [[gauge.sample_norms(x)[:samples] for x in sizes] for gauge, sizes in found]
    by_feature = []
    for gauge, sizes in found:
        arrays = gauge.live_reference, *sizes, gauge.dwarfing, np.sign(gauge.dwarfing)
        by_feature.append(np.array([feature_norms(gauge, x, rows, samples) for x in arrays]))
    return np.swapaxes(by_sample, 0, 1), by_feature


def _probe_counts(subject: ReferenceModel, evaluations: int) -> tuple[int, int]:
    """Forward and backward. Where only a few can be afforded, no random signs do better."""
    wanted = min(math.ceil(_DRAWS / evaluations), _MOST_PROBES)
    affordable = int(_PROBE_WORK / (evaluations * subject.program.work))
    backward = min(wanted, max(affordable, 2))
    return backward if affordable >= min(wanted, _FEWEST_PROBES) else 0, backward


def _sensitivity(
    subject: ReferenceModel, simulations: Sequence[Simulation], probes: int, pricing: Point | None
) -> Sensitivity:
    program = subject.program
    rounded = set().union(*(simulation.table.rules for simulation in simulations))
    wanted = [
        node.index
        for node in program.live
        if not node.integer
        and (
            node.index in rounded
            or (pricing and node.role == Role.READ)
            or node.op in ("noise", *STAIRCASES)
            or not program.frozen.isdisjoint(node.args)
        )
    ]
    scales = dict.fromkeys(pricing.nodes, subject.scale(pricing)) if pricing else subject.scales
    return Sensitivity(program, wanted, scales, probes)


def _measure(
    subject: ReferenceModel,
    simulation: Simulation,
    feed: Mapping[int, Array],
    gauges: Mapping[int, JudgedValues],
    batch: range,
) -> _Measured:
    simulator = simulation.simulator.starting_at(batch.start)
    errors: dict[int, Array] = {}
    largest: dict[int, float] = {}

    def judged_nodes(index: int, value: Array) -> Array:
        if gauge := gauges.get(index):
            error = gauge.error(value)
            errors[index], largest[index] = gauge.sample_norms(error), peak(error)
        return value

    def step(node: Node, args: list[Array]) -> Array:
        return judged_nodes(node.index, simulator.step(node, args))

    given = {i: judged_nodes(i, x) for i, x in (simulation.constants | exact_inputs(feed)).items()}
    values = evaluate(subject.program.live, step, given, keep=subject.all_output_nodes)
    samples, rows = len(subject.samples_in(batch)), subject.graph.rows
    outputs = [
        measure_output(gauges[index], values[index], rows, samples, subject.typical_value(index))
        for index in (point.nodes[0] for point in subject.outputs)
    ]
    integers = (point.nodes[0] for point in subject.integer_outputs)
    labels = [LabelStats.of(gauges[index], values[index], samples) for index in integers]
    peaks = [
        max((largest[index] for index in point.nodes), default=0.0) for point in subject.points
    ]
    return _Measured(subject.by_point(errors, samples), np.array(peaks), outputs, labels)


def _merge(subject: ReferenceModel, readings: list[Reading], batch: _Batch, first: int) -> None:
    def total(by_node: Mapping[int, Array]) -> Array:
        return norms(subject.by_point(by_node, len(batch.samples)), len(subject.points))

    for number, reading in enumerate(readings):
        if batch.measured:
            measured = batch.measured[number]
            errors = measured.errors
            reading.largest_errors = np.maximum(reading.largest_errors, measured.largest)
            reading.labels = list(map(LabelStats.__add__, reading.labels, measured.labels))
            for tally, output in zip(reading.outputs, measured.outputs, strict=True):
                tally.add(first, output)
        else:
            errors = subject.by_point(batch.predicted[number].errors, len(batch.samples))
        reading.tally.add(first, errors, batch.norms, batch.sizes)
        _note_offenders(subject, reading, batch, errors)
    for reading, predicted in zip(readings, batch.predicted, strict=False):
        reading.predicted = np.hypot(reading.predicted, total(predicted.errors))
        reading.echoes = np.hypot(reading.echoes, total(predicted.echoes))
        reading.variances.update(predicted.variances)
        reading.reads.update(predicted.reads)


def _limit(simulation: Simulation, node: Node) -> float:
    rule = simulation.table.rules.get(node.index)
    limited = not node.constant and not isinstance(rule, Quantize)
    return rule.rounding.format.largest if rule and limited else math.inf


def _note_offenders(
    subject: ReferenceModel, reading: Reading, batch: _Batch, errors: Array
) -> None:
    passed = batch.peaks > reading.limits[:, None]
    count, scales = len(subject.layers), [[subject.scales[p.nodes[0]]] for p in subject.outputs]
    worst = relative_error(errors[count:], np.maximum(batch.norms[count:], scales)).max(0)
    for row in np.flatnonzero(passed.any(1)):
        index = subject.program.live[row].index
        among = np.where(np.repeat(passed[row], subject.graph.rows)[: len(worst)], worst, -1.0)
        found = float(among.max()), batch.samples[among.argmax()]
        if index not in batch.masked:
            reading.offenders[index] = max(reading.offenders.get(index, found), found)
