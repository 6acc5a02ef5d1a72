"""Traces an infinity or a NaN to the step that made it."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.hazards import Hazard
from nnprec.engine.evaluate import Values, evaluate
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation, Step
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.reference.rescue import underflowed

_RESTRICTED = frozenset({"log", "log1p", "sqrt", "pow"})  # undefined for some finite operands
_POLES = {"div": 0, "log": 0, "log1p": -1}  # of the last operand


class Births:
    """Watches a simulation. `found` has the step to blame for each value that is not finite."""

    def __init__(
        self,
        simulation: Simulation,
        truth: Callable[[int], Array],
        excused: Callable[[int, Array], Array],
    ) -> None:
        """`truth` gives the reference's values, and `excused` the elements that may be anything."""
        self._simulation, self._truth, self._excused = simulation, truth, excused
        self.found: dict[int, Hazard] = {}

    def constant(self, index: int) -> Array:
        value = self._simulation.constants(index)
        if index not in self.found and self._is_broken(index, value):
            self.found[index] = self._hazard(origin(self._simulation.table.graph, index), value, [])
        return value

    def watching(self, simulate: Step) -> Step:
        def step(node: Node, args: list[Array]) -> Array:
            value = simulate(node, args)
            if self._is_broken(node.index, value):
                inherited = (self.found[arg] for arg in node.args if arg in self.found)
                self.found[node.index] = next(inherited, None) or self._hazard(node, value, args)
            return value

        return step

    def _is_broken(self, index: int, value: Array) -> bool:
        return not (all_finite(value) or (np.isfinite(value) | self._excused(index, value)).all())

    def _hazard(self, node: Node, value: Array, args: list[Array]) -> Hazard:
        size = float(np.abs(self._truth(node.index).real).max())
        # Overflow can give NaN too: in a format with no infinity, or as inf - inf inside a sum.
        defined = node.op not in _RESTRICTED and all(map(all_finite, args)) and not np.isnan(size)
        if _at_pole(node, args) or (np.isnan(value).any() and not defined):
            whole_row = node.op == "sub" and (args[-1].real == -np.inf).any()
            return Hazard("invalid", node, -np.inf if whole_row else 0.0)
        return Hazard("overflow", node, size, too_large=True)


def birth_of_nonfinite(simulation: Simulation, excerpt: Excerpt, masked: set[int]) -> Hazard | None:
    """For what experiments cannot take away: float64's limits, or a fault of the reference too."""
    reference, trace = excerpt.reference, excerpt.trace
    simulate, live = simulation.step_from(excerpt.first), reference.program.live
    vanished: set[int] = set()
    at_pole: set[int] = set()

    def is_mask(index: int, value: Array) -> Array:
        meant = (trace(index).real == -np.inf) | (index in masked)
        return np.asarray((value.real == -np.inf) & meant)

    def step(node: Node, args: list[Array]) -> Array:
        value = simulate(node, args)
        if not node.constant and underflowed(node, value, [x.real for x in args]).any():
            vanished.add(node.index)
        if _at_pole(node, args):
            at_pole.add(node.index)
        return value

    births = Births(simulation, trace, is_mask)
    evaluate(live, births.watching(step), exact_inputs(excerpt.feed), (), births.constant)
    ends = [*reference.points.output_nodes, *(node.index for node in live)]
    birth = next((births.found[index] for index in ends if index in births.found), None)
    if birth is None or birth.node.index not in at_pole:
        return birth
    if limit := _rounded_to_limit(simulation, excerpt, birth.node):
        return limit
    # A zero that the reference does not have comes from an earlier underflow.
    if all_finite(trace(birth.node.index)):
        for earlier in reference.graph.ancestors(birth.node.args[-1:]):
            if earlier.index in vanished:
                return Hazard("underflow", earlier, 0.0)
    return birth


def _rounded_to_limit(simulation: Simulation, excerpt: Excerpt, pole: Node) -> Hazard | None:
    """The first step whose rounding leads to the pole, if it rounds to 1 or -1, as a tanh does."""
    simulator = simulation.simulator.starting_at(excerpt.first)
    steps = simulation.steps_between((), [pole.index])
    rounding = [node for node in steps if node.index in simulator.rules]

    def rounded_up_to(last: int) -> Values[Array]:
        def step(node: Node, args: list[Array]) -> Array:
            return (simulator.step if node.index <= last else simulator.unrounded)(node, args)

        feed = exact_inputs(excerpt.feed)
        return evaluate(steps, step, feed, (last, pole.index), simulation.constants)

    sound = np.isfinite(rounded_up_to(-1)[pole.index])

    def breaks(node: Node) -> bool:
        return not np.isfinite(rounded_up_to(node.index)[pole.index][sound]).all()

    if (first := bisect_left(rounding, True, key=breaks)) == len(rounding):
        return None
    node = rounding[first]
    value = rounded_up_to(node.index)[node.index].real
    # From either side: in a sigmoid, it is 1 + exp(-x) that rounds first.
    limits = value[(np.abs(value) == 1) & (np.abs(excerpt.trace(node.index).real) != 1)]
    return Hazard("saturation", node, float(limits.max()), pole=pole) if limits.size else None


def _at_pole(node: Node, args: list[Array]) -> bool:
    """Whether a step divides by zero, or takes its logarithm."""
    if node.op == "pow" and args:
        return bool(((args[0].real == 0) & (args[1].real < 0)).any())
    return node.op in _POLES and any((x.real == _POLES[node.op]).any() for x in args[-1:])
