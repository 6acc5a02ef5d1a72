"""Solves for a plan, simulates it, corrects the prices' level by what it kept, and repeats."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnprec.analysis.budget import Budget
from nnprec.analysis.digits import digits
from nnprec.analysis.globs import short_globs
from nnprec.analysis.planning.prices import Choice, overflows, price
from nnprec.analysis.planning.solver import cheapest, most_accurate
from nnprec.analysis.results import Report, Run, Violation
from nnprec.analysis.study import Survey
from nnprec.analysis.subject import Subject
from nnprec.analysis.sweep import Progress, sweep
from nnprec.analysis.trust import assess
from nnprec.engine.calibration import build_tables
from nnprec.engine.precision import FORMAT_KEYS, Keys, Precision
from nnprec.engine.simulation import Simulation
from nnprec.engine.table import Table
from nnprec.numerics.norms import norms

_SIMULATIONS = 6
_MOST_SIMULATIONS = 12  # while no plan has passed
_HOPE = (0.04, 0.01, -0.02, -0.07, -0.15, -0.3, -0.6)  # digits, by the mixes that have failed
_WORTH_TRYING = 0.995  # of the best plan's bytes
_FEWEST_TO_SPLIT = 32
_MOST_TO_PLAN_ON = 1024


@dataclass(frozen=True)
class Attempt:
    choice: Choice
    precision: Precision
    survey: Survey
    run: Run
    violations: list[Violation]
    spare: float  # digits above the budget; negative if below

    @property
    def passed(self) -> bool:
        return not self.violations and self.spare >= 0


class Search:
    def __init__(
        self,
        subject: Subject,
        tables: Sequence[Table],
        budget: Budget,
        min_digits: float,
        progress: Progress | None,
    ) -> None:
        self.subject, self.tables, self.budget = subject, tables, budget
        self.min_digits, self.progress = min_digits, progress
        count = subject.model.evaluations
        self.planned_on = count if count < _FEWEST_TO_SPLIT else min(count // 2, _MOST_TO_PLAN_ON)
        self.prices = price(subject, tables, range(self.planned_on), progress)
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
        while len(self.attempts) < (_SIMULATIONS if self.best else _MOST_SIMULATIONS):
            choice = cheapest(self.prices, self._limit())
            if choice is None or not self._worth_trying(choice):
                break
            self._simulate(choice)
        safest = most_accurate(self.prices)
        if not self.best and all(attempt.choice != safest for attempt in self.attempts):
            self._simulate(safest)

    def _try_uniform(self) -> None:
        """The yardstick for the saving, and the plan to fall back on."""
        layers, dtypes = self.prices.bytes.shape
        for choice in sorted(((dtype,) * layers for dtype in range(dtypes)), key=self.prices.cost):
            hopeful = self.prices.variance(choice) <= 100 ** (_HOPE[0] - self.min_digits)
            if hopeful and self.prices.allows(choice) and self._simulate(choice).passed:
                return

    def _worth_trying(self, choice: Choice) -> bool:
        if any(attempt.choice == choice for attempt in self.attempts):
            return False
        best = self.best
        return not best or self.prices.cost(choice) < _WORTH_TRYING * self.prices.cost(best.choice)

    def _limit(self) -> float:
        """The priced variance to allow next: hopeful at first, since a miss costs only a run."""
        # An overflow says nothing of the prices' level.
        telling = [attempt for attempt in self.attempts if self.prices.allows(attempt.choice)]
        failed = [self.prices.variance(attempt.choice) for attempt in telling if not attempt.passed]
        limit = priced = math.pow(100, -self.min_digits)
        nearest = min(telling, key=lambda attempt: abs(attempt.spare), default=None)
        if nearest and (variance := self.prices.variance(nearest.choice)):
            reached = variance * math.pow(100, min(nearest.spare, 20))
            limit = min(max(reached, priced / 100), priced * 2)
        mixes = [attempt.passed for attempt in telling if len(set(attempt.choice)) > 1]
        hope = _HOPE[1 if any(mixes) else min(len(mixes), len(_HOPE) - 1)]
        return max(min([limit * math.pow(100, hope), *(0.99 * x for x in failed)]), 1e-300)

    def precision_of(self, choice: Choice) -> Precision:
        """The commonest dtype, and globs for the rest."""
        names = [layer.name for layer in self.subject.graph.layers]
        usual, *others = (dtype for dtype, _ in Counter(choice).most_common())
        rules: dict[str, Keys] = {}
        for dtype in others:
            keys = self.tables[dtype].precision.keys
            own = {k: v for k, v in keys.items() if k == "dtype" or k in FORMAT_KEYS}
            chosen = [name for name, pick in zip(names, choice, strict=True) if pick == dtype]
            rules |= dict.fromkeys(short_globs(chosen, names), own)
        return Precision(self.tables[usual].precision.keys, rules)

    def _simulate(self, choice: Choice) -> Attempt:
        subject, model, precision = self.subject, self.subject.model, self.precision_of(choice)
        (table,), _ = build_tables(model, subject.program, [precision])
        stage = f"Simulating plan {len(self.attempts) + 1}"
        simulation = Simulation(subject.program, table, model.seed)
        found = sweep(subject, [simulation], predict=False, progress=self.progress, stage=stage)
        survey = Survey(subject, found, assess(subject, found))
        run = survey.run(found.readings[0], trials=False)
        violations = self.budget.violations(survey.report([run]), run)
        attempt = Attempt(choice, precision, survey, run, violations, 0.0)
        attempt = replace(attempt, spare=self._spare(attempt))
        self.attempts.append(attempt)

        self.prices.barred.update(overflows(subject, self.tables, found.peaks))
        numbers = {layer.name: number for number, layer in enumerate(subject.graph.layers)}
        for finding in run.findings:
            ranged = finding.code not in ("cancellation", "feature_lost", "invalid")
            if finding.severity == "error" and ranged and self.prices.allows(choice):
                layer = numbers[finding.layer]
                self.prices.barred[layer, choice[layer]] = math.nan
        return attempt

    def _spare(self, attempt: Attempt) -> float:
        """As `check` would judge all the samples, and on the unseen ones alone."""
        kept = [
            output.digits_interval[0] if output.digits_interval else output.worst_sample_digits or 0
            for output in attempt.run.outputs
        ]
        tally, first = attempt.survey.sweep.readings[0].tally, len(self.subject.layers)
        unseen = slice(self.planned_on * self.subject.graph.rows, None)
        for error, size in zip(tally.error[first:], tally.reference[first:], strict=True):
            if len(error[unseen]):
                kept.append(digits(norms(error[unseen])[0], norms(size[unseen])[0], math.inf))
        spare = min(kept) - self.min_digits
        shortfalls = [
            -abs(violation.value - violation.limit)
            if violation.value is not None and violation.limit is not None
            else -_HOPE[0] * 5
            for violation in attempt.violations
        ]
        return min([spare, *shortfalls])

    def report(self, attempt: Attempt) -> Report:
        """With the prediction and the shares, which the search itself had no need of."""
        (reading,) = attempt.survey.sweep.readings
        found = sweep(self.subject, [reading.simulation], measure=False, progress=self.progress)
        (predicted,) = found.readings
        reading.predicted, reading.echoes = predicted.predicted, predicted.echoes
        reading.variances = predicted.variances
        return attempt.survey.report([attempt.survey.run(reading, trials=False)])
