"""Where an output's NaN or infinity is born, and what led there."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.intervention import Excerpt, Intervention, keeping_only
from nnprec.diagnose.ranges import NonFiniteOrigins, is_at_pole
from nnprec.diagnose.search import Search
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.reference.rescue import underflowed


def origin_of_nonfinite(excerpt: Excerpt) -> Hazard | None:
    """For what no repair takes away: a pole, float64's limits, or a fault of the reference too."""
    figures, trace = excerpt.figures, excerpt.trace
    vanished: set[int] = set()
    at_pole: set[int] = set()

    def step(node: Node, args: list[Array]) -> Array:
        value = excerpt.simulator.step(node, args)
        if not node.constant and underflowed(node, value, [x.real for x in args]).any():
            vanished.add(node.index)
        if is_at_pole(node, args):
            at_pole.add(node.index)
        return value

    origins = NonFiniteOrigins(figures.simulation, trace, partial(_is_mask, excerpt))
    excerpt.run(Intervention(figures.simulation, origins.watching(step), origins.constant))
    ends = [
        *figures.reference.points.output_nodes,
        *(x.index for x in figures.reference.program.live),
    ]
    origin = next((origins.found[index] for index in ends if index in origins.found), None)
    if origin is None or origin.node.index not in at_pole:
        return origin
    if limit := _rounded_to_one(excerpt, origin.node):
        return limit
    # A zero that the reference does not have comes from an earlier underflow.
    if all_finite(trace(origin.node.index)):
        for earlier in figures.reference.graph.ancestors(origin.node.args[-1:]):
            if earlier.index in vanished:
                return Hazard("underflow", earlier)
    return origin


def _rounded_to_one(excerpt: Excerpt, pole: Node) -> Hazard | None:
    """The first step whose rounding leads to the pole, if it rounds to 1 or -1, as a tanh does."""
    simulation = excerpt.figures.simulation
    steps = simulation.steps_between((), [pole.index])
    roundings = [node.index for node in steps if node.index in simulation.table.rules]

    def value(index: int, kept: Collection[int]) -> Array:
        return excerpt.run(keeping_only(simulation, kept, roundings), [index])[index].real

    sound = np.isfinite(value(pole.index, ()))
    search = Search[int](lambda kept: not np.isfinite(value(pole.index, kept)[sound]).all())
    if not search.suffices(frozenset(roundings)):
        return None
    first = search.tipping_point(roundings)
    rounded = value(first, roundings)
    # From either side: in a sigmoid, it is 1 + exp(-x) that rounds first.
    ones = rounded[(np.abs(rounded) == 1) & (np.abs(excerpt.trace(first).real) != 1)]
    if not ones.size:
        return None
    return Hazard("saturation", simulation.table.graph.nodes[first], float(ones.max()), pole=pole)


def first_origin(excerpt: Excerpt, change: Intervention) -> Hazard | None:
    """Of the first output that is not finite."""
    origins = NonFiniteOrigins(change.simulation, excerpt.trace, partial(_is_mask, excerpt))
    watching = origins.watching(change.step or excerpt.simulator.step)
    outputs = sorted(excerpt.figures.reference.points.output_nodes)
    excerpt.run(replace(change, step=watching), outputs)
    return next((origins.found[index] for index in outputs if index in origins.found), None)


def faults_of_the_formula(excerpt: Excerpt) -> list[Hazard]:
    """The steps that leave an output NaN or infinite in exact arithmetic too.

    One may hide another, so each is mended in turn, wherever its line of code runs, until every
    output is finite.
    """
    reference, simulation = excerpt.figures.reference, excerpt.figures.simulation
    if all(all_finite(excerpt.judged[i].reference) for i in reference.points.output_nodes):
        return []
    faults, mended = list[Hazard](), set[str]()

    def place(node: Node) -> str:
        layer = reference.graph.layers[node.layer]
        return layer.line or layer.name

    def step(node: Node, args: list[Array]) -> Array:
        value = excerpt.simulator.unrounded(node, args)
        return np.where(np.isfinite(value), value, 0.0) if place(node) in mended else value

    constants: Callable[[int], Array] = reference.runner.constant
    while fault := first_origin(excerpt, Intervention(simulation, step, constants)):
        faults.append(replace(fault, code="invalid", too_large=False, in_reference=True))
        mended.add(place(fault.node))
    return faults


def _is_mask(excerpt: Excerpt, index: int, value: Array) -> Array:
    meant = (excerpt.trace(index).real == -np.inf) | (index in excerpt.figures.measurement.masked)
    return np.asarray((value.real == -np.inf) & meant)
