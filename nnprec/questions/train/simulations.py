"""The simulations that training runs. Their weights are inputs, which change at every step."""

from collections.abc import Mapping
from functools import cached_property

from nnprec.engine.constants import Constants
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation, Step
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table, resolve_layers
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner

IN_FLOAT64 = Precision({"dtype": FLOAT64.name})


class PlainFloat64(Simulation):
    """Runs the reference's arithmetic, which follows no rule of a table."""

    @cached_property
    def constants(self) -> Constants:
        return ReferenceRunner(self.program, FLOAT64).constants

    def step_from(self, first: int) -> Step:
        return FLOAT64.step


def simulation_of(
    program: Program, precision: Precision | None, held: Mapping[int, Rounding]
) -> Simulation:
    """With no precision, in plain float64. `held` says how inputs were already rounded."""
    graph = program.graph
    if precision is None:
        return PlainFloat64(program, Table(graph, IN_FLOAT64, resolve_layers(graph, IN_FLOAT64)), 0)
    # Weights and gradients change in size as they train, so static scales would soon be wrong.
    return Simulation(program, build_table(graph, precision, dynamic=True, held=held), 0)
