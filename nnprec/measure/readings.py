"""The readings of a model that are held against a reference. Every figure is of one such pair.

    The reference, in exact arithmetic    The reading                    What errs between them
    on the clean inputs                   a `Simulation`                 everything
    on the clean inputs                   `InputAlone`                   the input
    `on_recorded_inputs`                  a `Simulation`                 the arithmetic
    with the values of an original        a `Simulation`                 the conversion too
    on the clean inputs                   the module, in `witness/`      the real kernels

The rest of this folder measures any pair alike, and does not know which it has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import Stage
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Role
from nnprec.graph.noise import is_noisy
from nnprec.numerics.arrays import Array
from nnprec.precision.input_error import InputError
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.reference.trace import Trace

See = Callable[[int, Array], None]  # takes a node and its value


class InStep(Protocol):
    """One batch of a reading, which keeps in step with the reference's stages."""

    def advance(self, stage: Stage, wanted: Mapping[int, JudgedValues], see: See) -> None: ...


class Reading(Protocol):
    @property
    def table(self) -> Table:
        """The formats whose limits the reference's values are held against."""

    def walk(self, feed: Mapping[int, Array], first: int) -> InStep:
        """`first` is the number of the feed's first evaluation."""


def simulation_of(reference: ReferenceModel, table: Table) -> Simulation:
    paired = reference.arithmetic is not FLOAT64
    return Simulation(reference.program, table, reference.model.seed, paired=paired)


def simulations_of(reference: ReferenceModel, precisions: Sequence[Precision]) -> list[Simulation]:
    return [simulation_of(reference, table) for table in reference.calibration.tables(precisions)]


def with_input_alone(reference: ReferenceModel, asked: Sequence[Reading]) -> list[Reading]:
    """Those asked for, and then one for each input error that none of them has alone."""
    readings: list[Reading] = []
    for reading in asked:
        if isinstance(reading, Simulation) and (error := InputError.alone_in(reading.table)):
            reading = InputAlone(reference, reading, error)
        readings.append(reading)
    known = {reading.error for reading in readings if isinstance(reading, InputAlone)}
    for error in _input_errors(reference, [reading.table for reading in asked]):
        if error not in known:
            simulation = simulation_of(reference, error.table(reference.graph))
            readings.append(InputAlone(reference, simulation, error))
    return readings


def _input_errors(reference: ReferenceModel, tables: Sequence[Table]) -> list[InputError]:
    """Each is another pass of the reference, which a large job spends only on a declared error."""
    if reference.is_recorded or not tables:
        return []
    work = reference.program.batch_work(reference.model.evaluations) * len(tables)
    small = affordable(Allowance.INPUT_ROUNDING, work, 1)
    errors = [*map(InputError.of if small else InputError.declared, tables)]
    if is_noisy(reference.graph):
        errors.append(InputError())
    return [error for error in dict.fromkeys(errors) if error]


@dataclass(frozen=True)
class InputAlone:
    """The erring input, through the reference's own arithmetic."""

    reference: ReferenceModel
    simulation: Simulation  # which rounds nothing but the input
    error: InputError

    @property
    def table(self) -> Table:
        return self.simulation.table

    def walk(self, feed: Mapping[int, Array], first: int) -> InStep:
        graph, live = self.reference.graph, self.reference.program.live
        stored = [node.index for node in live if node.role == Role.INPUT]
        values = self.simulation.run_until(stored, feed, first)
        inputs = {index: feed[index] for index in graph.inputs.values()}
        erring = {graph.ancestors([i])[0].index: values[i] for i in stored}
        return _TraceInStep(self.reference.trace(inputs | erring, erring=True))


class _TraceInStep:
    def __init__(self, trace: Trace) -> None:
        self._stages = iter(trace)

    def advance(self, stage: Stage, wanted: Mapping[int, JudgedValues], see: See) -> None:
        if stage.nodes:  # the last ones have no steps, and judge what was computed before
            self._values = next(self._stages).values
        for index in wanted:
            see(index, self._values[index])
