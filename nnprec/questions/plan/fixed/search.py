"""The search for word lengths. A choice gives each free word the number of its length."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.measure.errors import ErrorStats
from nnprec.measure.measurement import measure
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.precision.glob_writer import GlobWriter
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.budget.gate import Budget, held_against
from nnprec.questions.plan.counts import value_counts
from nnprec.questions.plan.fixed.hls4ml import table_recipe
from nnprec.questions.plan.fixed.margin import CONFIDENCE, FRESH, growth
from nnprec.questions.plan.fixed.request import WordRequest
from nnprec.questions.plan.fixed.words import Word, Words
from nnprec.questions.plan.goals import Goal, digits_between, goals_of
from nnprec.questions.plan.prices import Choice, Prices
from nnprec.questions.plan.pricing import step_variances
from nnprec.questions.plan.results import Margin
from nnprec.questions.plan.search import Attempt, Search, planned_on
from nnprec.questions.plan.solver import ANY, cheapest
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation

_SIMULATIONS = 12  # of mixes
_WORTH_TRYING = 0.995  # of the best plan's bytes
_LAST_HOPES = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)  # digits past what the best plan has to spare


class WordSearch(Search):
    def __init__(self, reference: ReferenceModel, request: WordRequest, budget: Budget) -> None:
        self.reference, self._request = reference, request
        self._globs = GlobWriter(reference.graph.modules)
        self._words = Words(reference, measure(reference, [], "Finding ranges").peaks, request)
        self.uniform: Attempt | None = None  # the shortest single format that passed
        super().__init__(reference, budget, self._price(budget), coarse=True)

    def run(self) -> Attempt:
        longest = (len(self._request.lengths) - 1,) * len(self._words.free)
        while len(self.attempts) < _SIMULATIONS:
            proposals = (cheapest(self.prices, x, self._ruled_out()) for x in self._limits())
            choice = next(filter(self._is_worth_trying, proposals), None)
            if not self.best and (choice is None or len(self.attempts) == _SIMULATIONS - 1):
                choice = longest
            if choice is None or choice in self._tried():
                break
            self._simulate(choice)
        if not self.best:
            return self._nearest()
        self._find_uniform()
        return min(filter(None, (self.best, self.uniform)), key=lambda attempt: attempt.run.bytes)

    def precision_of(self, choice: Choice) -> Precision:
        return self._precision(self._formats(choice))

    def margin(self, attempt: Attempt) -> Margin | None:
        stats = attempt.checked.measurement.runs[0].stats
        margins = (x for goal in self._goals for x in self._margins(goal, stats, attempt.run))
        return max(margins, key=lambda x: x[0].bound / (x[1] or math.inf), default=(None,))[0]

    def _formats(self, choice: Choice) -> dict[Word, Format]:
        return self._words.formats([self._request.lengths[number] for number in choice])

    def _keys(self, formats: Mapping[Word, Format]) -> list[dict[str, str]]:
        found = []
        for number, layer in enumerate(self.reference.graph.layers):
            own = (key for key in ("storage", "weights") if (number, key) in formats)
            keys = {key: formats[number, key].name for key in own}
            recipe = (
                table_recipe(layer, keys | dict(self._request.keys)) if self._request.hls else {}
            )
            found.append(keys | recipe)
        return found

    def _precision(self, formats: Mapping[Word, Format]) -> Precision:
        """A rule for every layer, under the commonest format."""
        keys = self._keys(formats)
        usual = Counter(each["storage"] for each in keys).most_common(1)[0][0]
        globs = map(self._globs.literal, self.reference.graph.modules)
        # A name is also a glob for the layers under it, so the more general rules come first.
        rules = sorted(zip(globs, keys, strict=True), key=lambda x: -len(self._globs.matched(x[0])))
        return Precision({"dtype": usual, **self._request.keys}, dict(rules))

    def _price(self, budget: Budget) -> Prices:
        """Each free word at each length, with the words that follow it."""
        reference, words, lengths = self.reference, self._words, self._request.lengths
        columns = [words.formats([bits] * len(words.free)) for bits in lengths]
        tables = reference.calibration.tables([*map(self._precision, columns)])
        # A word is priced as if what it rounds had digits to spare, since its neighbours will vary.
        tables = [replace(table, steps={}) for table in tables]
        self._goals = goals_of(reference, budget, tables)
        steps = step_variances(reference, tables, self._goals, planned_on(reference))
        rows = {word: number for number, word in enumerate(words.free)}
        variances = np.zeros((len(rows), len(lengths), len(steps.goals)))
        for index, prices in steps.own.items():
            node = reference.graph.nodes[index]
            word = node.layer, "storage"
            if node.role == Role.WEIGHTS:
                word = words.leader((node.layer, "weights"))
            if word in rows:
                variances[rows[word]] += prices
        counts = dict(zip(("storage", "weights"), value_counts(reference.program), strict=True))
        bytes, barred = np.zeros(variances.shape[:2]), {}
        for column, formats in enumerate(columns):
            for word, format in formats.items():
                place = rows[words.leader(word)], column
                bytes[place] += counts[word[1]][word[0]] * format.bits / 8
                if not words.ranges[word].fits(format):
                    barred[place] = words.ranges[word].reach
        # If no length has room to spare, the longest may still hold the values themselves.
        barred = {place: x for place, x in barred.items() if place[1] < len(lengths) - 1}
        holds = np.ones((len(lengths), len(lengths)), bool)  # inputs are read as they were written
        return Prices(steps.goals, bytes, np.nan_to_num(variances, nan=np.inf), {}, holds, barred)

    def _limits(self) -> Iterator[Array]:
        """Then bolder ones still: a worst error strays further from its price than digits do."""
        yield from super()._limits()
        if best := self.best:
            level = self.prices.variance(best.choice) * 100 ** best.spares.clip(max=20)
            yield from (np.maximum(level, 1e-300) * 100**hope for hope in _LAST_HOPES)

    def _ruled_out(self) -> list[Choice]:
        """After a miss, lengthening only words that add less error than it was off by is no use."""
        found = []
        for attempt in self.attempts:
            choice, goal = np.array(attempt.choice), attempt.spares.argmin()
            parts = self.prices.variances[np.arange(len(choice)), choice, goal]
            order, excess = np.argsort(parts)[:-1], 1 - 100 ** min(attempt.spare, 0)
            choice[order[parts[order].cumsum() < excess * parts.sum()]] = ANY
            found.append(tuple(choice.tolist()))
        return found

    def _is_worth_trying(self, choice: Choice | None) -> bool:
        if choice is None or self.best is None:
            return choice is not None
        return self.prices.cost(choice) < _WORTH_TRYING * self.prices.cost(self.best.choice)

    def _find_uniform(self) -> None:
        """By bisection, with the same room and the same margin as the plan."""
        formats = [*filter(None, map(self._words.single, self._request.lengths))]

        @cache
        def attempt(format: Format) -> Attempt:
            return self._confirm((), self._precision(dict.fromkeys(self._words.ranges, format)))

        first = bisect_left(formats, True, key=lambda format: attempt(format).passed)
        self.uniform = attempt(formats[first]) if first < len(formats) else None

    def _margins(self, goal: Goal, stats: ErrorStats, run: Run) -> list[tuple[Margin, float]]:
        """Beside each `max_abs_error` that the goal has."""
        reference, layer = self.reference, [*run.layers, *run.outputs][goal.point]
        samples = reference.model.samples.count
        values = max(reference.size(reference.points[goal.point]) / reference.graph.rows, 1)
        factor = growth(stats.error[goal.point], values * samples)
        return [
            (
                Margin(
                    samples=FRESH * samples, confidence=CONFIDENCE, measured=x, bound=x * factor
                ),
                limit,
            )
            for key, limit, x, _ in held_against(goal.limits, layer)
            if key == "max_abs_error" and x is not None
        ]

    def _spare(self, goal: Goal, stats: ErrorStats, run: Run) -> float:
        margins = self._margins(goal, stats, run)
        spares = (digits_between(x.bound, limit, math.ulp(0)) for x, limit in margins)
        return min([goal.spare(run), *spares])

    def _violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        stats = checked.measurement.runs[0].stats
        return super()._violations(checked, run) or [
            Violation(
                dtype=run.dtype,
                layer=(name := [*run.layers, *run.outputs][goal.point].name),
                rule="max_abs_error",
                value=margin.bound,
                limit=limit,
                blame=None,
                message=f"{name} is off by up to {margin.measured:.3g}, which leaves no margin: "
                f"{margin.samples:,} fresh samples may reach {margin.bound:.3g}",
            )
            for goal in self._goals
            for margin, limit in self._margins(goal, stats, run)
            if margin.bound > limit
        ]
