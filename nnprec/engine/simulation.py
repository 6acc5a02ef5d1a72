"""A model in one precision, ready for any batch."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import Values, Walk, evaluate
from nnprec.engine.program import Program
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulator import Simulator
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.precision.table import Accumulate, Table

Step = Callable[[Node, list[Array]], Array]


@dataclass(frozen=True, eq=False)
class Simulation:
    """In each method, `first` is the number of the feed's first evaluation."""

    program: Program
    table: Table
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its constants, which belong to this process's cache."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.table.rules, self.seed)

    @cached_property
    def constants(self) -> Constants:
        return self.simulator.constants(self.program)

    @cached_property
    def unit_error(self) -> float:
        """The relative error of one rounding to the coarsest format that a value is held in."""
        rules = self.table.rules.values()
        formats = {rule.rounding.format for rule in rules if not isinstance(rule, Accumulate)}
        formats |= {keys.storage for keys in self.table.layers}
        return math.pow(10, -min(format.digits for format in formats))

    def step_from(self, first: int) -> Step:
        return self.simulator.starting_at(first).step

    def run(
        self, feed: Mapping[int, Array], first: int, keep: Collection[int] | None = None
    ) -> Values[Array]:
        step = self.step_from(first)
        return evaluate(self.program.live, step, exact_inputs(feed), keep, self.constants)

    def walk(self, feed: Mapping[int, Array], first: int) -> Walk[Array]:
        return Walk(self.step_from(first), exact_inputs(feed), self.constants)
