"""Traces an infinity or a NaN to the step that made it.

Experiments cannot take away float64's own limits, nor a fault that the reference shares.
"""

import numpy as np

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.hazards import Hazard
from nnprec.engine.evaluate import evaluate
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.reference.rescue import underflowed


def birth_of_nonfinite(simulation: Simulation, excerpt: Excerpt, masked: set[int]) -> Hazard | None:
    reference, trace, nodes = excerpt.reference, excerpt.trace, excerpt.reference.graph.nodes
    simulate, live = simulation.step_from(excerpt.first), reference.program.live
    births: dict[int, Hazard] = {}  # for each broken value, the step to blame
    vanished: set[int] = set()

    def is_broken(index: int, value: Array) -> bool:
        if all_finite(value):
            return False
        mask = (value.real == -np.inf) & ((trace(index).real == -np.inf) | (index in masked))
        return bool((~np.isfinite(value) & ~mask).any())

    def born(node: Node, value: Array, args: list[Array]) -> Hazard:
        truth = trace(node.index).real
        at_zero = node.op in ("div", "log") and (args[-1] == 0).any()
        if at_zero and np.isfinite(truth).all():
            for earlier in reference.graph.ancestors(node.args[-1:]):
                if earlier.index in vanished:
                    return Hazard("underflow", earlier, 0.0)
        if at_zero or np.isnan(value).any():
            whole_row = node.op == "sub" and (args[-1] == -np.inf).any()
            return Hazard("invalid", node, -np.inf if whole_row else 0.0)
        return Hazard("overflow", node, float(np.abs(truth).max()), too_large=True)

    def constant(index: int) -> Array:
        if is_broken(index, value := simulation.constants(index)):
            births.setdefault(index, born(nodes[index], value, []))
        return value

    def step(node: Node, args: list[Array]) -> Array:
        value, reals = simulate(node, args), [x.real for x in args]
        if not node.constant and underflowed(node, value, reals).any():
            vanished.add(node.index)
        if is_broken(node.index, value):
            inherited = (births[arg] for arg in node.args if arg in births)
            births[node.index] = next(inherited, None) or born(node, value, reals)
        return value

    evaluate(live, step, exact_inputs(excerpt.feed), (), constant)
    ends = [*reference.output_nodes, *(node.index for node in live)]
    return next((births[index] for index in ends if index in births), None)
