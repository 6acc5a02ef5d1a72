"""One pass over all the samples: figures of the reference, and the errors of each simulation."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import vector_kind
from nnprec.engine.simulation import Simulation
from nnprec.measure.batch import BatchErrors, BatchFigures, measure_batch
from nnprec.measure.errors import ErrorStats, Groups, TypicalSamples
from nnprec.measure.labels import LabelStats
from nnprec.measure.outputs import OutputStats
from nnprec.measure.simulations import simulation_of
from nnprec.measure.spread import Spread
from nnprec.measure.vectors import VectorStats
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms
from nnprec.precision.input_error import InputError, is_noisy
from nnprec.precision.table import Table, range_limits
from nnprec.reference.model import ReferenceModel
from nnprec.reference.yardstick import FeatureSizes, held_against
from nnprec.results import Omission

_OUTPUT_COPIES = 10  # that its sizes, errors and features take at once


class RunErrors:
    """Of one simulation. Arrays are by point."""

    def __init__(self, reference: ReferenceModel, table: Table, typical: TypicalSamples) -> None:
        self._reference, self._limits = reference, range_limits(table)
        self.stats = ErrorStats(typical)
        self.largest, self.totals = np.zeros((2, len(reference.points)))
        self.outputs = [OutputStats(typical.groups) for _ in reference.points.outputs]
        self.labels = [LabelStats() for _ in reference.points.integer_outputs]
        self.vectors = {
            position: VectorStats(kind, typical.groups)
            for position, point in enumerate(reference.points.outputs)
            if (kind := vector_kind(reference.model, point.tensor or "")) != "values"
        }
        # For each node that passes its format's limit: the worst error there, and its sample.
        self.offenders: dict[int, tuple[float, int]] = {}

    def add(self, batch: BatchFigures, errors: BatchErrors) -> None:
        reference, first = self._reference, batch.samples.start
        self.stats.add(first, errors.norms, batch.norms, batch.sizes)
        self.largest = np.maximum(self.largest, errors.largest)
        with np.errstate(all="ignore"):  # infinities of both signs
            self.totals = self.totals + errors.totals
        self.labels = list(map(LabelStats.__add__, self.labels, errors.labels))
        for stats, output in zip(self.outputs, errors.outputs, strict=True):
            stats.add(first, output)
        for position, figures in errors.vectors.items():
            self.vectors[position].add(first, figures)
        outputs = reference.points.at_outputs
        against = held_against(batch.norms[outputs], reference.pilot.output_scales)
        worst = relative_error(errors.norms[outputs], against).max(0)
        for index in batch.past_limits.keys() & self._limits.keys() - batch.masked:
            passed = np.repeat(batch.past_limits[index] > self._limits[index], reference.graph.rows)
            if passed.any():
                among = np.where(passed[: len(worst)], worst, -1.0)
                found = float(among.max()), batch.samples[among.argmax()]
                self.offenders[index] = max(self.offenders.get(index, found), found)


class Measurement:
    def __init__(
        self, reference: ReferenceModel, simulations: Sequence[Simulation], asked: int
    ) -> None:
        """The simulations that follow those `asked` for have only the input's error."""
        self._rows = reference.graph.rows
        groups = Groups(reference.model.samples.count, reference.model.seed)
        widths = [point.size / self._rows for point in reference.points.outputs]
        self.typical = TypicalSamples(len(reference.points), widths, groups)
        self._all = [RunErrors(reference, each.table, self.typical) for each in simulations]
        self.runs = self._all[:asked]
        self.inputs: dict[InputError | None, RunErrors] = {
            alone: run
            for each, run in zip(simulations, self._all, strict=True)
            if (alone := InputError.alone_in(each.table))
        }
        self.norms = np.zeros(len(reference.points))
        self.features = [FeatureSizes(*np.zeros((5, 1))) for _ in reference.points.outputs]
        self.spreads = [Spread(*np.zeros((3, 1))) for _ in reference.points.outputs]
        self.peaks: dict[int, float] = {}  # each live node's largest finite magnitude
        self.peak_evaluations: dict[int, int] = {}  # where that is, if it passes a format's limit
        self.masked: set[int] = set()  # the nodes that hold masked values
        self.left_out: Counter[tuple[int, Omission]] = Counter()  # values, by node and reason
        self.rescued = 0  # evaluations whose reference needed mpmath

    def add(self, batch: BatchFigures) -> None:
        self.typical.add(batch.samples.start, batch.norms, batch.sizes)
        self.norms = np.hypot(self.norms, norms(batch.norms, len(self.norms)))
        self.features = [FeatureSizes(*x) for x in map(np.hypot, self.features, batch.features)]
        with np.errstate(all="ignore"):
            self.spreads = list(map(Spread.__add__, self.spreads, batch.spreads))
        for index, peaks in batch.past_limits.items():
            if batch.peaks[index] > self.peaks.get(index, 0.0):
                self.peak_evaluations[index] = batch.samples.start // self._rows + int(
                    peaks.argmax()
                )
        self.peaks = {i: max(x, self.peaks.get(i, 0.0)) for i, x in batch.peaks.items()}
        self.masked |= batch.masked
        self.left_out.update(batch.left_out)
        self.rescued += len(batch.rescued)
        for run, errors in zip(self._all, batch.errors, strict=True):
            run.add(batch, errors)

    def overflowing(self, table: Table) -> list[int]:
        """The evaluations in which the reference passes a format's limit the most, node by node."""
        limits = range_limits(table)
        nodes = sorted(self.peak_evaluations.keys() & limits.keys() - self.masked)
        return [
            *dict.fromkeys(self.peak_evaluations[i] for i in nodes if self.peaks[i] > limits[i])
        ]


def measure(
    reference: ReferenceModel,
    simulations: Sequence[Simulation],
    stage: str = "Measuring",
    simulate: bool = True,
) -> Measurement:
    """Without `simulate`, only the reference runs, and is held against the formats' limits."""
    limits: dict[int, float] = {}
    for simulation in simulations:
        own = range_limits(simulation.table)
        limits |= {index: min(limit, limits.get(index, limit)) for index, limit in own.items()}
    model, program = reference.model, reference.program
    asked = simulations if simulate else []
    simulations = [*asked, *_input_simulations(reference, [each.table for each in asked])]
    found = Measurement(reference, simulations, len(asked))
    job = partial(measure_batch, reference, simulations, limits)
    outputs = sum(point.size for point in reference.points.outputs)
    batches = program.batches(
        model.evaluations, held=len(reference.points) + _OUTPUT_COPIES * outputs
    )
    for batch in reference.executor.map(job, model, program, batches, stage):
        found.add(batch)
    reference.executor.announce("Summing up")
    return found


def _input_simulations(reference: ReferenceModel, tables: Sequence[Table]) -> list[Simulation]:
    """Each is another pass of the reference, which a large job spends only on a declared error."""
    if reference.model.recorded:
        return []
    work = reference.program.batch_work(reference.model.evaluations) * len(tables)
    small = tables and affordable(Allowance.INPUT_ROUNDING, work, 1)
    errors = [*map(InputError.of if small else InputError.declared, tables)]
    errors += [InputError()] * bool(tables and is_noisy(reference.graph))
    known = {None, *map(InputError.alone_in, tables)}
    missing = (error for error in dict.fromkeys(errors) if error and error not in known)
    return [simulation_of(reference, error.table(reference.graph)) for error in missing]
