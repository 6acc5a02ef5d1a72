"""Fixed point, where the keys define nearly every bit. A runtime is held to the simulation's.

The keys leave open how a device gets what no finite word holds, such as a tanh with no table, a
quotient, or a product with 0.1. The rounding of such a value may be off by a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.engine.simulation import Simulation, Simulator
from nnprec.engine.variants import Loose
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import ELEMENTWISE
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift
from nnprec.precision.fixed import table_of
from nnprec.precision.rules import Round
from nnprec.precision.table import Table

_EXACT_IN_WORDS = ("add", "sub", "mul", "per")
_WORD = 2.0**16  # a layer's own number is taken as exact if it is a multiple of 1 over this


@dataclass(frozen=True)
class FixedPoint:
    """Sets of nodes."""

    reached: frozenset[int]  # by a layer in fixed point
    defined: frozenset[int]  # those of them whose every bit the keys define
    open: frozenset[int]  # the roundings that may fall otherwise

    @classmethod
    def of(cls, simulation: Simulation) -> "FixedPoint":
        table = simulation.table
        reached, doubtful, endless, open = set[int](), set[int](), set[int](), set[int]()
        for node in simulation.program.nodes:
            index, rule = node.index, table.rules.get(node.index)
            if table.layers[node.layer].storage.fixed or not reached.isdisjoint(node.args):
                reached.add(index)
            is_endless = _is_endless(table, node) or not endless.isdisjoint(values_of(node))
            if not (rule and rule.rounding.format.fixed):
                if is_endless or (rule and node.op != "cast"):  # floating point has no set order
                    endless.add(index)
            elif (is_endless and not node.constant) or rule.rounding.mode == "stochastic":
                open.add(index)
            inherits = any(i in doubtful for i in node.args)
            if not node.constant and (inherits or index in open or index in endless):
                doubtful.add(index)
        return cls(frozenset(reached), frozenset(reached - doubtful), frozenset(open))

    def draws(self, loose: Sequence[Loose]) -> list[Loose]:
        """These, with the sums of each fixed-point layer in the order that the keys give."""
        if not self.reached:
            return [*loose]
        table = loose[0].table
        kept = {i: rule for i, rule in table.rules.items() if rule.rounding.format.fixed}
        rules = {**loose[0].rules, **kept}
        return [_Device(x.program, table, x.seed, rules, x.draw, self.open) for x in loose]


def _is_endless(table: Table, node: Node) -> bool:
    """Whether this step gives digits without end, even from whole words."""
    if node.integer or table_of(table.graph.layers[node.layer], table.layers[node.layer].hls):
        return False
    if node.op == "constant":
        numbers = np.zeros(()) if node.is_parameter else lift(node.value)
        return bool((np.rint(numbers * _WORD) != numbers * _WORD).any())
    step = ELEMENTWISE.get(node.op)
    return bool(step and not step.exact and node.op not in _EXACT_IN_WORDS)


@dataclass(frozen=True, eq=False)
class _Device(Loose):
    """Errs by up to half a step in all values of an open rounding alike, and by half in each."""

    open: frozenset[int]

    def step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        rule = simulator.rules.get(node.index)
        if not self.table.layers[node.layer].storage.fixed:
            return super().step(simulator, node, args)
        if node.index not in self.open or not isinstance(rule, Round):
            return simulator.step(node, args)
        key = [self.seed, self.draw, node.index]
        exact = lift(simulator.unrounded(node, args))
        steps = np.random.default_rng([*key, simulator.first + 1]).uniform(-0.5, 0.5, exact.shape)
        steps += np.random.default_rng(key).uniform(-0.5, 0.5)
        format = rule.rounding.format
        inside = (format.lowest <= exact) & (exact <= format.largest)
        moved = np.clip(exact + steps * format.smallest, format.lowest, format.largest)
        return simulator.round(node, np.where(inside, moved, exact))
