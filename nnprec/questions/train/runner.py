"""A graph that runs again and again, with new values in some of its nodes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulator import Simulator
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics import formats
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.scaling import outer_scale
from nnprec.precision.keys import Precision
from nnprec.precision.table import Accumulate, Quantize, Round, Rule, build_table, calibrated_nodes
from nnprec.reference.arithmetic import FLOAT64

Values = dict[int, Array]

_NO_FLOOR = -900  # as a least exponent


def stand_in(format: formats.Format, shape: Shape = ()) -> Array:
    """For a leaf whose values will come in this format. A table goes by the leaf's type."""
    one = np.ones((), np.float32 if formats.FLOAT32.holds(format) else np.float64)
    return np.broadcast_to(one, shape)


class Runner:
    """No precision means plain float64. Without `underflow`, formats have no least value."""

    def __init__(self, graph: Graph, precision: Precision | None, underflow: bool = True) -> None:
        self.graph = graph
        self._rescaled = calibrated_nodes(graph, precision) if precision else set()
        unknown_peaks = dict.fromkeys(self._rescaled, np.ones(()))
        self.table = build_table(graph, precision, unknown_peaks) if precision else None
        if self.table and not underflow:
            rules = {index: _without_underflow(rule) for index, rule in self.table.rules.items()}
            self.table = replace(self.table, rules=rules)
        self._plans: dict[tuple[tuple[int, ...], ...], tuple[list[Node], Values]] = {}

    def run(
        self, given: Mapping[int, Array], wanted: Collection[int], seed: int, keep_all: bool = False
    ) -> Values:
        key = (tuple(given), tuple(wanted))
        if key not in self._plans:
            self._plans[key] = self._plan(given, wanted)
        nodes, fixed = self._plans[key]
        return self._evaluate(nodes, {**fixed, **given}, None if keep_all else set(wanted), seed)

    def _plan(self, given: Collection[int], wanted: Collection[int]) -> tuple[list[Node], Values]:
        """The nodes that change with what is given, and the values of those that do not."""
        needed, changing = set(wanted), set(given)
        for node in reversed(self.graph.nodes):
            if node.index in needed and node.index not in given:
                needed.update(node.args)
        nodes = [node for node in self.graph.nodes if node.index in needed]
        for node in nodes:
            if changing.intersection(node.args):
                changing.add(node.index)
        fixed = self._evaluate([node for node in nodes if node.index not in changing], {}, None, 0)
        return [node for node in nodes if node.index in changing], fixed

    def _evaluate(
        self, nodes: list[Node], given: Values, keep: Collection[int] | None, seed: int
    ) -> Values:
        if not self.table:
            lifted = {index: FLOAT64.lift(value) for index, value in given.items()}
            return evaluate(nodes, FLOAT64.step, lifted, keep)
        return evaluate(nodes, partial(self._step, Simulator(self.table.rules, seed)), given, keep)

    def _step(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        # Nothing stays still long enough to calibrate, so scales follow the tensors in hand.
        if node.index in self._rescaled and isinstance(
            rule := simulator.rules.get(node.index), Quantize
        ):
            by_channel = rule.format.channel_scale and node.role == Role.WEIGHTS
            axes = node.attrs["axis"] if by_channel else tuple(range(-len(node.shape), 0))
            scale = outer_scale(rule.format, FLOAT64.lift(np.abs(args[0]).max(axes, keepdims=True)))
            simulator = replace(simulator, rules={node.index: replace(rule, scale=scale)})
        return simulator.step(node, args)


def _without_underflow(rule: Rule) -> Rule:
    format = rule.rounding.format
    floorless = replace(format, min_exponent=min(format.min_exponent, _NO_FLOOR))
    rounding = replace(rule.rounding, format=floorless)
    if isinstance(rule, Accumulate) and not rule.native:
        return replace(rule, accumulator=replace(rule.accumulator, rounding=rounding))
    return replace(rule, rounding=rounding) if isinstance(rule, Round) else rule
