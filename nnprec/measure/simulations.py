"""The simulations to hold against a reference."""

from collections.abc import Sequence

from nnprec.engine.simulation import Simulation
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel


def simulation_of(reference: ReferenceModel, table: Table) -> Simulation:
    paired = reference.arithmetic is not FLOAT64
    return Simulation(reference.program, table, reference.model.seed, paired=paired)


def simulations_of(reference: ReferenceModel, precisions: Sequence[Precision]) -> list[Simulation]:
    return [simulation_of(reference, table) for table in reference.calibration.tables(precisions)]
