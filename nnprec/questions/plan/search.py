"""Solves for a plan, simulates it, corrects the prices' level by what it kept, and repeats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnprec.config.budget import Limits
from nnprec.diagnose.violations import violations
from nnprec.engine.effort import is_large
from nnprec.measure.errors import ErrorStats
from nnprec.measure.measurement import measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.plan.prices import Choice, Prices
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.witness.real_runs import RealRuns

_HOPE = (0.04, 0.01, -0.02, -0.07, -0.15, -0.3, -0.6)  # digits, by the mixes that have failed
_TELLING = 1.0  # digits to spare, past which a run says little of the cheaper ones
_UNPRICED = 0.2  # digits, for a miss that no goal shows
_NEAR_MISS = 1.0  # digits, by which a price may be off
_FEWEST_TO_SPLIT, _MOST_TO_PLAN_ON = 32, 1024  # evaluations


@dataclass(frozen=True)
class Attempt:
    choice: Choice
    precision: Precision
    checked: CheckedMeasurement
    run: Run
    violations: list[Violation]
    spares: Array  # digits above the budget at each priced goal; negative if below

    @property
    def spare(self) -> float:
        return float(self.spares.min())

    @property
    def passed(self) -> bool:
        return not self.violations and self.spare >= 0

    @property
    def is_mix(self) -> bool:
        return len(set(self.choice)) > 1


def planned_on(reference: ReferenceModel) -> int:
    """The first so many evaluations are priced, and the rest are kept for confirming."""
    count = reference.model.evaluations
    return count if count < _FEWEST_TO_SPLIT else min(count // 2, _MOST_TO_PLAN_ON)


class Search(ABC):
    def __init__(
        self, reference: ReferenceModel, budget: Budget, prices: Prices, coarse: bool
    ) -> None:
        self.reference, self.budget, self.prices = reference, budget, prices
        # How far a price may be off, in digits: more with few samples, and in coarse formats.
        self._doubt = _HOPE[0] + 0.3 / math.sqrt(reference.model.evaluations) + 0.05 * coarse
        self.attempts: list[Attempt] = []
        self._first: CheckedMeasurement | None = None
        self.simulations = 0

    @property
    def best(self) -> Attempt | None:
        passed = (attempt for attempt in self.attempts if attempt.passed)
        return min(passed, key=lambda attempt: attempt.run.bytes, default=None)

    @abstractmethod
    def run(self) -> Attempt:
        """The plan or, if there is none, the attempt that came nearest."""

    @abstractmethod
    def precision_of(self, choice: Choice) -> Precision: ...

    def checked(self, attempt: Attempt) -> CheckedMeasurement:
        """mpmath checks the reference for the first attempt, and here for the chosen one."""
        found = attempt.checked
        if found is self._first:
            return found
        checked = CheckedMeasurement.of(self.reference, found.simulations, found.measurement)
        return replace(checked, real_runs=found.real_runs)

    def _nearest(self) -> Attempt:
        return self.best or max(self.attempts, key=lambda attempt: attempt.spare)

    def _tried(self) -> list[Choice]:
        return [attempt.choice for attempt in self.attempts]

    def _limits(self) -> Iterator[Array]:
        """The priced variances to allow next, and then bolder ones in case those save nothing.

        The first mix is hopeful, since a miss costs only a run. Each miss makes the next safer.
        """
        # An overflow says nothing of the prices' level.
        telling = [attempt for attempt in self.attempts if self.prices.allows(attempt.choice)]
        level = self._level(telling)
        mixes = [attempt.passed for attempt in telling if attempt.is_mix]
        first = _HOPE[1 if any(mixes) else min(len(mixes), len(_HOPE) - 1)]
        bolder = [hope for hope in (0.0, _HOPE[0], self._doubt) if hope > first]
        # What costs as much error as a miss did is likely the same miss again.
        missed = (np.where(a.spares < 0, self.prices.variance(a.choice), np.inf) for a in telling)
        ceiling = np.maximum(0.97 * np.min([np.full_like(level, np.inf), *missed], 0), 1e-300)
        yield np.minimum(level * 100**first, ceiling)
        yield from (level * 100**hope for hope in bolder)

    def _level(self, attempts: list[Attempt]) -> Array:
        """The priced variance at which each goal is just met, by the attempt that came nearest."""
        level = self.prices.budgeted
        for number, goal in enumerate(self.prices.goals if attempts else ()):
            if goal.stepwise:
                level[number] = self._halfway(attempts, number)
                continue
            nearest = attempts[np.argmin([abs(attempt.spares[number]) for attempt in attempts])]
            spare, variance = nearest.spares[number], self.prices.variance(nearest.choice)[number]
            if goal.by_loss:  # then any run says more than the first guess
                reach = 1e-4, 1e4
            elif spare < _TELLING:
                reach = 1e-4, 10
            elif goal.digits:
                reach = 0.1, 2
            else:
                continue
            if variance:
                level[number] *= np.clip(variance * 100 ** min(spare, 20) / level[number], *reach)
        return level

    def _halfway(self, attempts: list[Attempt], goal: int) -> float:
        """In digits, between the boldest that met a goal and the safest beyond it that missed.

        A run in which no decision changed does not show how near one came, so this bisects.
        """
        tried = [(self.prices.variance(x.choice)[goal], x.spares[goal]) for x in attempts]
        low, spare = max((x for x in tried if x[1] >= 0), default=(0.0, 0.0))
        high = min((x for x, left in tried if left < 0 and x > low), default=1.0)
        if not low:
            return max(min(high, 1.0) / 100, 1e-300)
        return float(min(math.sqrt(low * high), low * 100 ** min(spare, 20)))

    def _simulate(self, choice: Choice) -> Attempt:
        self.attempts.append(self._confirm(choice, self.precision_of(choice)))
        return self.attempts[-1]

    def _confirm(self, choice: Choice, precision: Precision) -> Attempt:
        reference = self.reference
        self.simulations += 1
        simulations = simulations_of(reference, [precision])
        found = measure(reference, simulations, f"Simulating plan {self.simulations}")
        if self._first:
            checked = replace(self._first, simulations=simulations, measurement=found)
        else:
            checked = CheckedMeasurement.of(reference, simulations, found)
            checked = self._first = replace(checked, real_runs=RealRuns.of(reference))
        (figures,) = checked.measured_figures()

        def judged(run: Run) -> Attempt:
            missed = self.violations(checked, run)
            spares = self._spares(found.runs[0].stats, run, missed)
            return Attempt(choice, precision, checked, run, missed, spares)

        attempt = judged(checked.run_without_causes(figures))
        if not self._needs_causes(attempt):
            return attempt
        return judged(checked.run(figures, trials=False))

    def _needs_causes(self, attempt: Attempt) -> bool:
        """They cannot change the verdict, but they tell the search which layers to widen."""
        by_limits = all(miss.criterion in Limits.model_fields for miss in attempt.violations)
        return not (by_limits and attempt.spare > -_NEAR_MISS and is_large(self.reference.program))

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        return violations(self.budget, checked.report([run]), run)

    def _spares(self, stats: ErrorStats, run: Run, violations: list[Violation]) -> Array:
        """As `check` would judge all the samples, and on the unseen ones alone."""
        unseen = slice(planned_on(self.reference) * self.reference.graph.rows, None)
        spares = np.array([goal.spare(run) for goal in self.prices.goals], float)
        for number, goal in enumerate(self.prices.goals):
            error, size = stats.error[goal.point, unseen], stats.reference[goal.point, unseen]
            if len(error) and (goal.limits.min_digits is not None or goal.in_digits):
                kept = digits(norms(error)[0], norms(size)[0], math.inf)
                spares[number] = min(spares[number], kept - (goal.limits.min_digits or 0))
        # A miss that no price speaks of, such as one of agreement, asks for more digits everywhere.
        return np.full_like(spares, -_UNPRICED) if violations and spares.min() >= 0 else spares
