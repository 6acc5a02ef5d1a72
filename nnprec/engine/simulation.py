"""A model in one precision, with its constants rounded once and ready for any batch."""

from collections.abc import Collection, Mapping

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.engine.simulator import Simulator, exact_inputs
from nnprec.engine.table import Table
from nnprec.numerics.arrays import Array


class Simulation:
    def __init__(self, program: Program, table: Table, seed: int) -> None:
        self.program, self.table = program, table
        self.simulator = Simulator(table.rules, seed)
        self.constants = program.constants(self.simulator.constant_step)

    def run(
        self, feed: Mapping[int, Array], first: int, keep: Collection[int] | None = None
    ) -> dict[int, Array]:
        """`first` is the number of the feed's first evaluation."""
        step = self.simulator.starting_at(first).step
        return evaluate(self.program.live, step, self.constants | exact_inputs(feed), keep)
