"""The search for a plan: propose a choice, confirm it by simulation, and correct the prices.

`PlanSearch` is the loop and its stopping rule. A `Space` is what it chooses among, and what it is
after: dtypes for the fewest bytes, dtypes for the least error, or fixed-point word lengths.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nnprec.diagnose.violations import violations
from nnprec.engine.cost import parameter_counts
from nnprec.engine.simulation import Simulation
from nnprec.measure.errors import ErrorStats
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.analyze.summary import kept_digits
from nnprec.questions.analyze.worst_case import Trials
from nnprec.questions.plan.prices import Choice, Prices, planned_on
from nnprec.questions.plan.results import Plan, Uniform
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.witness.real_runs import RealRuns
from nnprec.witness.riding import riding_samples

MOST_ATTEMPTS = 12

# How many digits beyond the budget a proposal aims, by the number of mixes that have missed. A miss
# costs only a run, so the first aims past the budget. Each miss then about doubles the caution.
_OVERSHOOTS = (0.04, 0.01, -0.02, -0.07, -0.15, -0.3, -0.6)
_UNPRICED_MISS = 0.2  # the digits that a miss is taken to lack, if no goal shows it
PRICES_REACH = 1.0  # digits from the budget, beyond which a run says little of the prices near it


@dataclass(frozen=True)
class Attempt:
    """A choice, simulated on all the samples and judged."""

    choice: Choice
    precision: Precision
    checked: CheckedMeasurement
    run: Run  # without causes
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


class Space(ABC):
    """The choices that a plan is made from. Unless a subclass says otherwise, the best choice is
    the one with the fewest bytes that meets the budget.
    """

    prices: Prices
    # A choice near a miss has nearly the same roundings and misses too, so late attempts and small
    # gains seldom pay. The solver itself gives up 1% for a shorter plan.
    enough_attempts = MOST_ATTEMPTS // 2  # once a mix has passed
    least_gain = 0.015  # over the best plan, for a choice to be worth a simulation

    def __init__(self, reference: ReferenceModel, budget: Budget) -> None:
        self.reference, self.budget = reference, budget

    @abstractmethod
    def find(self, confirmer: "Confirmer") -> tuple[Attempt, Plan | None]:
        """Searches, and describes the plan. If there is none, the attempt is the nearest."""

    @abstractmethod
    def precision_of(self, choice: Choice) -> Precision: ...

    def singles(self) -> Iterable[Choice]:
        """Plain choices to try first, which anchor the prices and show what a mix gains."""
        return ()

    @abstractmethod
    def proposals(self, search: "PlanSearch") -> Iterator[Choice | None]:
        """What to try after the search's attempts, the likeliest to pass first."""

    @abstractmethod
    def fallback(self) -> Choice:
        """The choice to try if no proposal passes."""

    def priced_cost(self, choice: Choice) -> float:
        """What the search makes least, as the prices predict it."""
        return self.prices.cost(choice)

    def measured_cost(self, attempt: Attempt) -> float:
        """It ranks the attempts that passed."""
        return attempt.run.bytes

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        return violations(self.budget, checked.report([run]), run)

    def spares(self, stats: ErrorStats, run: Run, missed: list[Violation]) -> Array:
        """As `check` would judge all the samples, and on those alone that pricing did not see."""
        unseen = slice(planned_on(self.reference) * self.reference.graph.rows, None)
        spares = np.array([goal.spare(run) for goal in self.prices.goals], float)
        for number, goal in enumerate(self.prices.goals):
            error, size = stats.error[goal.point, unseen], stats.reference[goal.point, unseen]
            if len(error) and (goal.limits.min_digits is not None or goal.in_digits):
                kept = digits(norms(error)[0], norms(size)[0], math.inf)
                spares[number] = min(spares[number], kept - (goal.limits.min_digits or 0))
        if missed and spares.min() >= 0:  # then all that can be done is to add digits everywhere
            return np.full_like(spares, -_UNPRICED_MISS)
        return spares

    def judged(
        self, choice: Choice, precision: Precision, checked: CheckedMeasurement, run: Run
    ) -> Attempt:
        missed = self.violations(checked, run)
        spares = self.spares(checked.measurement.runs[0].stats, run, missed)
        return Attempt(choice, precision, checked, run, missed, spares)

    def learn_from(self, miss: Attempt) -> None:  # noqa: B027
        """Rules out what a miss shows to be at fault, where the prices cannot see it."""


class Confirmer:
    """Simulates precisions against one reference, and counts them."""

    def __init__(self, reference: ReferenceModel, budget: Budget) -> None:
        self._reference, self._trials, self._simulations = reference, Trials(budget), 0
        self._first: CheckedMeasurement | None = None
        self._latest: tuple[Precision, list[Simulation], Measurement] | None = None
        self._riding = riding_samples(reference)  # with the first simulation

    def measured(self, precision: Precision) -> tuple[list[Simulation], Measurement]:
        """A `run` of the same precision that follows takes no other pass."""
        if not (self._latest and self._latest[0] == precision):
            self._simulations += 1
            simulations = simulations_of(self._reference, [precision])
            stage = f"Simulating plan {self._simulations}"
            riding = None if self._latest else self._riding
            run = partial(measure, self._reference, simulations, stage, True)
            found = riding.measured_with([precision], run, True) if riding else run()
            self._latest = precision, simulations, found
        return self._latest[1:]

    def run(self, precision: Precision) -> tuple[CheckedMeasurement, Run]:
        """mpmath checks the reference for the first run, and the others borrow that check."""
        reference, (simulations, found) = self._reference, self.measured(precision)
        if self._first:
            checked = replace(self._first, simulations=simulations, measurement=found)
        else:
            checked = CheckedMeasurement.of(reference, simulations, found)
            real_runs = RealRuns.of(reference, first=self._riding)
            checked = self._first = replace(checked, real_runs=real_runs)
        (figures,) = checked.measured_figures()
        return checked, checked.run_without_causes(figures, self._trials)

    def with_own_check(self, found: CheckedMeasurement) -> CheckedMeasurement:
        """For the run that is reported."""
        if found is self._first:
            return found
        checked = CheckedMeasurement.of(self._reference, found.simulations, found.measurement)
        return replace(checked, real_runs=found.real_runs)

    def plan(self, chosen: Attempt, single: Attempt | None) -> Plan:
        """What every plan reports. Its space adds the layers."""
        reference = self._reference
        counts = parameter_counts(reference.program)
        seen = planned_on(reference) * reference.graph.rows
        return Plan(
            layers={},
            parameters=dict(zip(reference.graph.modules, counts, strict=True)),
            bits_per_weight=8 * chosen.run.weight_bytes / sum(counts) if any(counts) else None,
            simulations=self._simulations,
            unseen_samples=max(reference.model.samples.count - seen, 0),
            uniform=_uniform(single.run) if single else None,
            wide=[],
        )


def _uniform(run: Run) -> Uniform:
    kept = kept_digits(run.output)
    return Uniform(dtype=run.dtype, bytes=run.bytes, weight_bytes=run.weight_bytes, digits=kept)


class PlanSearch:
    """It stops when its attempts run out, or when no new choice promises to beat its best plan."""

    def __init__(self, space: Space, confirmer: Confirmer, earlier: Iterable[Attempt] = ()) -> None:
        """Any `earlier` attempts are judged again, by the space's present rules."""
        self._space, self._confirmer = space, confirmer
        self.attempts = [space.judged(x.choice, x.precision, x.checked, x.run) for x in earlier]
        self._earlier = len(self.attempts)

    def run(self) -> None:
        self.try_each(self._space.singles())
        self._follow_proposals()
        if not self.best:
            self.try_each([self._space.fallback()])
            if self.best:
                self._follow_proposals()

    def first_choice(self) -> Choice:
        """The one that `run` would start with."""
        return next(iter(self._space.singles()), None) or self._proposal() or self._space.fallback()

    def _follow_proposals(self) -> None:
        while self._has_attempts_left() and (choice := self._proposal()):
            self.attempt(choice)

    def _proposal(self) -> Choice | None:
        return next(filter(self._is_worth_trying, filter(None, self._space.proposals(self))), None)

    def try_each(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if self._is_worth_trying(choice):
                self.attempt(choice)

    def _has_attempts_left(self) -> bool:
        has_mix = any(attempt.passed and attempt.is_mix for attempt in self.attempts)
        most = self._space.enough_attempts if has_mix else MOST_ATTEMPTS
        return len(self.attempts) - self._earlier < most

    def _is_worth_trying(self, choice: Choice) -> bool:
        if choice in self.tried:
            return False
        if not (best := self.best):
            return True
        cost = self._space.priced_cost
        return cost(choice) < (1 - self._space.least_gain) * cost(best.choice)

    def attempt(self, choice: Choice) -> Attempt:
        precision = self._space.precision_of(choice)
        attempt = self._space.judged(choice, precision, *self._confirmer.run(precision))
        self.attempts.append(attempt)
        if not attempt.passed:
            self._space.learn_from(attempt)
        return attempt

    @property
    def tried(self) -> list[Choice]:
        return [attempt.choice for attempt in self.attempts]

    @property
    def best(self) -> Attempt | None:
        passed = (attempt for attempt in self.attempts if attempt.passed)
        return min(passed, key=self._space.measured_cost, default=None)

    @property
    def best_single(self) -> Attempt | None:
        passed = (attempt for attempt in self.attempts if attempt.passed and not attempt.is_mix)
        return min(passed, key=self._space.measured_cost, default=None)

    @property
    def nearest(self) -> Attempt:
        """To meeting the budget."""
        return max(self.attempts, key=lambda attempt: attempt.spare)


def price_doubt(reference: ReferenceModel, coarse: bool) -> float:
    """The digits by which a price may be off: more with few samples, and in coarse formats."""
    return _OVERSHOOTS[0] + 0.3 / math.sqrt(reference.model.evaluations) + (0.05 if coarse else 0)


def variance_limits(prices: Prices, attempts: Sequence[Attempt], doubt: float) -> Iterator[Array]:
    """The priced variances for the next proposal to stay within, and then looser ones, in case
    nothing within those is worth trying. A digit is a factor of 100 in variance.
    """
    # An overflow says nothing of the other prices.
    attempts = [attempt for attempt in attempts if prices.allows(attempt.choice)]
    level = corrected_variances(prices, attempts)
    passes = [attempt.passed for attempt in attempts if attempt.is_mix]
    first = _OVERSHOOTS[1 if any(passes) else min(len(passes), len(_OVERSHOOTS) - 1)]
    # What is priced at nearly as much error as a miss was is likely the same miss again.
    missed = (np.where(x.spares < 0, prices.variance(x.choice), np.inf) for x in attempts)
    ceiling = np.maximum(0.97 * np.min([np.full_like(level, np.inf), *missed], 0), 1e-300)
    yield np.minimum(level * 100**first, ceiling)
    for overshoot in (0.0, _OVERSHOOTS[0], doubt):
        if overshoot > first:
            yield level * 100**overshoot


def corrected_variances(prices: Prices, attempts: Sequence[Attempt]) -> Array:
    """The priced variance at which each goal is just met, by the attempt that came nearest."""
    level = prices.budgeted
    if not attempts:
        return level
    for number, goal in enumerate(prices.goals):
        tried = [(prices.variance(x.choice)[number], x.spares[number]) for x in attempts]
        if goal.stepwise:
            level[number] = _halfway(tried)
            continue
        variance, spare = min(tried, key=lambda pair: abs(pair[1]))
        if goal.by_loss:  # any run says more of a loss than its first guess does
            factors = 1e-4, 1e4
        elif spare < PRICES_REACH:
            factors = 1e-4, 10
        elif goal.digits:
            factors = 0.1, 2
        else:
            continue
        if variance:
            level[number] *= np.clip(variance * 100 ** min(spare, 20) / level[number], *factors)
    return level


def _halfway(tried: Sequence[tuple[float, float]]) -> float:
    """Of these priced variances, each with its spare digits: the geometric mean of the largest that
    passed and the next that missed. A run in which no decision changed does not show how near one
    came, so this bisects.
    """
    low, spare = max((x for x in tried if x[1] >= 0), default=(0.0, 0.0))
    high = min((x for x, left in tried if left < 0 and x > low), default=1.0)
    if not low:
        return max(min(high, 1.0) / 100, 1e-300)
    return float(min(math.sqrt(low * high), low * 100 ** min(spare, 20)))
