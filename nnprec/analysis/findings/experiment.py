"""Finds the causes of one sample's error by experiment: which hazards, left in, do the damage?"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnprec.analysis.digits import relative_error
from nnprec.analysis.findings.births import birth_of_nonfinite
from nnprec.analysis.findings.hazards import Hazard
from nnprec.analysis.findings.repairs import (
    Unlimited,
    mend_cancellation,
    mend_stagnation,
    range_hazard,
    relative_matters,
)
from nnprec.analysis.results import Severity
from nnprec.analysis.subject import Subject
from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulation
from nnprec.engine.simulator import Simulator, exact_inputs
from nnprec.engine.table import Accumulate
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array

Step = Callable[[Node, list[Array]], Array]

_WARNING, _ERROR = 0.5, 1.0  # digits beyond ordinary rounding
_ORDINARY_LOSS = 10  # in roundings: what any network may lose to sums and differences
_SEVERE_CANCELLATION = 30
_RUINED = 0.3  # relative error
_ZEROED = 0.9
_MOST_TRIED = 6
_FEW_VALUES = 16


@dataclass(frozen=True)
class Cause:
    hazard: Hazard
    severity: Severity
    sample: int
    error: float  # the sample's relative error at the output
    ordinary: float  # and what it would be without any hazard
    others: int = 0  # later layers with a hazard of the same kind


class Laboratory:
    """What the experiments on one precision share."""

    def __init__(self, subject: Subject, simulation: Simulation, medians: Array) -> None:
        self.subject, self.simulation, self.medians = subject, simulation, medians
        table = simulation.table
        formats = {r.rounding.format for r in table.rules.values() if not isinstance(r, Accumulate)}
        formats |= {keys.storage for keys in table.layers}
        self.unit = 10 ** -min(format.digits for format in formats)
        exempt = relative_matters(subject.program) | subject.maskable
        self.typical_peaks = {i: x for i, x in subject.typical_peaks.items() if i not in exempt}

    @cached_property
    def unlimited_constants(self) -> dict[int, Array]:
        return self.subject.program.constants(Unlimited(self.simulation.simulator).step)

    @cached_property
    def constant_hazards(self) -> list[Hazard]:
        found: list[Hazard] = []
        self.subject.program.constants(_watching(self.simulation.simulator, found))
        return found

    def constants(self, left_in: Collection[int]) -> dict[int, Array]:
        spoiled = set(left_in) & self.subject.program.frozen
        for node in self.subject.program.nodes if spoiled else ():
            if node.constant and not spoiled.isdisjoint(node.args):
                spoiled.add(node.index)
        actual = self.simulation.constants
        return {i: actual[i] if i in spoiled else x for i, x in self.unlimited_constants.items()}


def _watching(simulator: Simulator, found: list[Hazard]) -> Step:
    """The simulation's step, which also notes where the limits of a format change a result."""
    unlimited = Unlimited(simulator)

    def step(node: Node, args: list[Array]) -> Array:
        value, rule = simulator.step(node, args), simulator.rules.get(node.index)
        if rule and (hazard := range_hazard(node, rule, value, unlimited.step(node, args))):
            found.append(hazard)
        return value

    return step


class Experiment:
    def __init__(self, laboratory: Laboratory, sample: int) -> None:
        self.laboratory, self.sample = laboratory, sample
        self.subject = subject = laboratory.subject
        self.evaluation, self._row = divmod(sample, subject.graph.rows)
        self.feed = subject.model.feed(range(self.evaluation, self.evaluation + 1))
        self.reference = subject.reference.run(self.feed).of
        self.simulator = laboratory.simulation.simulator.starting_at(self.evaluation)
        self._mended: dict[int, Hazard] = {}
        self.error = self.error_of(
            laboratory.simulation.run(self.feed, self.evaluation, subject.output_nodes)
        )

    def causes(self) -> list[Cause]:
        repaired = self.error_with()
        mended = list(self._mended.values())
        ordinary = max(repaired, self.laboratory.unit)
        ruined = self.error > _RUINED
        if not ruined and _cost(self.error, ordinary) < _WARNING:
            return []
        outputs = sum(map(self.subject.size, self.subject.outputs)) / self.subject.graph.rows
        if outputs < _FEW_VALUES and math.isfinite(ordinary):
            ordinary = max(ordinary, self._usual_error())

        hazards = list(self.laboratory.constant_hazards)
        given = self.laboratory.simulation.constants | exact_inputs(self.feed)
        values = evaluate(self.subject.program.live, _watching(self.simulator, hazards), given)
        hazards.sort(key=lambda hazard: hazard.node.index)
        kinds = dict.fromkeys((hazard.code, hazard.too_large) for hazard in hazards)
        groups = ([h for h in hazards if (h.code, h.too_large) == kind] for kind in kinds)
        found = [self._first_to_harm(group, ordinary) for group in groups]
        mended.sort(key=lambda hazard: (hazard.code != "stagnation", -hazard.size))
        found += [self._alone(hazard, ordinary) for hazard in mended[:_MOST_TRIED]]
        causes = [cause for cause in found if cause]

        unexplained = ruined and all(cause.severity != "error" for cause in causes)
        if unexplained and (math.isinf(self.error) or repaired > _RUINED):
            birth = birth_of_nonfinite(self.subject, values, self.reference)
            causes += [Cause(birth, "error", self.sample, self.error, math.inf)] if birth else []
        return causes

    def error_of(self, values: Mapping[int, Array]) -> float:
        """As in `worst_sample_digits`, for the worst of the outputs."""
        errors = []
        for point, median in zip(self.subject.outputs, self.laboratory.medians, strict=True):
            (index,) = point.nodes
            with np.errstate(all="ignore"):
                gauge = self.subject.gauge(index, self.reference[index], self.subject.graph.rows)
                error = gauge.sample_norms(gauge.error(values[index]))[self._row]
            errors.append(float(relative_error(error, max(gauge.norms[self._row], median))))
        return max(errors)

    def error_with(
        self, left_in: Collection[int] = (), simulator: Simulator | None = None
    ) -> float:
        """The sample's error when all hazards are repaired but those at the given nodes."""
        unlimited = Unlimited(simulator or self.simulator)

        def step(node: Node, args: list[Array]) -> Array:
            if node.index in left_in:
                return self.simulator.step(node, args)
            value = unlimited.step(node, args)
            value, hazard = mend_stagnation(unlimited.wide, node, args, value)
            if not hazard:
                typical = self.laboratory.typical_peaks.get(node.index, 0.0)
                value, hazard = mend_cancellation(node, value, self.reference, typical)
            if hazard:
                self._mended.setdefault(node.index, hazard)
            return value

        given = self.laboratory.constants(left_in) | exact_inputs(self.feed)
        keep = self.subject.output_nodes
        return self.error_of(evaluate(self.subject.program.live, step, given, keep))

    def _usual_error(self) -> float:
        """A few values may have been lucky; other ways for the roundings to fall show it."""
        rules = {
            index: rule
            if isinstance(rule, Accumulate)
            else replace(rule, rounding=replace(rule.rounding, mode="stochastic"))
            for index, rule in self.simulator.rules.items()
        }
        errors = [self.error_with((), Simulator(rules, seed)) for seed in range(4)]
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

    def _alone(self, hazard: Hazard, ordinary: float) -> Cause | None:
        error = self.error_with([hazard.node.index])
        cancelled = hazard.code == "cancellation"
        floor = _ORDINARY_LOSS * self.laboratory.unit if cancelled else 0.0
        cost = _cost(min(error, self.error), max(ordinary, floor))
        if cost < _WARNING:
            return None
        severe = cost >= _ERROR and not (cancelled and hazard.size < _SEVERE_CANCELLATION)
        return Cause(hazard, "error" if severe else "warning", self.sample, error, ordinary)


def _cost(error: float, ordinary: float) -> float:
    """In digits."""
    return math.log10(error / ordinary) if error > ordinary else 0.0
