"""Finds running totals that a loop builds one step at a time, and whose steps round away.

A sum that one kernel adds up is a single node, which `repairs.mend_stagnation` looks into. An
average, an integrator or `total = total + x` is a chain of nodes, each changing its operand little.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.engine.evaluate import evaluate
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import IDENTITIES, MOVEMENT
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.numerics.norms import norms
from nnprec.precision.rules import Round

_UPDATES = frozenset({"add", "sub", "mul", "div"})
_CARRIERS = frozenset({*IDENTITIES, *MOVEMENT, "select"})
_FEWEST_STEPS = 10  # each loses at most one rounding's worth, so fewer cannot cost a digit


@dataclass(frozen=True)
class Stall:
    hazard: Hazard  # at the first step that rounds away. Its size is the part of them that do.
    nodes: frozenset[int]  # every rounding of the totals


@dataclass
class _Total:
    """Errors are squared norms."""

    steps: int = 0
    nodes: list[int] = field(default_factory=list)
    error: float = 0.0
    lost: dict[Node, float] = field(default_factory=dict)  # where the total stayed as it was
    counts: dict[Format, Array] = field(default_factory=dict)  # of values lost, and of all

    @property
    def stalls(self) -> bool:
        """As for a kernel's sum: what rounds away is at least half of the error's norm."""
        return self.steps >= _FEWEST_STEPS and self.error / 4 < sum(self.lost.values()) < np.inf


@dataclass(frozen=True)
class _Link:
    """A value's place in a chain, and what the total was when each format last held it."""

    total: _Total
    steps: int
    held: Mapping[Format, Array]


def find_stall(simulation: Simulation, feed: Mapping[int, Array], first: int) -> Stall | None:
    """All such totals together, since many may each do a small part of the harm."""
    simulator, totals = simulation.simulator.starting_at(first), list[_Total]()
    Linked = tuple[Array, _Link | None]

    def step(node: Node, operands: list[Linked]) -> Linked:
        args = [value for value, _ in operands]
        value, rule = simulator.step(node, args), simulator.rules.get(node.index)
        link = None
        if node.op in _CARRIERS:
            links = (link for _, link in operands if link)
            link = max(links, key=lambda link: link.steps, default=None)
        elif node.op in _UPDATES and not node.integer:
            for operand, earlier in operands:
                if _is_near(value, operand):
                    if earlier is None:
                        totals.append(_Total())
                    link = earlier or _Link(totals[-1], 0, {})
                    link = replace(link, steps=link.steps + 1)
                    link.total.steps = max(link.total.steps, link.steps)
                    break
        if link and isinstance(rule, Round) and rule.rounding.mode != "stochastic":
            error = (simulator.unrounded(node, args) - value).real
            link = _rounded(link, node, rule.rounding.format, value, error)
        return value, link

    given: dict[int, Linked] = {i: (x, None) for i, x in exact_inputs(feed).items()}
    evaluate(simulation.program.live, step, given, (), lambda i: (simulation.constants(i), None))
    stalled = [total for total in totals if total.stalls]
    if not stalled:
        return None
    worst = max(stalled, key=lambda total: sum(total.lost.values()))
    node = next(x for x, lost in worst.lost.items() if lost >= SMALL * max(worst.lost.values()))
    lost, count = worst.counts[simulator.rules[node.index].rounding.format]
    nodes = frozenset(index for total in stalled for index in total.nodes)
    return Stall(Hazard("stagnation", node, float(lost / count)), nodes)


def _is_near(value: Array, operand: Array) -> bool:
    if np.shape(operand) != np.shape(value):
        return False
    return bool(norms((value - operand).real)[0] < SMALL * norms(operand.real)[0])


def _rounded(link: _Link, node: Node, format: Format, value: Array, error: Array) -> _Link:
    """Notes a rounding of the total in its record."""
    total, before = link.total, link.held.get(format)
    total.nodes.append(node.index)
    total.error += float(norms(error)[0] ** 2)
    if before is not None and np.shape(before) == np.shape(value) and error.any():
        lost = (value == before) & (error != 0)
        total.lost[node] = float(norms(np.where(lost, error, 0.0))[0] ** 2)
        total.counts[format] = total.counts.get(format, 0) + np.array([lost.sum(), lost.size])
    return replace(link, held={**link.held, format: value})
