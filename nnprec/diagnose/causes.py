"""Finds the causes of the worst samples' errors: which hazards, left in, do the damage?

A sample is simulated with every hazard repaired. Formats keep their digits and lose their limits,
no sum stagnates, no step magnifies errors, and each decision falls as in the reference. What
remains is ordinary rounding. Suspects are then put back, a kind at a time.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import (
    Hazard,
    Magnifiers,
    Repair,
    find_stall,
    relative_matters,
    repair_stagnation,
)
from nnprec.diagnose.intervention import Excerpt, Intervention, keeping_only
from nnprec.diagnose.ranges import NonFiniteOrigins, Unlimited, fixed_format, is_at_pole
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import DIGIT, ERROR, WARNING, digits_lost, is_harmed, severity_rank
from nnprec.engine.constants import Constants
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulator
from nnprec.graph.nodes import Node, Trait
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.precision.rules import Accumulate
from nnprec.reference.rescue import underflowed
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import Severity

_MOST_SAMPLES = 4  # of the worst
_MOST_ALONE = 6  # steps that stagnate or magnify, each of which takes a run
_DRAWS = 4  # of the roundings, for a sample of a few values
_RUINED = 10**-WARNING  # a relative error that leaves under half a digit
# In a coarse format, an output of zeros is not a whole digit worse than any other. So an overflow
# is also an error if it leaves a relative error of nearly 1, which is clearly over the ordinary.
_WIPED_OUT, _CLEARLY = 0.9, 1.3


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


def find_causes(figures: RunFigures) -> list[Cause]:
    """The costliest of each kind in each layer, errors first."""
    samples, shared = _suspect_samples(figures), _Shared(figures)
    figures.reference.executor.announce("Finding causes")
    causes: list[Cause] = []
    for sample in samples:
        with Excerpt(figures, [sample // figures.reference.graph.rows]) as excerpt:
            causes += _Sample(shared, excerpt, sample).causes()
    costliest: dict[tuple[str, int | None], Cause] = {}
    for cause in sorted(causes, key=lambda x: (severity_rank(x.severity), -x.total)):
        # A loop stalls at another step in each sample, for the one reason.
        layer = None if cause.hazard.is_stall else cause.hazard.node.layer
        costliest.setdefault((cause.hazard.code, layer), _with_peak(figures, cause))
    return sorted(
        costliest.values(), key=lambda x: (severity_rank(x.severity), x.hazard.node.index)
    )


def _suspect_samples(figures: RunFigures) -> list[int]:
    """The worst, and the worst in which each limit is passed, if they can be harmed at all."""
    reference, unit = figures.reference, figures.simulation.unit_error
    # A run that was only to be predicted is simulated only if it is plainly wrong.
    usual, most = (unit, _RUINED) if figures.errors else (DIGIT * unit, _WIPED_OUT)
    worst, offenders = (
        [sample for error, sample in pairs if error > most or is_harmed(error, usual)]
        for pairs in (figures.worst_samples()[:_MOST_SAMPLES], figures.offenders())
    )
    count = affordable(Allowance.CAUSES, reference.program.work, _MOST_SAMPLES, 1)
    chosen = [*dict.fromkeys([*worst[:count], *offenders])]
    reference.shortcuts.note(Allowance.CAUSES, len(chosen), len({*worst, *chosen}))
    return chosen


def _with_peak(figures: RunFigures, cause: Cause) -> Cause:
    """Users size a fixed-point format by a hazard's size, so it is the largest of all samples."""
    hazard, table = cause.hazard, figures.simulation.table
    if hazard.negative or not (hazard.too_large and fixed_format(table, hazard.node)):
        return cause
    peak = figures.measurement.peaks.get(hazard.node.index, 0.0)
    return replace(cause, hazard=replace(hazard, size=max(hazard.size, peak)))


class _Shared:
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


class _Sample:
    def __init__(self, shared: _Shared, excerpt: Excerpt, sample: int) -> None:
        self._shared, self._excerpt, self._sample = shared, excerpt, sample
        self._simulation, self._reference = excerpt.figures.simulation, excerpt.figures.reference
        self._unlimited = Unlimited(excerpt.simulator)
        self._magnifiers = Magnifiers(excerpt.trace, shared.typical_peaks)
        self._stall = stall = find_stall(excerpt)
        self._repaired = {stall.hazard.node.index: stall.hazard} if stall else {}
        self._errors: dict[frozenset[Hazard], float] = {}
        self._total = self._error(excerpt.unchanged)

    def causes(self) -> list[Cause]:
        total, unit = self._total, self._simulation.unit_error
        without_any = self._error_with(())
        repaired = sorted(self._repaired.values(), key=lambda x: (x.code != "stagnation", -x.size))
        ordinary = max(without_any, unit)
        if total <= _RUINED and not is_harmed(total, ordinary):
            return []
        values = sum(point.width for point in self._reference.points.outputs)
        if values < FEW_VALUES and math.isfinite(ordinary):
            ordinary = max(ordinary, self._error_by_chance())

        limits, decisions = self._watch()
        # An overflow may do its harm through a decision, and a decision flips by errors that grew.
        found = [self._cause_among(kind, ordinary, beside=decisions) for kind in limits]
        found += [self._cause_among([hazard], ordinary) for hazard in repaired[:_MOST_ALONE]]
        if decisions:
            found.append(self._cause_among(decisions, ordinary, beside=repaired))
        causes = [cause for cause in found if cause]

        beyond_repair = math.isinf(total) or min(total, without_any) > _RUINED
        unexplained = beyond_repair and all(cause.severity != "error" for cause in causes)
        if unexplained and (origin := _origin_of_nonfinite(self._excerpt)):
            causes.append(Cause(origin, "error", self._sample, total, math.inf, total))
        return [replace(causes[0], error=total)] if len(causes) == 1 else causes

    def _cause_among(
        self, suspects: Sequence[Hazard], ordinary: float, beside: Sequence[Hazard] = ()
    ) -> Cause | None:
        """The suspect at which their harm first becomes as severe as that of them all."""
        if beside:
            ordinary = max(ordinary, min(self._error_with(beside), self._total))
        kind = suspects[0]
        # Every network cancels a little, so only what that costs beyond a digit counts.
        magnifies = kind.code in ("cancellation", "amplification")
        usual = max(ordinary, DIGIT * self._simulation.unit_error) if magnifies else ordinary

        def error(left_in: Collection[Hazard]) -> float:
            return min(self._error_with([*beside, *left_in]), self._total)

        def harm(left_in: Collection[Hazard]) -> float:
            if kind.too_large and error(left_in) > max(_WIPED_OUT, _CLEARLY * usual):
                return math.inf
            return float(digits_lost(error(left_in), usual))

        if harm(suspects) < WARNING:
            return None
        mild = harm(suspects) < ERROR or (magnifies and not is_harmed(kind.size, DIGIT))
        level = WARNING if mild else ERROR
        first = Search[Hazard](lambda left_in: harm(left_in) >= level).tipping_point(suspects)
        others = len({each.node.layer for each in suspects[suspects.index(first) :]}) - 1
        severity: Severity = "warning" if mild else "error"
        return Cause(first, severity, self._sample, error(suspects), ordinary, self._total, others)

    def _error(self, change: Intervention) -> float:
        row = self._sample % self._reference.graph.rows
        return float(self._excerpt.sample_errors(change)[row])

    def _error_with(self, left_in: Collection[Hazard]) -> float:
        if (key := frozenset(left_in)) not in self._errors:
            self._errors[key] = self._error(self._repairing_all_but(key, self._unlimited))
        return self._errors[key]

    def _repairing_all_but(self, left_in: Collection[Hazard], unlimited: Unlimited) -> Intervention:
        """Notes in `_repaired` the hazards that the repairs come upon."""
        repairs: list[Repair] = [
            partial(repair_stagnation, unlimited.wide),
            self._magnifiers.repair,
        ]
        actual, decisions = self._excerpt.simulator, self._shared.decisions
        left = {hazard.node.index for hazard in left_in}
        limited = {hazard.node.index for hazard in left_in if hazard.is_of_range}
        totals = self._stall.nodes if self._stall else frozenset()
        stalls = any(hazard.is_stall for hazard in left_in)

        def step(node: Node, args: list[Array]) -> Array:
            if node.index in limited:
                return actual.step(node, args)
            if node.index in totals:
                return unlimited.step(node, args) if stalls else actual.unrounded(node, args)
            if node.index in left:
                return unlimited.step(node, args)
            if node.index in decisions:
                return np.asarray(self._excerpt.trace(node.index).real)
            value = unlimited.step(node, args)
            for repair in repairs:
                if repaired := repair(node, args, value):
                    self._repaired.setdefault(node.index, repaired.hazard)
                    return repaired.value
            return value

        return Intervention(self._simulation, step, self._shared.constants(limited))

    def _error_by_chance(self) -> float:
        """A few values may have been lucky. This is the RMS over other ways for them to round."""
        rules = dict(self._simulation.table.rules)
        for index, rule in rules.items():
            if not isinstance(rule, Accumulate):
                rules[index] = replace(rule, rounding=replace(rule.rounding, mode="stochastic"))
        draws = (Unlimited(Simulator(rules, seed)) for seed in range(_DRAWS))
        errors = [self._error(self._repairing_all_but((), each)) for each in draws]
        return math.hypot(*errors) / math.sqrt(_DRAWS)

    def _watch(self) -> tuple[list[list[Hazard]], list[Hazard]]:
        """The limits of range that change a result, by kind; and the decisions, if any flips."""
        hazards, decisions = [*self._shared.constant_hazards], self._shared.decisions
        watching, flips = self._unlimited.watching(hazards), []

        def step(node: Node, args: list[Array]) -> Array:
            value = watching(node, args)
            if node.index in decisions:
                flips.append((value != self._excerpt.trace(node.index).real).any())
            return value

        self._excerpt.run(Intervention(self._simulation, step))
        kinds: dict[tuple[str, bool], list[Hazard]] = {}
        for hazard in sorted(hazards, key=lambda hazard: hazard.node.index):
            kinds.setdefault((hazard.code, hazard.too_large), []).append(hazard)
        return [*kinds.values()], [*decisions.values()] if any(flips) else []


def _origin_of_nonfinite(excerpt: Excerpt) -> Hazard | None:
    """For what no repair takes away: a pole, float64's limits, or a fault of the reference too."""
    figures, trace = excerpt.figures, excerpt.trace
    vanished: set[int] = set()
    at_pole: set[int] = set()

    def is_mask(index: int, value: Array) -> Array:
        meant = (trace(index).real == -np.inf) | (index in figures.measurement.masked)
        return np.asarray((value.real == -np.inf) & meant)

    def step(node: Node, args: list[Array]) -> Array:
        value = excerpt.simulator.step(node, args)
        if not node.constant and underflowed(node, value, [x.real for x in args]).any():
            vanished.add(node.index)
        if is_at_pole(node, args):
            at_pole.add(node.index)
        return value

    origins = NonFiniteOrigins(figures.simulation, trace, is_mask)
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
