"""Other correct implementations of one precision: the loosest ones, and the tightest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.engine.constants import Constants
from nnprec.engine.simulation import Simulation, Simulator, Step, redrawn_unit_sums
from nnprec.graph.nodes import Node, Role, Trait
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Order, Rounding, parse_order
from nnprec.precision.rules import Accumulate, Round, Rule
from nnprec.precision.table import Table

_SHIFT = 1 / 8  # the most by which a grid is stretched
_SATURATED_PLACES = 4  # by which a saturated tanh may miss 1, as in ONNX Runtime's GRU


def order_is_open(table: Table, layer: int) -> bool:
    """An `order` that the user has set is the runtime's. Otherwise it may have any.

    But a kernel that sums in 16 bits is correct only in the order in which PyTorch's does.
    """
    keys = table.layers[layer]
    narrow = keys.kernel.sums == "storage" and keys.storage.bits < keys.accumulate.bits
    return "order" not in table.given_keys(layer) and not narrow


def loosest_order(rule: Accumulate) -> Order:
    """A matrix unit's sums must be promoted as `order` says: not to do so is a classic bug."""
    return rule.accumulator.order if rule.accumulator.unit else parse_order("sequential")


def lost_bits(node: Node, rule: Rule | None) -> int:
    """Narrower formats get their functions from float32, correctly rounded."""
    return node.primitive.library_loss if rule and rule.rounding.format.holds(FLOAT32) else 0


def goes_via_one(table: Table, layer: int) -> bool:
    traits = map(table.graph.traits_of_result, table.graph.layers[layer].results)
    return table.layers[layer].compute.holds(FLOAT32) and any(Trait.VIA_ONE in x for x in traits)


@dataclass(frozen=True, eq=False)
class _Implementation(Simulation):
    """Integers and constants are those of the simulation, since they are the same everywhere."""

    rules: Mapping[int, Rule]

    def step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        raise NotImplementedError

    def step_from(self, first: int) -> Step:
        simulator = Simulator(self.rules, self.seed, first)

        def step(node: Node, args: list[Array]) -> Array:
            if node.integer or (node.constant and node.op == "cast"):
                return self.simulator.step(node, args)
            return self.step(simulator, node, args)

        return step


@dataclass(frozen=True, eq=False)
class Loose(_Implementation):
    """Sums in sequence and unfused, rounds before a bias, and has a library's functions.

    Each step rounds to a grid of its own, stretched by a random factor: round(c x) / c. That is
    another draw of the same errors. Unlike added noise it leaves exact steps exact, keeps the bias
    of directed rounding, and gives equal samples equal errors, as a real runtime does.
    """

    draw: int

    @cached_property
    def _factors(self) -> Array:
        """Gradients are all stored on one grid, so that adding a slice's zeros rounds nothing."""
        graph, random = self.table.graph, np.random.default_rng([self.seed, self.draw])
        factors = 1 - _SHIFT * random.random((len(graph.nodes), 2))
        stored = [x.index for x in graph.nodes if x.op == "cast" and graph.layers[x.layer].backward]
        factors[stored] = factors[stored[:1]]
        return factors

    @classmethod
    def draws(cls, simulation: Simulation, count: int, any_order: bool = True) -> list["Loose"]:
        table = simulation.table
        rules = {i: _loosened(table, i, rule, any_order) for i, rule in table.rules.items()}
        return [cls(simulation.program, table, simulation.seed, rules, i) for i in range(count)]

    @classmethod
    def libraries(cls, simulation: Simulation, count: int) -> list["Loose"]:
        """Draws that err in a library's functions alone."""
        table, nodes = simulation.table, simulation.table.graph.nodes
        rules = {i: Round(x.rounding) for i, x in table.rules.items() if lost_bits(nodes[i], x)}
        return [cls(simulation.program, table, simulation.seed, rules, i) for i in range(count)]

    def step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        """The simulator's values may be float32 arrays: each is lifted before any arithmetic."""
        rule, keys = simulator.rules.get(node.index), self.table.layers[node.layer]
        factor, other = self._factors[node.index].tolist()
        if isinstance(rule, Accumulate):
            if rule.scales:  # integers are summed exactly
                return simulator.unrounded(node, args)
            if rule.accumulator.unit:  # a slight stretch would leave most fp8 values as they are
                total = redrawn_unit_sums(rule, args[0], args[1], factor**4)
            else:
                total = lift(simulator.step(node, [lift(args[0]) * factor, *args[1:2]])) / factor
            if len(args) < 3:
                return total
            stored = _redrawn(total, keys.storing(keys.storage), other)
            stored = np.where(np.isfinite(stored), stored, total)  # the bias may bring it back
            return _redrawn(stored + args[2], rule.rounding, factor)
        if isinstance(rule, Round) and rule.stepwise:
            stretched = simulator.step(node, [lift(args[0]) * factor, *args[1:]])
            return np.asarray(lift(stretched) / factor)
        if node.role == Role.RESULT and goes_via_one(self.table, node.layer):
            value = lift(args[0])
            coarse = round_array((value + 1) / other, Rounding(keys.compute)) * other
            args = [value + np.nan_to_num(coarse - (value + 1), posinf=0.0)]
        if rule is None:
            return simulator.step(node, args)
        exact = simulator.unrounded(node, args)
        rounded, real = simulator.round(node, exact), lift(exact)
        if lost := lost_bits(node, rule):
            format = rule.rounding.format
            coarser = replace(format, precision=format.precision - lost)
            if node.op == "tanh":
                highest = 1 - _SATURATED_PLACES * 2.0 ** (1 - format.precision)
                real = np.clip(real, -highest, highest)
            return _redrawn(real, Rounding(coarser), factor)
        if rule.rounding.format == FLOAT64:
            return rounded
        return _unless_settled(real, rounded, lift(simulator.round(node, real * factor)) / factor)


@dataclass(frozen=True, eq=False)
class Tight(_Implementation):
    """Fuses all that can be: it rounds only inputs, and each product's operands and exact sum."""

    @classmethod
    def of(cls, simulation: Simulation) -> "Tight":
        table, rules = _without_optional_narrowing(simulation.table), {}
        for node in simulation.program.live:
            keys = table.layers[node.layer]
            if node.index in table.rules and _survives_fusion(node):
                rules[node.index] = table.rules[node.index]
            elif node.role == Role.OPERANDS and isinstance(keys.operands, Format):
                rules[node.index] = Round(keys.storing(keys.operands))
        return cls(simulation.program, table, simulation.seed, rules)

    @cached_property
    def constants(self) -> Constants:
        """A careful kernel computes a table, such as a DFT's, exactly and then rounds it once."""
        computed = {i for i in self.program.frozen if self.table.graph.nodes[i].op != "cast"}
        rules = {i: rule for i, rule in self.table.rules.items() if i not in computed}
        return replace(self.simulator, rules=rules).constants(self.program)

    def step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        rule = simulator.rules.get(node.index)
        if not isinstance(rule, Accumulate) or rule.scales:
            return simulator.step(node, args)
        exact = simulator.unrounded(node, args, paired=rule.rounding.format == FLOAT64)
        return round_array(exact, Rounding(rule.rounding.format))


def _survives_fusion(node: Node) -> bool:
    stored = Role.INPUT, Role.OPERANDS, Role.CODES, Role.CACHE
    return node.role in stored or node.op in ("dot", "cumsum")


def _without_optional_narrowing(table: Table) -> Table:
    """cuDNN may multiply float32 values in tf32, but not all of its kernels do."""
    optional = {
        node.index: Round(keys.storing(keys.storage))
        for node in table.graph.nodes
        if node.role in (Role.WEIGHTS, Role.OPERANDS)
        and (keys := table.layers[node.layer]).kernel.products
    }
    return replace(table, rules={**table.rules, **optional})


def _loosened(table: Table, index: int, rule: Rule, any_order: bool) -> Rule:
    node = table.graph.nodes[index]
    any_order = any_order and order_is_open(table, node.layer)
    if isinstance(rule, Round):
        stepwise = rule.stepwise or (any_order and node.primitive.has(Fact.OVERLAPS))
        return replace(rule, needs_pairs=False, stepwise=stepwise)
    if not isinstance(rule, Accumulate):
        return rule
    accumulator = rule.accumulator
    if any_order:
        accumulator = replace(accumulator, order=loosest_order(rule))
    if accumulator.unit:
        return replace(rule, accumulator=accumulator)
    # The native kernel is fused, but rounding its stretched operand costs as much as unfusing.
    native = rule.rounding in (Rounding(FLOAT32), Rounding(FLOAT64)) and not accumulator.order.tree
    native &= rule.rounding.format.holds(table.layers[node.layer].storage)
    return replace(rule, accumulator=replace(accumulator, fused=native), native=native)


def _redrawn(x: Array, rounding: Rounding, factor: float) -> Array:
    if rounding.mode == "stochastic":
        rounding = replace(rounding, mode="nearest_even")
    return _unless_settled(x, round_array(x, rounding), round_array(x * factor, rounding) / factor)


def _unless_settled(exact: Array, rounded: Array, redrawn: Array) -> Array:
    """What is exact, or past the format's range, is so in every implementation."""
    return np.where((rounded == exact) | ~np.isfinite(rounded), rounded, redrawn)
