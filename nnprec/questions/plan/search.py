"""Solves for a plan, simulates it, corrects the prices' level by what it kept, and repeats."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.measure.errors import ErrorStats
from nnprec.measure.measurement import measure
from nnprec.measure.simulations import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.precision.glob_writer import GlobWriter
from nnprec.precision.keys import FORMAT_KEYS, Keys, Precision
from nnprec.precision.table import Table
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.budget.gate import Budget
from nnprec.questions.plan.goals import goals_of
from nnprec.questions.plan.prices import Choice, price
from nnprec.questions.plan.solver import cheapest, most_accurate
from nnprec.questions.plan.units import units_of
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation

_SIMULATIONS = 6
_MOST_SIMULATIONS = 12  # while no mix has passed
_HOPE = (0.04, 0.01, -0.02, -0.07, -0.15, -0.3, -0.6)  # digits, by the mixes that have failed
_WORTH_TRYING = 0.985  # of the best plan's bytes
_WORTH_MORE_RUNS = 0.9
_TELLING = 1.0  # digits to spare, past which a run says little of the cheaper ones
_UNPRICED = 0.2
_FEWEST_TO_SPLIT = 32
_MOST_TO_PLAN_ON = 1024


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


class Search:
    def __init__(self, reference: ReferenceModel, tables: Sequence[Table], budget: Budget) -> None:
        self.reference, self.tables, self.budget = reference, tables, budget
        self._globs = GlobWriter(reference.graph.modules)
        count = reference.model.evaluations
        self.planned_on = count if count < _FEWEST_TO_SPLIT else min(count // 2, _MOST_TO_PLAN_ON)
        self.units = units_of(reference.graph)  # a choice, and the prices, are by unit
        prices = price(reference, tables, goals_of(reference, budget, tables), self.planned_on)
        self.prices = prices.by_unit(self.units)
        self._budgeted = np.array([100.0**-goal.digits for goal in self.prices.goals])
        # How far a price may be off, in digits: more with few samples, and in coarse formats.
        coarse = any(format.is_coarse for table in tables for format in table.formats)
        self._doubt = _HOPE[0] + 0.3 / math.sqrt(count) + 0.05 * coarse
        self.attempts: list[Attempt] = []

    @property
    def best(self) -> Attempt | None:
        passed = (attempt for attempt in self.attempts if attempt.passed)
        return min(passed, key=lambda attempt: attempt.run.bytes, default=None)

    @property
    def uniform(self) -> Attempt | None:
        """The cheapest single dtype that passed."""
        passed = (a for a in self.attempts if a.passed and len(set(a.choice)) == 1)
        return min(passed, key=lambda attempt: attempt.run.bytes, default=None)

    def run(self) -> None:
        self._try_uniform()
        while len(self.attempts) < _MOST_SIMULATIONS:
            proposals = (cheapest(self.prices, x, self._tried()) for x in self._limits())
            choice = next(filter(self._is_worth_trying, proposals), None)
            if choice is None:
                break
            self._simulate(choice)
        safest = most_accurate(self.prices)
        if not self.best and safest not in self._tried():
            self._simulate(safest)

    def _tried(self) -> list[Choice]:
        return [attempt.choice for attempt in self.attempts]

    def _try_uniform(self) -> None:
        """The yardstick for the saving, and the plan to fall back on."""
        layers, dtypes = self.prices.bytes.shape
        # An error that a vector's values share costs no KL, so there no price rules a dtype out.
        by_loss = [goal.by_loss for goal in self.prices.goals]
        most = np.where(by_loss, np.inf, self._budgeted * 100**self._doubt)
        for choice in sorted(((dtype,) * layers for dtype in range(dtypes)), key=self.prices.cost):
            hopeful = (self.prices.variance(choice) <= most).all()
            if hopeful and self.prices.allows(choice) and self._simulate(choice).passed:
                return

    def _is_worth_trying(self, choice: Choice | None) -> bool:
        if choice is None or self.best is None:
            return choice is not None
        cost = self.prices.cost(choice) / self.prices.cost(self.best.choice)
        if len(self.attempts) >= _SIMULATIONS:
            return self.best is self.uniform and cost < _WORTH_MORE_RUNS
        return cost < _WORTH_TRYING

    def _limits(self) -> Iterator[Array]:
        """The priced variances to allow next, and then bolder ones in case those save nothing.

        The first mix is hopeful, since a miss costs only a run. Each miss makes the next safer.
        """
        # An overflow says nothing of the prices' level.
        telling = [attempt for attempt in self.attempts if self.prices.allows(attempt.choice)]
        level = self._budgeted.copy()
        for goal in range(len(level) * bool(telling)):
            nearest = telling[np.argmin([abs(attempt.spares[goal]) for attempt in telling])]
            spare, variance = nearest.spares[goal], self.prices.variance(nearest.choice)[goal]
            by_loss = self.prices.goals[goal].by_loss  # then any run says more than the first guess
            if variance and (spare < _TELLING or self.prices.goals[goal].digits or by_loss):
                reach = (1e-4, 1e4) if by_loss else (1e-4, 10) if spare < _TELLING else (0.1, 2)
                level[goal] *= np.clip(variance * 100 ** min(spare, 20) / level[goal], *reach)
        mixes = [attempt.passed for attempt in telling if len(set(attempt.choice)) > 1]
        first = _HOPE[1 if any(mixes) else min(len(mixes), len(_HOPE) - 1)]
        bolder = [hope for hope in (0.0, _HOPE[0], self._doubt) if hope > first]
        # What costs as much error as a miss did is likely the same miss again.
        missed = (np.where(a.spares < 0, self.prices.variance(a.choice), np.inf) for a in telling)
        ceiling = np.maximum(0.97 * np.min([np.full_like(level, np.inf), *missed], 0), 1e-300)
        yield np.minimum(level * 100**first, ceiling)
        yield from (level * 100**hope for hope in bolder)

    def precision_of(self, choice: Choice) -> Precision:
        """The commonest dtype, and globs for the rest."""
        names = [layer.name for layer in self.reference.graph.layers]
        choice = tuple(choice[unit] for unit in self.units)
        usual, *others = (dtype for dtype, _ in Counter(choice).most_common())
        rules: dict[str, Keys] = {}
        for dtype in others:
            keys = self.tables[dtype].precision.keys
            own = {k: v for k, v in keys.items() if k == "dtype" or k in FORMAT_KEYS}
            chosen = [name for name, pick in zip(names, choice, strict=True) if pick == dtype]
            rules |= dict.fromkeys(self._globs.cover(chosen), own)
        return Precision(self.tables[usual].precision.keys, rules)

    def _simulate(self, choice: Choice) -> Attempt:
        reference, precision = self.reference, self.precision_of(choice)
        simulations = simulations_of(reference, [precision])
        found = measure(reference, simulations, f"Simulating plan {len(self.attempts) + 1}")
        if self.attempts:  # the reference is checked for the first attempt, and for the chosen one
            checked = replace(self.attempts[0].checked, simulations=simulations, measurement=found)
        else:
            checked = CheckedMeasurement.of(reference, simulations, found)
        run = checked.run(checked.figures(predicted=False)[0], trials=False)
        violations = self.budget.violations(checked.report([run]), run)
        spares = self._spares(found.runs[0].stats, run, violations)
        attempt = Attempt(choice, precision, checked, run, violations, spares)
        self.attempts.append(attempt)
        if not attempt.passed:
            self._bar_causes(attempt)
        return attempt

    def _bar_causes(self, attempt: Attempt) -> None:
        """Prices are first order, so they never learn of a flipped decision or an underflow."""
        numbers = dict(zip(self.reference.graph.modules, self.units, strict=True))
        failed = {violation.rule for violation in attempt.violations}
        if not self.prices.allows(attempt.choice):  # a known overflow explains the miss
            return
        for finding in attempt.run.findings:
            if finding.code in failed or (finding.code == "decision_flip" and finding.blamed):
                for layer in map(numbers.__getitem__, finding.blamed):
                    self.prices.barred[layer, attempt.choice[layer]] = math.nan

    def _spares(self, stats: ErrorStats, run: Run, violations: list[Violation]) -> Array:
        """As `check` would judge all the samples, and on the unseen ones alone."""
        unseen = slice(self.planned_on * self.reference.graph.rows, None)
        spares = np.array([goal.spare(run) for goal in self.prices.goals])
        for number, goal in enumerate(self.prices.goals):
            error, size = stats.error[goal.point, unseen], stats.reference[goal.point, unseen]
            if len(error) and (goal.limits.min_digits is not None or not goal.by_loss):
                kept = digits(norms(error)[0], norms(size)[0], math.inf)
                spares[number] = min(spares[number], kept - (goal.limits.min_digits or 0))
        # A miss that no price speaks of, such as one of agreement, asks for more digits everywhere.
        return np.full_like(spares, -_UNPRICED) if violations and spares.min() >= 0 else spares
