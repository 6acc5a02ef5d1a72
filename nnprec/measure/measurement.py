"""One pass over all the samples: figures of the reference, and the errors of each reading."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from nnprec.measure.batch import BatchErrors, BatchFigures, Watcher, measure_batch
from nnprec.measure.errors import ErrorStats, Groups, TypicalSamples
from nnprec.measure.gradients import GradientStats
from nnprec.measure.outputs import LabelStats, OutputSpread, OutputStats
from nnprec.measure.readings import InputAlone, Reading, with_input_alone
from nnprec.measure.vectors import VectorStats
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms
from nnprec.precision.input_error import InputError
from nnprec.precision.table import Table, range_limits
from nnprec.reference.judged import Rider
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import FeatureSizes, held_against
from nnprec.results import Omission


def measure(
    reference: ReferenceModel,
    readings: Sequence[Reading],
    stage: str = "Measuring",
    simulate: bool = True,
    riders: Sequence[Rider] = (),
    watchers: Sequence[Watcher | None] = (),
) -> "Measurement":
    """Without `simulate`, only the reference runs, and is held against the formats' limits.

    If the reference `takes_riders`, they see its first batch, and `watchers` that of each reading.
    """
    limits: dict[int, float] = {}
    for reading in readings:
        own = range_limits(reading.table)
        limits |= {index: min(limit, limits.get(index, limit)) for index, limit in own.items()}
    model, program = reference.model, reference.program
    asked = readings if simulate else []
    taken = with_input_alone(reference, asked)
    found = Measurement(reference, taken, len(asked))
    with reference.pilot_riding() as pilot:
        job = partial(measure_batch, reference, taken, limits, [*pilot, *riders], watchers)
        for batch in reference.executor.map(job, model, program, reference.batches, stage):
            found.add(batch)
    reference.executor.announce("Summing up")
    return found


class Measurement:
    def __init__(self, reference: ReferenceModel, readings: Sequence[Reading], asked: int) -> None:
        """The first `asked` readings are the runs."""
        points, self._rows = reference.points, reference.graph.rows
        groups = Groups(reference.model.samples.count, reference.model.seed)
        self.typical = TypicalSamples(len(points), [x.width for x in points.outputs], groups)
        self._all = [RunErrors(reference, each.table, self.typical) for each in readings]
        self.runs = self._all[:asked]
        self.inputs: dict[InputError | None, RunErrors] = {
            reading.error: errors
            for reading, errors in zip(readings, self._all, strict=True)
            if isinstance(reading, InputAlone)
        }
        self.norms, self.uncancelled = np.zeros((2, len(points)))  # they differ only in gradients
        self.features = [FeatureSizes(*np.zeros((5, 1))) for _ in points.outputs]
        self.spreads = [OutputSpread(*np.zeros((3, 1))) for _ in points.outputs]
        self.peaks: dict[int, float] = {}  # each live node's largest finite magnitude
        self.peak_evaluations: dict[int, int] = {}  # where that is, if it passes a format's limit
        self.masked: set[int] = set()  # the nodes that hold masked values
        self.broken: set[int] = set()  # the gradients that are not finite in the reference
        self.left_out: Counter[tuple[int, Omission]] = Counter()  # values, by node and reason
        self.rescued = 0  # evaluations whose reference needed mpmath

    def add(self, batch: BatchFigures) -> None:
        ranges, first = batch.ranges, batch.samples.start
        self.typical.add(first, batch.norms, batch.sizes)
        self.norms = np.hypot(self.norms, norms(batch.norms, len(self.norms)))
        self.uncancelled = np.hypot(self.uncancelled, batch.uncancelled)
        for position, sizes in batch.features.items():
            self.features[position] = self.features[position].joined(sizes)
            with np.errstate(all="ignore"):
                self.spreads[position] += batch.spreads[position]
        for index, peaks in ranges.past_limits.items():
            if ranges.peaks[index] > self.peaks.get(index, 0.0):
                self.peak_evaluations[index] = first // self._rows + int(peaks.argmax())
        self.peaks = {i: max(x, self.peaks.get(i, 0.0)) for i, x in ranges.peaks.items()}
        self.masked |= ranges.masked
        self.broken |= ranges.broken
        self.left_out.update(ranges.left_out)
        self.rescued += len(ranges.rescued)
        for run, errors in zip(self._all, batch.errors, strict=True):
            run.add(batch, errors)

    def overflowing(self, table: Table) -> list[int]:
        """The evaluations in which the reference passes a format's limit the most, node by node."""
        limits = range_limits(table)
        nodes = sorted(self.peak_evaluations.keys() & limits.keys() - self.masked)
        passing = (self.peak_evaluations[i] for i in nodes if self.peaks[i] > limits[i])
        return [*dict.fromkeys(passing)]


class RunErrors:
    """Of one reading. Arrays are by point."""

    def __init__(self, reference: ReferenceModel, table: Table, typical: TypicalSamples) -> None:
        points = reference.points
        self._reference, self._limits = reference, range_limits(table)
        self.stats = ErrorStats(typical)
        self.largest, self.totals = np.zeros((2, len(points)))
        self.outputs = [OutputStats(typical.groups) for _ in points.outputs]
        self.gradients: dict[int, GradientStats] = defaultdict(GradientStats)  # by output
        self.labels = [LabelStats() for _ in points.integer_outputs]
        self.vectors = {
            position: VectorStats(point.vectors, typical.groups)
            for position, point in enumerate(points.outputs)
            if point.vectors != "values"
        }
        # For each node that passes its format's limit: the worst error there, and its sample.
        self.offenders: dict[int, tuple[float, int]] = {}

    def add(self, batch: BatchFigures, errors: BatchErrors) -> None:
        first = batch.samples.start
        self.stats.add(first, errors.norms, batch.norms, batch.sizes)
        self.largest = np.maximum(self.largest, errors.largest)
        with np.errstate(all="ignore"):  # infinities of both signs
            self.totals = self.totals + errors.totals
        self.labels = [*map(LabelStats.__add__, self.labels, errors.labels)]
        for position, output in errors.outputs.items():
            self.outputs[position].add(first, output)
        for position, gradient in errors.gradients.items():
            self.gradients[position] += gradient
        for position, figures in errors.vectors.items():
            self.vectors[position].add(first, figures)
        self._add_offenders(batch, errors)

    def _add_offenders(self, batch: BatchFigures, errors: BatchErrors) -> None:
        reference, ranges = self._reference, batch.ranges
        outputs, rows = reference.points.at_outputs, reference.graph.rows
        against = held_against(batch.norms[outputs], reference.pilot.output_scales)
        worst = relative_error(errors.norms[outputs], against).max(0)
        for index in ranges.past_limits.keys() & self._limits.keys() - ranges.masked:
            passed = np.repeat(ranges.past_limits[index] > self._limits[index], rows)
            if passed.any():
                among = np.where(passed[: len(worst)], worst, -1.0)
                found = float(among.max()), batch.samples[among.argmax()]
                self.offenders[index] = max(self.offenders.get(index, found), found)
