"""Finds the causes of one sample's error by experiment: which hazards, left in, do the damage?"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.diagnose.births import birth_of_nonfinite
from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.repairs import (
    Magnifiers,
    Unlimited,
    mend_stagnation,
    range_hazard,
    relative_matters,
)
from nnprec.diagnose.stalls import find_stall
from nnprec.engine.constants import Constants
from nnprec.engine.evaluate import evaluate
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulator, Step
from nnprec.graph.nodes import Node, Trait
from nnprec.graph.primitives import COMPARISONS, STAIRCASES
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Accumulate
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import Severity

_WARNING, _ERROR = 0.5, 1.0  # digits beyond ordinary rounding
_ORDINARY_LOSS = 10  # in roundings: what any network may lose to sums and differences
_SEVERE_FACTOR = 30
_RUINED = 0.3  # relative error
_ZEROED = 0.9
_MOST_TRIED = 6


@dataclass(frozen=True)
class Cause:
    hazard: Hazard
    severity: Severity
    sample: int
    error: float  # the sample's relative error at the output, from this cause
    ordinary: float  # and what it would be without any hazard
    others: int = 0  # later layers with a hazard of the same kind
    harm: float = 0.0  # the sample's error from all causes together


class Laboratory:
    """What the experiments on one precision share."""

    def __init__(self, figures: RunFigures) -> None:
        self.figures = figures
        self.reference = reference = figures.reference
        self.simulation, self.unit = figures.simulation, figures.simulation.unit_error
        self.masked = masked = figures.measurement.masked
        exempt = relative_matters(reference.program) | masked
        self.typical_peaks = {
            i: x for i, x in reference.pilot.typical_peaks.items() if i not in exempt
        }
        self.decisions = [
            node.index
            for node in reference.program.live
            if node.op in COMPARISONS | STAIRCASES
            and Trait.SEAMLESS not in node.traits
            and not all(reference.graph.nodes[arg].integer for arg in node.args)
        ]

    @cached_property
    def constant_hazards(self) -> list[Hazard]:
        found: list[Hazard] = []
        step = _watching(self.simulation.simulator, found)
        evaluate(self.reference.program.constants, step, {}, keep=())
        return found

    @cached_property
    def _unlimited_constants(self) -> Constants:
        unlimited = Unlimited(self.simulation.simulator)
        return Constants(self.reference.program, unlimited.constant_step, unlimited.method)

    def constants(self, left_in: Collection[int]) -> Callable[[int], Array]:
        """Without limits of range, but for those `left_in` and all that follow from them."""
        spoiled = set(left_in) & self.reference.program.frozen
        for node in self.reference.program.constants if spoiled else ():
            if not spoiled.isdisjoint(node.args):
                spoiled.add(node.index)
        actual, unlimited = self.simulation.constants, self._unlimited_constants
        return lambda index: (actual if index in spoiled else unlimited)(index)


def _watching(simulator: Simulator, found: list[Hazard]) -> Step:
    """The simulation's step, which also notes where the limits of a format change a result."""
    unlimited = Unlimited(simulator)

    def step(node: Node, args: list[Array]) -> Array:
        value, rule = simulator.constant_step(node, args), simulator.rules.get(node.index)
        hazard = rule and range_hazard(node, rule, value, unlimited.constant_step(node, args))
        if hazard:
            found.append(hazard)
        return value

    return step


class Experiment:
    def __init__(self, laboratory: Laboratory, sample: int) -> None:
        self.laboratory, self.sample = laboratory, sample
        self.reference = reference = laboratory.reference
        self.evaluation, self._row = divmod(sample, reference.graph.rows)
        self.excerpt = Excerpt(laboratory.figures, [self.evaluation])
        self.feed, self.trace = self.excerpt.feed, self.excerpt.trace
        self.simulator = laboratory.simulation.simulator.starting_at(self.evaluation)
        self._magnifiers = Magnifiers(self.trace, laboratory.typical_peaks)
        self._stall = stall = find_stall(laboratory.simulation, self.feed, self.evaluation)
        self._mended = {stall.hazard.node.index: stall.hazard} if stall else {}
        self.error = self.error_of(
            laboratory.simulation.run(self.feed, self.evaluation, reference.points.output_nodes)
        )

    def causes(self) -> list[Cause]:
        laboratory, decisions = self.laboratory, self.laboratory.decisions
        repaired = self.error_with(dictated=decisions)
        mended = list(self._mended.values())
        ordinary = max(repaired, laboratory.unit)
        ruined = self.error > _RUINED
        if not ruined and _cost(self.error, ordinary) < _WARNING:
            return []
        outputs = (
            sum(point.size for point in self.reference.points.outputs) / self.reference.graph.rows
        )
        if outputs < FEW_VALUES and math.isfinite(ordinary):
            ordinary = max(ordinary, self._usual_error())
        hazards = list(laboratory.constant_hazards)
        flipped = self._watch(hazards)
        # An overflow may do its harm through a decision, so decisions run free beside it.
        free = ordinary
        if flipped and hazards:
            free = max(min(self.error_with(), self.error), ordinary)
        hazards.sort(key=lambda hazard: hazard.node.index)
        kinds = dict.fromkeys((hazard.code, hazard.too_large) for hazard in hazards)
        groups = ([h for h in hazards if (h.code, h.too_large) == kind] for kind in kinds)
        found = [self._first_to_harm(group, free) for group in groups]
        mended.sort(key=lambda hazard: (hazard.code != "stagnation", -hazard.size))
        found += [self._alone(hazard, ordinary) for hazard in mended[:_MOST_TRIED]]
        if flipped:
            found.append(self._first_to_flip({hazard.node.index for hazard in mended}, ordinary))
        causes = [cause for cause in found if cause]
        unexplained = ruined and all(cause.severity != "error" for cause in causes)
        if unexplained and (math.isinf(self.error) or repaired > _RUINED):
            birth = birth_of_nonfinite(laboratory.simulation, self.excerpt, laboratory.masked)
            causes += [Cause(birth, "error", self.sample, self.error, math.inf)] if birth else []
        alone = len(causes) == 1
        return [replace(x, error=self.error if alone else x.error, harm=self.error) for x in causes]

    def error_of(self, values: Mapping[int, Array]) -> float:
        return float(self.excerpt.sample_errors(values)[self._row])

    def error_with(
        self,
        left_in: Collection[int] = (),
        dictated: Collection[int] = (),
        unmended: Collection[int] = (),
        simulator: Simulator | None = None,
    ) -> float:
        """The sample's error when all hazards are repaired but the limits of range `left_in`.

        The `dictated` decisions fall as in the reference, and `unmended` steps still stagnate or
        magnify errors.
        """
        unlimited = Unlimited(simulator or self.simulator)
        left_in, dictated, stall = set(left_in), set(dictated), self._stall
        exact = stall.nodes if stall and stall.hazard.node.index not in unmended else frozenset()

        def step(node: Node, args: list[Array]) -> Array:
            if node.index in dictated:
                return np.asarray(self.trace(node.index).real)
            if node.index in left_in:
                return self.simulator.step(node, args)
            if node.index in exact:
                return self.simulator.unrounded(node, args)
            value = unlimited.step(node, args)
            if node.index in unmended or (stall and node.index in stall.nodes):
                return value
            value, hazard = mend_stagnation(unlimited.wide, node, args, value)
            if not hazard:
                value, hazard = self._magnifiers.mend(node, value)
            if hazard:
                self._mended.setdefault(node.index, hazard)
            return value

        return self.error_of(self._run(step, self.laboratory.constants(left_in)))

    def _run(self, step: Step, constants: Callable[[int], Array]) -> Mapping[int, Array]:
        steps, outputs = self.reference.program.live, self.reference.points.output_nodes
        return evaluate(steps, step, exact_inputs(self.feed), outputs, constants)

    def _watch(self, hazards: list[Hazard]) -> bool:
        """Notes where a format's limits change a result. Does some decision flip?"""
        watching, decisions = _watching(self.simulator, hazards), set(self.laboratory.decisions)
        flips = []

        def step(node: Node, args: list[Array]) -> Array:
            value = watching(node, args)
            if node.index in decisions:
                flips.append((value != self.trace(node.index).real).any())
            return value

        self._run(step, self.laboratory.simulation.constants)
        return any(flips)

    def _usual_error(self) -> float:
        """A few values may have been lucky; other ways for the roundings to fall show it."""
        rules = {
            index: rule
            if isinstance(rule, Accumulate)
            else replace(rule, rounding=replace(rule.rounding, mode="stochastic"))
            for index, rule in self.simulator.rules.items()
        }
        decisions = self.laboratory.decisions
        errors = [self.error_with((), decisions, (), Simulator(rules, seed)) for seed in range(4)]
        return math.hypot(*errors) / 2

    def _first_to_harm(self, hazards: list[Hazard], ordinary: float) -> Cause | None:
        nodes = [hazard.node.index for hazard in hazards]

        def cost(count: int) -> tuple[float, float]:
            """In a coarse format, an output of zeros is not a whole digit worse than any other."""
            error = self.error_with(nodes[:count])
            wiped = hazards[0].too_large and error > _ZEROED and error > 1.3 * ordinary
            return max(_cost(error, ordinary), _ERROR * wiped), error

        total, error = cost(len(nodes))
        if total < _WARNING:
            return None
        level = _ERROR if total >= _ERROR else _WARNING
        first = bisect_left(range(1, len(nodes)), True, key=lambda count: cost(count)[0] >= level)
        others = len({hazard.node.layer for hazard in hazards[first:]}) - 1
        severity: Severity = "error" if level == _ERROR else "warning"
        return Cause(hazards[first], severity, self.sample, error, ordinary, others)

    def _first_to_flip(self, unmended: set[int], ordinary: float) -> Cause | None:
        decisions = self.laboratory.decisions
        ordinary = max(self.error_with((), decisions, unmended), ordinary)

        def cost(free: int) -> float:
            return _cost(min(self.error_with((), decisions[free:], unmended), self.error), ordinary)

        if (total := cost(len(decisions))) < _WARNING:
            return None
        level = _ERROR if total >= _ERROR else _WARNING
        first = bisect_left(range(1, len(decisions)), True, key=lambda free: cost(free) >= level)
        hazard = Hazard("decision_flip", self.reference.graph.nodes[decisions[first]], 0.0)
        severity: Severity = "error" if level == _ERROR else "warning"
        return Cause(hazard, severity, self.sample, self.error, ordinary)

    def _alone(self, hazard: Hazard, ordinary: float) -> Cause | None:
        error = self.error_with((), self.laboratory.decisions, [hazard.node.index])
        magnified = hazard.code != "stagnation"
        floor = _ORDINARY_LOSS * self.laboratory.unit if magnified else 0.0
        cost = _cost(min(error, self.error), max(ordinary, floor))
        if cost < _WARNING:
            return None
        severe = cost >= _ERROR and not (magnified and hazard.size < _SEVERE_FACTOR)
        return Cause(hazard, "error" if severe else "warning", self.sample, error, ordinary)


def _cost(error: float, ordinary: float) -> float:
    """In digits."""
    return math.log10(error / ordinary) if error > ordinary else 0.0
