"""Encloses every value of a graph, and its error, for all the inputs in each of some boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array, deviation
from nnprec.precision.rules import Accumulate, LookUp, Quantize, Shifted
from nnprec.prove import intervals
from nnprec.prove.curves import curve_sources, curves_of
from nnprec.prove.forms import Form
from nnprec.prove.intervals import INFINITY, LARGEST, ZERO, Interval
from nnprec.prove.roundings import may_overflow, rounded
from nnprec.prove.softmax import SoftmaxBounds
from nnprec.prove.steps import EVERYWHERE, Enclosed, Steps
from nnprec.reference.arithmetic import DOUBLE_DOUBLE


@dataclass(frozen=True)
class Enclosure:
    """Of one batch. Arrays have the boxes first."""

    values: Mapping[int, Enclosed]  # but for the inner steps of curves and softmaxes
    unrounded: Mapping[int, Interval]  # the simulated values that each rounding was given
    blocked: Array  # the first node at which a value may not be finite, or -1
    overflowing: Array  # (boxes, enclosed nodes): where a step's format may not hold its value


def lacks_a_rule(simulation: Simulation) -> tuple[Node, str] | None:
    """The first step that cannot be bounded, and what it does."""
    for node in (node for node in simulation.program.live if not node.constant):
        rule = simulation.table.rules.get(node.index)
        if isinstance(rule, Quantize) and not isinstance(rule, LookUp | Shifted):
            return node, f"scales its values to {rule.format.name}"
        if isinstance(rule, Accumulate) and rule.accumulator.unit:
            return node, "runs on a GPU's matrix unit"
        if node.primitive.has(Fact.OVERLAPS):
            return node, "adds up gradients that overlap"
        if node.primitive.elementwise and node.op not in intervals.RULES:
            return node, f"computes {node.op}"
    return None


class Encloser:
    """For one simulation, which must not lack a rule."""

    def __init__(self, simulation: Simulation) -> None:
        self._table, graph = simulation.table, simulation.table.graph
        self.steps, self._constants = Steps(simulation.program), _constants(simulation)
        softmaxes = {node.index: SoftmaxBounds.ending_in(graph, node) for node in graph.nodes}
        self._softmaxes = {index: x for index, x in softmaxes.items() if x}
        self._sources = curve_sources(self._table) | {
            i: x.source for i, x in self._softmaxes.items()
        }
        needed = {*simulation.program.results, *graph.outputs.values()}
        for node in reversed(graph.nodes):
            if node.index in needed and not node.constant:
                needed.update(self._args(node))
        self._nodes = [node for node in graph.nodes if node.index in needed and not node.constant]
        ends = (self._sources.keys() & needed) - self._softmaxes.keys()
        self._curves = curves_of(self._table, {i: self._sources[i] for i in ends}, self._constants)

    @property
    def enclosed(self) -> list[int]:
        """The nodes that vary and get a value."""
        return [node.index for node in self._nodes]

    @np.errstate(all="ignore")
    def enclose(self, boxes: Mapping[int, Interval]) -> Enclosure:
        values, unrounded = dict(self._constants), dict[int, Interval]()
        blocked = np.full(len(next(iter(boxes.values())).low), -1)
        overflowing = np.zeros((len(blocked), len(self._nodes)), bool)
        for place, node in enumerate(self._nodes):
            if node.op == "input":
                box, zeros = boxes[node.index], np.zeros(boxes[node.index].low.shape)
                values[node.index] = Enclosed(
                    Form(box, influence=zeros.copy()), Form(Interval.of(zeros)), box
                )
                continue
            operands = [values[arg] for arg in self._args(node)]
            y = self._unrounded(node, operands)
            overflowing[:, place] = (blocked < 0) & self._may_overflow(node, operands, y)
            if node.index not in self._curves and self._may_round(node):
                unrounded[node.index] = y.simulated
                result, own = rounded(
                    self._table, node, y.simulated, [x.simulated for x in operands]
                )
                y = Enclosed(
                    y.exact, Form.sum([y.error.itself()], own, result - y.exact.bounds), result
                )
            values[node.index] = y
            blocked[(blocked < 0) & _is_unbounded(node, operands, y)] = node.index
        for index in self._table.graph.outputs.values():
            error = values[index].error
            self.steps.tighten(error, EVERYWHERE)
            blocked[(blocked < 0) & _is_too_large(error.bounds, error)] = index
        return Enclosure(values, unrounded, blocked, overflowing)

    def _args(self, node: Node) -> Sequence[int]:
        return [self._sources[node.index]] if node.index in self._sources else node.args

    def _may_round(self, node: Node) -> bool:
        return node.index in self._table.rules or node.op == "noise" or not node.primitive.exact

    def _may_overflow(self, node: Node, operands: Sequence[Enclosed], y: Enclosed) -> Array:
        """By box."""
        if node.index in self._curves:
            return _in_any(self._curves[node.index].may_overflow(*operands))
        found = may_overflow(self._table, node, y.simulated)
        if node.index in self._softmaxes:
            found = found | self._softmaxes[node.index].may_overflow(self._table, *operands)
        return _in_any(found)

    def _unrounded(self, node: Node, operands: Sequence[Enclosed]) -> Enclosed:
        """But a curve's table has all its roundings."""
        if node.index in self._sources:
            self.steps.tighten(operands[0].error, EVERYWHERE)
            if node.index in self._softmaxes:
                return self._softmaxes[node.index].of(self._table, operands[0])
            return self._curves[node.index].of(operands[0])
        if node.op == "per" and node.index not in self._table.rules:  # it then divides exactly
            total, inverse, count = operands
            operands = (
                total,
                Enclosed(inverse.exact, Form(ZERO, is_constant=True), inverse.exact.bounds),
                count,
            )
        return self.steps.unrounded(node, operands)


def _is_unbounded(node: Node, operands: Sequence[Enclosed], y: Enclosed) -> Array:
    """By box."""
    parts = [y.rounded, y.exact.bounds, y.error.bounds, y.exact.ends, y.error.ends]
    found = _in_any(~np.isfinite(sum(part.width for part in parts)))
    if not node.primitive.keeps_sizes:
        for x in operands:
            found = found | _is_too_large(x.between, x.exact)
    return found


def _is_too_large(values: Interval, of: Form) -> Array:
    """By box. They may then stand for an infinity."""
    large = ~(values.size < LARGEST)
    return np.asarray(large.any()) if of.is_constant else _in_any(large)


def _in_any(marks: Array) -> Array:
    """Of each box's values."""
    return np.asarray(marks.any(tuple(range(1, marks.ndim))))


def _constants(simulation: Simulation) -> dict[int, Enclosed]:
    """Those that varying steps read. Their errors are known, from a reference in double-double."""
    graph, live = simulation.table.graph, simulation.program.live
    read = {arg for node in live if not node.constant for arg in node.args}
    results = {*simulation.program.results, *graph.outputs.values()}
    wanted = {index for index in read | results if graph.nodes[index].constant}
    steps = graph.ancestors(wanted)
    exact = evaluate(steps, DOUBLE_DOUBLE.step, {}, wanted)
    simulated = evaluate(steps, simulation.step_from(0), {}, wanted)

    def finite(values: Array) -> Array:
        return np.where(
            np.isinf(values.real), np.copysign(INFINITY, values.real, dtype=float), values
        )

    def point(values: Array) -> Form:
        return Form(Interval.of(values.real), is_constant=True)

    pairs = {i: (finite(np.asarray(exact[i])), finite(np.asarray(simulated[i]))) for i in wanted}
    return {
        i: Enclosed(point(x), point(deviation(s, x)), Interval.of(s.real))
        for i, (x, s) in pairs.items()
    }
