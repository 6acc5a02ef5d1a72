"""The search for word lengths. A choice gives each free word the number of its length."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.measure.errors import ErrorStats
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format, fixed_point
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import Keys, Precision
from nnprec.precision.table import Table
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.plan.counts import value_counts
from nnprec.questions.plan.fixed.hls4ml import table_recipe
from nnprec.questions.plan.fixed.magnitudes import magnitudes
from nnprec.questions.plan.fixed.margin import CONFIDENCE, FRESH, growth
from nnprec.questions.plan.fixed.request import WordRequest
from nnprec.questions.plan.fixed.words import Word, Words
from nnprec.questions.plan.goals import Goal, goals_of
from nnprec.questions.plan.kept import general_first
from nnprec.questions.plan.prices import Choice, Prices
from nnprec.questions.plan.pricing import step_variances
from nnprec.questions.plan.results import Margin
from nnprec.questions.plan.search import Attempt, Search, planned_on
from nnprec.questions.plan.solver import ANY, cheapest
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import digits_between, held_figures

_SIMULATIONS = 12  # of mixes
_WORTH_TRYING = 0.995  # of the best plan's bytes
_LAST_HOPES = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)  # digits past what the best plan has to spare


class WordSearch(Search):
    def __init__(self, reference: ReferenceModel, request: WordRequest, budget: Budget) -> None:
        self.reference, self._request = reference, request
        self._globs = GlobWriter(reference.graph.modules)
        self._sizes = magnitudes(reference, saturating=request.keys.get("overflow") != "wrap")
        self._words = Words(reference, self._sizes.roomy, request)
        in_range = self._sizes.in_range
        self._covered = Words(reference, in_range, request).ranges if in_range else {}
        self._cautious = True  # a plan must leave a margin, and pass on the unseen samples alone
        self.uniform: Attempt | None = None  # the shortest single format that passed
        super().__init__(reference, budget, self._price(budget), coarse=True)

    def run(self) -> Attempt:
        """If it must, it gives up the margin, then the spare bit, and then holding all values."""
        self._shorten()
        if not self.best:
            self._cautious = False
            self.attempts = [*map(self._judged_again, self.attempts)]
            if self.best:
                self._shorten()
        nearest = self._nearest()
        if not self.best:
            self._words, self.attempts = Words(self.reference, self._sizes.tight, self._request), []
            if self._simulate(self._equal(-1)).passed:
                self.prices = self._price(self.budget)
                self._shorten()
        self.uniform = self._shortest_single() if self.best else self._any_single()
        plans = filter(None, (self.best, self.uniform))
        return min(plans, key=lambda attempt: attempt.run.bytes, default=nearest)

    def _needs_causes(self, attempt: Attempt) -> bool:
        """A longer word is the only cure, and the prices say where."""
        return False

    def _judged_again(self, attempt: Attempt) -> Attempt:
        stats = attempt.checked.measurement.runs[0].stats
        return replace(attempt, spares=self._spares(stats, attempt.run, attempt.violations))

    def _shorten(self) -> None:
        for left in range(_SIMULATIONS, 0, -1):
            proposals = (cheapest(self.prices, x, self._ruled_out()) for x in self._limits())
            choice = next(filter(self._is_worth_trying, proposals), None)
            if not self.best and (choice is None or left == 1):
                choice = self._equal(-1)
            if choice is None or choice in self._tried():
                break
            self._simulate(choice)
        if self.best and any(goal.stepwise for goal in self._goals):
            # Prices cannot tell which mix tips a close decision, so the plainest ones are tried.
            for choice in map(self._equal, reversed(range(len(self._request.lengths)))):
                if self._is_worth_trying(choice) and self.prices.allows(choice):
                    self._simulate(choice)

    def _equal(self, length: int) -> Choice:
        """Every word at one length, each with its own binary point."""
        return (length % len(self._request.lengths),) * len(self._words.free)

    def precision_of(self, choice: Choice) -> Precision:
        return self._precision(self._formats(choice))

    def margin(self, attempt: Attempt) -> Margin | None:
        stats = attempt.checked.measurement.runs[0].stats
        margins = (x for goal in self._goals for x in self._margins(goal, stats, attempt.run))
        return max(margins, key=lambda x: x.bound / (x.limit or math.inf), default=None)

    def _formats(self, choice: Choice) -> dict[Word, Format]:
        return self._words.formats([self._request.lengths[number] for number in choice])

    def _keys(self, formats: Mapping[Word, Format]) -> Sequence[Keys]:
        found, request = [], self._request
        for number, layer in enumerate(self.reference.graph.layers):
            own = (key for key in ("storage", "weights") if (number, key) in formats)
            keys = {key: formats[number, key].name for key in own} | dict(request.kept[number])
            tabled = request.hls and "dtype" not in keys
            found.append(keys | (table_recipe(layer, {**request.keys, **keys}) if tabled else {}))
        return found

    def _precision(self, formats: Mapping[Word, Format]) -> Precision:
        """A rule for every layer, under the commonest format."""
        stored = Counter(x.name for (_, key), x in formats.items() if key == "storage")
        globs = map(self._globs.literal, self.reference.graph.modules)
        rules = general_first([*zip(globs, self._keys(formats), strict=True)], self._globs)
        return Precision({"dtype": stored.most_common(1)[0][0], **self._request.keys}, rules)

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
            variances[rows.get(word, 0)] += prices  # a kept layer adds the same at every length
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
            stepwise = [goal.stepwise for goal in self.prices.goals]
            level = np.where(stepwise, self._level(self.attempts), level)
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

    def _shortest_single(self) -> Attempt | None:
        """By bisection, with the same room and the same margin as the plan."""
        formats = [*filter(None, map(self._words.single, self._request.lengths))]
        attempt = cache(self._in_single)
        first = bisect_left(formats, True, key=lambda format: attempt(format).passed)
        return attempt(formats[first]) if first < len(formats) else None

    def _any_single(self) -> Attempt | None:
        """With any binary point, since saturation may do no harm."""
        bits = self._request.lengths[-1]
        formats = (fixed_point(whole, bits - whole) for whole in range(bits, 0, -1))
        return next((x for x in map(self._in_single, formats) if x.passed), None)

    def _in_single(self, format: Format) -> Attempt:
        return self._confirm((), self._precision(dict.fromkeys(self._words.ranges, format)))

    def _margins(self, goal: Goal, stats: ErrorStats, run: Run) -> list[Margin]:
        """Beside each `max_abs_error` that the goal has."""
        reference, layer = self.reference, [*run.layers, *run.outputs][goal.point]
        samples = reference.model.samples.count
        values = max(reference.points[goal.point].size / reference.graph.rows, 1)
        factor = growth(stats.error[goal.point], values * samples)
        figures = (x for x in held_figures(goal.limits, layer) if x.key == "max_abs_error")
        return [
            Margin(
                samples=FRESH * samples,
                confidence=CONFIDENCE,
                measured=x.figure,
                bound=x.figure * factor,
                limit=x.limit,
            )
            for x in figures
            if x.figure is not None
        ]

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        return super().violations(checked, run) or [*self._uncovered(checked.simulations[0].table)]

    def _uncovered(self, table: Table) -> Iterator[Violation]:
        """The samples may fill only a part of the converter's range, so `check` cannot tell."""
        for (layer, key), needed in self._covered.items():
            name, format = table.graph.layers[layer].name, table.layers[layer].storage
            if key == "storage" and not needed.reaches(format):
                yield Violation(
                    dtype=table.precision.dtype,
                    layer=name,
                    rule="range",
                    criterion="range",
                    value=needed.reach,
                    limit=format.largest,
                    blame=name,
                    message=f"{name} reaches {needed.reach:.3g} within the range of `quantize`, "
                    f"and {format.name} ends at {format.largest:.3g}",
                )

    def _spares(self, stats: ErrorStats, run: Run, violations: list[Violation]) -> Array:
        spares = super()._spares(stats, run, violations)
        if not self._cautious:
            return spares if violations else np.maximum(spares, 0)
        for number, goal in enumerate(self.prices.goals):
            for x in self._margins(goal, stats, run):
                spares[number] = min(spares[number], digits_between(x.bound, x.limit, math.ulp(0)))
        return spares
