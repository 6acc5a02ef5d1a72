"""Finds the causes of the worst samples' errors: which hazards, left in, do the damage?

A sample is simulated with every hazard repaired. Formats keep their digits and lose their limits,
no sum stagnates, no step magnifies errors, and each decision falls as in the reference. What
remains is ordinary rounding. Suspects are then put back, a kind at a time.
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
from nnprec.diagnose.origins import faults_of_the_formula, first_origin, origin_of_nonfinite
from nnprec.diagnose.ranges import Unlimited, fixed_format
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import DIGIT, ERROR, WARNING, digits_lost, is_harmed, severity_rank
from nnprec.engine.constants import Constants
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulator
from nnprec.graph.nodes import Node, Trait
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Accumulate
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import Code, Severity

_MOST_SAMPLES = 4  # of the worst
_MOST_ALONE = 6  # steps that stagnate or magnify, each of which takes a run
_DRAWS = 4  # of the roundings, for a sample of a few values
_RUINED = 10**-WARNING  # a relative error that leaves under half a digit
# In a coarse format, an output of zeros is not a whole digit worse than any other. So an overflow
# is also an error if it leaves a relative error of nearly 1, which is clearly over the ordinary.
_WIPED_OUT, _CLEARLY = 0.9, 1.3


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


def find_causes(figures: RunFigures) -> list[Cause]:
    """The costliest of each kind in each layer, errors first."""
    samples, shared = _suspect_samples(figures), _Shared(figures)
    figures.reference.executor.announce("Finding causes")
    causes: list[Cause] = []
    kind = _Batch if figures.is_step else _Sample
    for sample in samples:
        with Excerpt(figures, [sample // figures.reference.graph.rows]) as excerpt:
            causes += kind(shared, excerpt, sample).causes()
    # No remedy can be tried for any other cause until the formula's own NaNs are gone.
    causes = [cause for cause in causes if cause.hazard.in_reference] or causes
    costliest: dict[tuple[str, int | None], Cause] = {}
    for cause in sorted(causes, key=lambda x: (severity_rank(x.severity), -x.total)):
        # For the one reason, a loop stalls at another step in each sample, and a backward pass
        # fails at another in each batch.
        anywhere = cause.hazard.is_stall or (figures.is_step and not cause.hazard.in_reference)
        layer = None if anywhere else cause.hazard.node.layer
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
        self._known: dict[frozenset[Hazard], Array] = {}
        self._totals = self._errors(excerpt.unchanged)
        self._total = float(self._totals.max())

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
        if unexplained and (origin := origin_of_nonfinite(self._excerpt)):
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

    def _errors(self, change: Intervention) -> Array:
        """By output."""
        return self._excerpt.output_errors(change)[:, self._sample % self._reference.graph.rows]

    def _errors_with(self, left_in: Collection[Hazard]) -> Array:
        if (key := frozenset(left_in)) not in self._known:
            self._known[key] = self._errors(self._repairing_all_but(key, self._unlimited))
        return self._known[key]

    def _error_with(self, left_in: Collection[Hazard]) -> float:
        return float(self._errors_with(left_in).max())

    def _repairs(self, unlimited: Unlimited) -> list[Repair]:
        return [partial(repair_stagnation, unlimited.wide), self._magnifiers.repair]

    def _repairing_all_but(self, left_in: Collection[Hazard], unlimited: Unlimited) -> Intervention:
        """Notes in `_repaired` the hazards that the repairs come upon."""
        repairs = self._repairs(unlimited)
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
        errors = [self._errors(self._repairing_all_but((), each)).max() for each in draws]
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


class _Batch(_Sample):
    """Of a training step, in which harm goes by whether the gradients still work.

    Every backward pass cancels, and some slopes of every ReLU flip. Training averages such noise
    away, so while it breaks nothing it is left in, as part of the ordinary error.
    """

    def causes(self) -> list[Cause]:
        total = self._total
        if faults := self._beyond_repair():
            inf = math.inf
            broken = [Harmed(int(i), inf, inf) for i in np.flatnonzero(np.isinf(self._totals))]
            return [Cause(x, "error", self._sample, inf, inf, inf, outputs=broken) for x in faults]
        if not self._is_worse(self._totals, self._errors_with(()), WARNING):
            return []
        limits, decisions = self._watch()

        causes, noise, usual = list[Cause](), list[Hazard](), self._error_with(())
        for kind in filter(None, (self._found("cancellation", "amplification"), decisions)):
            cause = self._cause_beside(kind, noise)
            causes += [cause] if cause else []
            if cause is None or cause.severity != "error":
                noise += kind
            if all(each.severity == "info" for each in causes):
                usual = self._error_with(noise)
        kinds = [
            *limits,
            self._found("stagnation"),
            self._found("saturation"),
            self._found("invalid"),
        ]
        causes += filter(None, (self._cause_beside(kind, noise) for kind in kinds if kind))
        usual = max(min(usual, total), self._simulation.unit_error)
        return [x if x.severity == "info" else replace(x, ordinary=usual) for x in causes]

    def _beyond_repair(self) -> list[Hazard]:
        """A NaN that the reference has too, or one from a value that is past even float64."""
        faults = faults_of_the_formula(self._excerpt)
        if faults or math.isfinite(self._error_with(())) or math.isfinite(self._total):
            return faults
        return [*filter(None, [first_origin(self._excerpt, self._excerpt.unchanged)])]

    def _found(self, *codes: Code) -> list[Hazard]:
        found = (hazard for hazard in self._repaired.values() if hazard.code in codes)
        return sorted(found, key=lambda hazard: hazard.node.index)

    def _repairs(self, unlimited: Unlimited) -> list[Repair]:
        def pole(node: Node, args: list[Array], value: Array) -> Repaired | None:
            """Only those of the first run: any other is the doing of a hazard that was left in."""
            known = self._repaired.get(node.index)
            if self._known and not (known and known.code == "invalid"):
                return None
            return repair_pole(self._excerpt.trace, node, args, value)

        stored, saturation = (
            partial(x, unlimited.wide) for x in (repair_stored_sum, repair_saturation)
        )
        return [pole, stored, *super()._repairs(unlimited), saturation]

    def _breaks(self, errors: Array, usual: Array) -> Array:
        return np.asarray(errors > np.maximum(self._excerpt.usable_errors, _CLEARLY * usual))

    def _is_worse(self, errors: Array, usual: Array, digits: float) -> bool:
        ordinary = max(usual.max(), self._simulation.unit_error)
        return bool(
            self._breaks(errors, usual).any() or digits_lost(errors.max(), ordinary) >= digits
        )

    def _cause_beside(self, suspects: Sequence[Hazard], noise: Sequence[Hazard]) -> Cause | None:
        """The suspect at which their harm first comes within half a digit of that of them all."""

        def errors(left_in: Collection[Hazard]) -> Array:
            return np.minimum(self._errors_with([*noise, *left_in]), self._totals)

        usual, found, digits = errors(()), errors(suspects), WARNING
        ordinary = np.maximum(usual, self._simulation.unit_error)
        flips = suspects[0].code == "decision_flip"
        if suspects[0].is_noise and not flips:
            # As in a forward pass, the first digit does not count, unless under one is left.
            free = min(DIGIT * self._simulation.unit_error, SMALL / DIGIT)
            usual, digits = np.maximum(usual, free), ERROR
        if not self._is_worse(found, usual, digits):
            return None
        broken = self._breaks(found, usual)

        def suffice(left_in: Collection[Hazard]) -> bool:
            own = errors(left_in)
            grave = self._breaks(own, usual).any() == broken.any()
            near = not is_harmed(found.max(), own.max())
            return grave and near and self._is_worse(own, usual, digits)

        severity: Severity = "error" if broken.any() else "info" if flips else "warning"
        first = Search[Hazard](suffice).tipping_point(suspects)
        place = suspects.index(first)
        harmed = broken if broken.any() else is_harmed(found, usual.max())
        if math.isinf(error := float(found.max())):
            harmed, first = (
                np.isinf(found),
                self._with_pole(first, [*noise, *suspects[: place + 1]]),
            )
        order = (int(i) for i in (-found).argsort(kind="stable") if harmed[i])
        outputs = [Harmed(i, float(found[i]), float(ordinary[i])) for i in order]
        without = float(ordinary.max())
        return Cause(first, severity, self._sample, error, without, self._total, outputs=outputs)

    def _with_pole(self, hazard: Hazard, left_in: Collection[Hazard]) -> Hazard:
        """A hazard that leaves its own result finite makes a NaN at some later step."""
        if hazard.too_large or hazard.code == "invalid":
            return hazard
        origin = first_origin(self._excerpt, self._repairing_all_but(left_in, self._unlimited))
        if origin is None:
            return hazard
        layers = self._reference.graph.layers
        own, later = layers[hazard.node.layer], layers[origin.node.layer]
        if hazard.code == "cancellation" and (own is later or own.backward):
            # A step of the formula itself, as 1 - x is of acos: it is the operand that has moved.
            actual = first_origin(self._excerpt, self._excerpt.unchanged)
            return (
                actual if actual and actual.code == "invalid" else replace(origin, code="invalid")
            )
        return replace(hazard, pole=origin.node)
