"""A graph that runs again and again, with new values in some of its nodes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.engine.arithmetic import FLOAT64
from nnprec.engine.evaluate import evaluate
from nnprec.engine.precision import Precision
from nnprec.engine.simulator import Simulator
from nnprec.engine.table import Quantize, build_table
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics import formats
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.scaling import outer_scale

Values = dict[int, Array]


def stand_in(format: formats.Format, shape: Shape = ()) -> Array:
    """For a leaf whose values will come in this format. A table goes by the leaf's type."""
    one = np.ones((), np.float32 if formats.FLOAT32.holds(format) else np.float64)
    return np.broadcast_to(one, shape)


class Runner:
    """With no precision it computes in plain float64."""

    def __init__(self, graph: Graph, precision: Precision | None) -> None:
        self.graph = graph
        unknown_peaks: Values = defaultdict(partial(np.ones, ()))
        self.table = build_table(graph, precision, unknown_peaks) if precision else None
        rules = self.table.rules if self.table else {}
        self._rescaled = {
            index: rule
            for index, rule in rules.items()
            if isinstance(rule, Quantize) and rule.format.tensor_scale
        }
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
            return evaluate(nodes, FLOAT64.step, given, keep)
        simulator = Simulator(self.table.rules, seed)
        step = partial(self._rescaling, simulator) if self._rescaled else simulator.step
        return evaluate(nodes, step, given, keep)

    def _rescaling(self, simulator: Simulator, node: Node, args: list[Array]) -> Array:
        """Nothing stays still long enough to calibrate, so scales follow the tensors in hand."""
        if rule := self._rescaled.get(node.index):
            by_channel = rule.format.channel_scale and node.attrs["role"] == "weights"
            axes = node.attrs["axis"] if by_channel else tuple(range(-len(node.shape), 0))
            scale = outer_scale(rule.format, np.abs(args[0]).max(axes, keepdims=True))
            simulator = replace(simulator, rules={node.index: replace(rule, scale=scale)})
        return simulator.step(node, args)
