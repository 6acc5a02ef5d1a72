"""A model in one precision, ready for any batch."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import Values, Walk, evaluate
from nnprec.engine.program import Program
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulator import Simulator
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Accumulate
from nnprec.precision.table import Table

Step = Callable[[Node, list[Array]], Array]


@dataclass(frozen=True, eq=False)
class Simulation:
    """In each method, `first` is the number of the feed's first evaluation."""

    program: Program
    table: Table
    seed: int
    # `exact` means double-double, since the reference is finer than float64.
    paired: bool = field(default=False, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        """Without its constants, which belong to this process's cache."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def simulator(self) -> Simulator:
        paired = frozenset(self.table.exact if self.paired else self.table.wide)
        return Simulator(self.table.rules, self.seed, paired=paired)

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

    @cached_property
    def _routes(self) -> dict[tuple[tuple[int, ...], ...], list[Node]]:
        return {}

    def step_from(self, first: int) -> Step:
        return self.simulator.starting_at(first).step

    def step_with(self, seed: int) -> Step:
        """Takes its random draws from another seed. Constants keep theirs, and so their values."""
        steady, fresh = self.step_from(0), replace(self, seed=seed).step_from(0)
        return lambda node, args: (steady if node.constant else fresh)(node, args)

    def steps_between(self, given: Collection[int], wanted: Collection[int]) -> list[Node]:
        key = tuple(given), tuple(wanted)
        if key not in self._routes:
            needed = {node.index for node in self.program.graph.ancestors(wanted, given)}
            self._routes[key] = [node for node in self.program.live if node.index in needed]
        return self._routes[key]

    def compute(
        self, given: Mapping[int, Array], wanted: Collection[int], seed: int
    ) -> Values[Array]:
        """Runs only the steps between them. Values may be given at any node, and are not copied."""
        steps = self.steps_between(given, wanted)
        return evaluate(steps, self.step_with(seed), given, set(wanted), self.constants)

    def run(
        self, feed: Mapping[int, Array], first: int, keep: Collection[int] | None = None
    ) -> Values[Array]:
        step = self.step_from(first)
        return evaluate(self.program.live, step, exact_inputs(feed), keep, self.constants)

    def run_until(
        self, wanted: Collection[int], feed: Mapping[int, Array], first: int
    ) -> Values[Array]:
        steps = self.program.graph.ancestors(wanted)
        return evaluate(steps, self.step_from(first), exact_inputs(feed), None, self.constants)

    def walk(self, feed: Mapping[int, Array], first: int) -> Walk[Array]:
        return Walk(self.step_from(first), exact_inputs(feed), self.constants)
