"""A model in one precision, with its constants rounded once and ready for any batch."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.engine.simulator import Simulator, exact_inputs
from nnprec.numerics.arrays import Array
from nnprec.precision.table import Accumulate, Table


class Simulation:
    def __init__(
        self, program: Program, table: Table, seed: int, constants: dict[int, Array] | None = None
    ) -> None:
        self.program, self.table = program, table
        self.simulator = Simulator(table.rules, seed)
        self.constants = constants or program.constants(self.simulator.constant_step)

    @cached_property
    def unit_error(self) -> float:
        """The relative error of one rounding to the coarsest format that a value is held in."""
        rules = self.table.rules.values()
        formats = {rule.rounding.format for rule in rules if not isinstance(rule, Accumulate)}
        formats |= {keys.storage for keys in self.table.layers}
        return math.pow(10, -min(format.digits for format in formats))

    def run(
        self, feed: Mapping[int, Array], first: int, keep: Collection[int] | None = None
    ) -> dict[int, Array]:
        """`first` is the number of the feed's first evaluation."""
        step = self.simulator.starting_at(first).step
        return evaluate(self.program.live, step, self.constants | exact_inputs(feed), keep)
