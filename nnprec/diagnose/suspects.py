"""The experiment that finds causes: one sample, with every hazard repaired but a chosen few.

Formats keep their digits and lose their limits, no sum stagnates, no step magnifies errors, and
each decision falls as in the reference. What remains is ordinary rounding.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import (
    Hazard,
    Magnifiers,
    Repair,
    Repaired,
    find_stall,
    relative_matters,
    repair_pole,
    repair_saturation,
    repair_stagnation,
    repair_stored_sum,
)
from nnprec.diagnose.intervention import Excerpt, Intervention
from nnprec.diagnose.ranges import Unlimited
from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulator
from nnprec.graph.nodes import Node, Trait
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Accumulate
from nnprec.results import Severity

CLEARLY = 1.3  # times an error, for another to be over it
_DRAWS = 4  # of the roundings, for a sample of a few values


class Harmed(NamedTuple):
    """One output, with its relative errors."""

    position: int
    error: float
    ordinary: float


@dataclass(frozen=True)
class Cause:
    """Errors are one sample's, relative, in the worst of the outputs."""

    hazard: Hazard
    severity: Severity
    sample: int
    error: float  # from this cause
    ordinary: float  # without it
    total: float  # from all causes together
    others: int = 0  # later layers with a hazard of the same kind
    outputs: Sequence[Harmed] = ()  # of a training step, the worst first


class Shared:
    """What is the same for every sample."""

    def __init__(self, figures: RunFigures) -> None:
        self._figures, self._program = figures, figures.reference.program

    @cached_property
    def typical_peaks(self) -> dict[int, float]:
        exempt = relative_matters(self._program) | self._figures.measurement.masked
        return {
            i: x for i, x in self._figures.reference.pilot.typical_peaks.items() if i not in exempt
        }

    @cached_property
    def decisions(self) -> dict[int, Hazard]:
        nodes = self._program.graph.nodes
        return {
            node.index: Hazard("decision_flip", node)
            for node in self._program.live
            if node.primitive.decides
            and Trait.SEAMLESS not in node.traits
            and not all(nodes[arg].integer for arg in node.args)
        }

    @cached_property
    def constant_hazards(self) -> list[Hazard]:
        found: list[Hazard] = []
        evaluate(self._program.constants, self._unlimited.watching(found), {}, keep=())
        return found

    def constants(self, limited: Collection[int]) -> Callable[[int], Array]:
        """Without limits of range, but for the `limited` ones and all that follow from them."""
        spoiled = self._program.frozen.intersection(limited)
        if not spoiled:
            return self._unlimited_constants
        for node in self._program.constants:
            if not spoiled.isdisjoint(node.args):
                spoiled.add(node.index)
        actual, unlimited = self._figures.simulation.constants, self._unlimited_constants
        return lambda index: (actual if index in spoiled else unlimited)(index)

    @cached_property
    def _unlimited(self) -> Unlimited:
        return Unlimited(self._figures.simulation.simulator)

    @cached_property
    def _unlimited_constants(self) -> Constants:
        return Constants(self._program, self._unlimited.constant_step, self._unlimited.method)


class Suspects:
    """One sample's hazards, and its errors with any of them left in."""

    def __init__(self, shared: Shared, excerpt: Excerpt, sample: int) -> None:
        self.excerpt, self.sample, self._shared = excerpt, sample, shared
        self._simulation = excerpt.figures.simulation
        self._unlimited = Unlimited(excerpt.simulator)
        self._magnifiers = Magnifiers(excerpt, shared.typical_peaks)
        self._stall = stall = find_stall(excerpt)
        # By node: the hazards that the repairs have come upon so far.
        self.repaired = {stall.hazard.node.index: stall.hazard} if stall else {}
        self._known: dict[frozenset[Hazard], Array] = {}
        self.totals = self._errors(excerpt.unchanged)  # by output, with nothing repaired
        self.total = float(self.totals.max())

    def errors_with(self, left_in: Collection[Hazard]) -> Array:
        """By output."""
        if (key := frozenset(left_in)) not in self._known:
            self._known[key] = self._errors(self.leaving_in(key))
        return self._known[key]

    def error_with(self, left_in: Collection[Hazard]) -> float:
        return float(self.errors_with(left_in).max())

    def leaving_in(self, left_in: Collection[Hazard]) -> Intervention:
        return self._repairing_all_but(left_in, self._unlimited)

    def error_by_chance(self) -> float:
        """A few values may have been lucky. This is the RMS over other ways for them to round."""
        rules = dict(self._simulation.table.rules)
        for index, rule in rules.items():
            if not isinstance(rule, Accumulate):
                rules[index] = replace(rule, rounding=replace(rule.rounding, mode="stochastic"))
        draws = (Unlimited(Simulator(rules, seed)) for seed in range(_DRAWS))
        errors = [self._errors(self._repairing_all_but((), each)).max() for each in draws]
        return math.hypot(*errors) / math.sqrt(_DRAWS)

    def watch(self) -> tuple[list[list[Hazard]], list[Hazard]]:
        """The limits of range that change a result, by kind; and the decisions, if any flips."""
        hazards, decisions = [*self._shared.constant_hazards], self._shared.decisions
        watching, flips = self._unlimited.watching(hazards), []

        def step(node: Node, args: list[Array]) -> Array:
            value = watching(node, args)
            if node.index in decisions:
                flips.append((value != self.excerpt.truth(node).real).any())
            return value

        self.excerpt.run(Intervention(self._simulation, step))
        kinds: dict[tuple[str, bool], list[Hazard]] = {}
        for hazard in sorted(hazards, key=lambda hazard: hazard.node.index):
            kinds.setdefault((hazard.code, hazard.too_large), []).append(hazard)
        return [*kinds.values()], [*decisions.values()] if any(flips) else []

    def _errors(self, change: Intervention) -> Array:
        row = self.sample % self._simulation.table.graph.rows
        return self.excerpt.output_errors(change)[:, row]

    def _repairing_all_but(self, left_in: Collection[Hazard], unlimited: Unlimited) -> Intervention:
        repairs = self._repairs(unlimited, beside_hazards=bool(left_in))
        actual, decisions = self.excerpt.simulator, self._shared.decisions
        left = {hazard.node.index for hazard in left_in}
        # One sigmoid may both underflow and round to 1, and each is left in without the other.
        at_one = {hazard for hazard in self.repaired.values() if hazard.code == "saturation"}
        unsaturated = {hazard.node.index for hazard in at_one.difference(left_in)}
        limited = {x.node.index for x in left_in if x.is_of_range and x not in at_one}
        totals = self._stall.nodes if self._stall else frozenset()
        stalls = any(hazard.is_stall for hazard in left_in)

        def step(node: Node, args: list[Array]) -> Array:
            if node.index in limited:
                value = actual.step(node, args)
                if node.index in unsaturated and (
                    kept := repair_saturation(actual, node, args, value)
                ):
                    return kept.value
                return value
            if node.index in totals:
                return unlimited.step(node, args) if stalls else actual.unrounded(node, args)
            if node.index in left:
                return unlimited.step(node, args)
            if node.index in decisions:
                return np.asarray(self.excerpt.truth(node).real)
            value = unlimited.step(node, args)
            for repair in repairs:
                if repaired := repair(node, args, value):
                    self.repaired.setdefault(node.index, repaired.hazard)
                    return repaired.value
            return value

        return Intervention(self._simulation, step, self._shared.constants(limited))

    def _repairs(self, unlimited: Unlimited, beside_hazards: bool) -> list[Repair]:
        def pole(node: Node, args: list[Array], value: Array) -> Repaired | None:
            """One that shows only beside hazards that were left in is their doing."""
            known = self.repaired.get(node.index)
            if beside_hazards and not (known and known.code == "invalid"):
                return None
            return repair_pole(self.excerpt.trace, node, args, value)

        wide = unlimited.wide
        usual: list[Repair] = [partial(repair_stagnation, wide), self._magnifiers.repair]
        if not self.excerpt.figures.is_step:
            return usual
        return [pole, partial(repair_stored_sum, wide), *usual, partial(repair_saturation, wide)]
