"""The space of `plan --dtype fixed`: a length for each word, for the fewest bytes.

A plan takes three precautions, and gives them up in this order if the budget leaves it no choice:
a margin under `max_abs_error` for fresh samples, a spare integer bit, and holding every value.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import NormalDist

import numpy as np

from nnprec.engine.cost import result_counts, stored_tensors
from nnprec.engine.program import Program
from nnprec.firmware.translation import translate
from nnprec.graph.nodes import Role
from nnprec.measure.errors import ErrorStats
from nnprec.measure.readings import simulation_of, simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format, fixed_point
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import Keys, Precision
from nnprec.precision.table import Table
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.plan.firmware import FirmwareKeys
from nnprec.questions.plan.hls4ml import table_recipe
from nnprec.questions.plan.prices import Choice, Goal, Prices, goals_of, planned_on, step_variances
from nnprec.questions.plan.request import WordRequest, general_first
from nnprec.questions.plan.results import Margin, Plan
from nnprec.questions.plan.search import (
    MOST_ATTEMPTS,
    Attempt,
    Confirmer,
    PlanSearch,
    Space,
    corrected_variances,
    price_doubt,
    variance_limits,
)
from nnprec.questions.plan.solver import ANY, cheapest
from nnprec.questions.plan.structure import accumulators
from nnprec.questions.plan.words import Word, WordFormats, reaches_of
from nnprec.reference.model import ReferenceModel
from nnprec.results import OutputResult, Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import digits_between, held_figures

# Digits beyond those that the best plan has to spare, up to one bit. A worst error strays that far
# from its price, so a choice that is priced over the budget may still pass.
_STRAYS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)

_FRESH, _CONFIDENCE = 10, 0.95  # the margin is for so many times the samples that were run
_FEWEST_TO_FIT = 32  # samples, for the shape of their tail


class WordLengthSpace(Space):
    """A choice gives each free word the number of its length."""

    # Another length for one word changes every later rounding, so a choice near a miss may pass,
    # and a plan shrinks by many small steps.
    enough_attempts = MOST_ATTEMPTS
    least_gain = 0.005

    def __init__(self, reference: ReferenceModel, request: WordRequest, budget: Budget) -> None:
        super().__init__(reference, budget)
        self._request, self._globs = request, GlobWriter(reference.graph.modules)
        self._reaches = reaches_of(reference, saturating=request.keys.get("overflow") != "wrap")
        self._firmware = FirmwareKeys(reference, request) if request.accumulator_bits else None
        if self._firmware:
            self._reaches = self._firmware.in_words(self._reaches)
        in_range = self._reaches.in_range
        self._covered = WordFormats(reference, in_range, request).ranges if in_range else {}
        self._cautious = True  # a plan must leave a margin, and pass on the unseen samples alone
        self._hold(self._reaches.roomy)

    def _hold(self, reaches: Mapping[int, float]) -> None:
        """Gives the words the integer bits for these magnitudes, and prices them so."""
        reference = self.reference
        self._words = words = WordFormats(reference, reaches, self._request)
        columns = [words.formats([bits] * len(words.free)) for bits in self._request.lengths]
        tables = reference.calibration.tables([*map(self._precision, columns)])
        if self._firmware:
            translate(simulation_of(reference, tables[0]))  # refuses a layer that C cannot repeat
        # A word is priced as if what it rounds had digits to spare, since its neighbours will vary.
        tables = [replace(table, steps={}) for table in tables]
        self._goals = goals_of(reference, self.budget, tables)
        self.prices = _prices(reference, words, columns, tables, self._goals)

    def find(self, confirmer: Confirmer) -> tuple[Attempt, Plan | None]:
        search = PlanSearch(self, confirmer)
        self._shorten(search)
        if not search.best:
            self._cautious = False
            search = PlanSearch(self, confirmer, search.attempts)
            if search.best:
                self._shorten(search)
        nearest = search.nearest
        if not search.best:
            self._hold(self._reaches.tight)
            search = PlanSearch(self, confirmer)
            if search.attempt(self.fallback()).passed:
                self._shorten(search)
        single = self._shortest_single(confirmer) if search.best else self._any_single(confirmer)
        chosen = min(filter(None, (search.best, single)), key=self.measured_cost, default=None)
        if not chosen:
            return nearest, None
        chosen = self._with_small_tables(confirmer, chosen)
        return chosen, self._described(confirmer.plan(chosen, single), chosen)

    def _with_small_tables(self, confirmer: Confirmer, chosen: Attempt) -> Attempt:
        """Tables start as fine as their words are, and have no price. The budget may allow coarser
        ones, above all with the longest words, which can then cost less than the entries do.
        """
        if not (firmware := self._firmware):
            return chosen

        def coarsest(choice: Choice, precision: Precision) -> Attempt | None:
            coarser = firmware.with_coarser_tables(precision)
            attempt = cache(lambda x: self.judged(choice, coarser[x], *confirmer.run(coarser[x])))
            passing = bisect_left(range(len(coarser)), True, key=lambda x: not attempt(x).passed)
            return attempt(passing - 1) if passing else None

        def memory(attempt: Attempt) -> int:
            routine = translate(attempt.checked.simulations[0])
            return routine.flash_bytes + routine.ram_bytes

        found = [chosen, coarsest(chosen.choice, chosen.precision)]
        if (longest := self.fallback()) != chosen.choice:
            found.append(coarsest(longest, self.precision_of(longest)))
        return min(filter(None, found), key=memory)

    def _shorten(self, search: PlanSearch) -> None:
        search.run()
        if search.best and any(goal.stepwise for goal in self._goals):
            # Prices cannot tell which mix tips a close decision, so the plainest ones are tried.
            search.try_each(filter(self.prices.allows, reversed(self.prices.singles)))

    def proposals(self, search: PlanSearch) -> Iterator[Choice | None]:
        ruled_out = [*map(self._like, search.attempts)]
        for limits in self._variance_limits(search):
            yield cheapest(self.prices, limits, ruled_out)

    def _variance_limits(self, search: PlanSearch) -> Iterator[Array]:
        prices, doubt = self.prices, price_doubt(self.reference, coarse=True)
        yield from variance_limits(prices, search.attempts, doubt)
        if best := search.best:
            level = prices.variance(best.choice) * 100 ** best.spares.clip(max=20)
            stepwise = [goal.stepwise for goal in prices.goals]
            level = np.where(stepwise, corrected_variances(prices, search.attempts), level)
            yield from (np.maximum(level, 1e-300) * 100**stray for stray in _STRAYS)

    def _like(self, attempt: Attempt) -> Choice:
        """The attempt's choice, with `ANY` for the words that together add less error than it
        missed by. To lengthen only those would be no use.
        """
        choice, goal = np.array(attempt.choice), attempt.spares.argmin()
        parts = self.prices.variances[np.arange(len(choice)), choice, goal]
        order, excess = np.argsort(parts)[:-1], 1 - 100 ** min(attempt.spare, 0)
        choice[order[parts[order].cumsum() < excess * parts.sum()]] = ANY
        return tuple(choice.tolist())

    def fallback(self) -> Choice:
        """Every word at the longest length, each with its own binary point."""
        return self.prices.singles[-1]

    def _shortest_single(self, confirmer: Confirmer) -> Attempt | None:
        """One format for every word, by bisection, with the same precautions as the plan."""
        formats = [*filter(None, map(self._words.single, self._request.lengths))]
        attempt = cache(partial(self._in_single, confirmer))
        first = bisect_left(formats, True, key=lambda format: attempt(format).passed)
        return attempt(formats[first]) if first < len(formats) else None

    def _any_single(self, confirmer: Confirmer) -> Attempt | None:
        """With any binary point, since saturation may do no harm."""
        bits = self._request.lengths[-1]
        formats = (fixed_point(whole, bits - whole) for whole in range(bits, 0, -1))
        attempts = (self._in_single(confirmer, format) for format in formats)
        return next((attempt for attempt in attempts if attempt.passed), None)

    def _in_single(self, confirmer: Confirmer, format: Format) -> Attempt:
        precision = self._precision(dict.fromkeys(self._words.ranges, format), shorten=False)
        return self.judged((), precision, *confirmer.run(precision))

    def precision_of(self, choice: Choice) -> Precision:
        return self._precision(self._words.formats([self._request.lengths[x] for x in choice]))

    def _precision(self, formats: Mapping[Word, Format], shorten: bool = True) -> Precision:
        """A rule for every layer, under the commonest format. For C, it may `shorten` weights."""
        request, firmware, rules = self._request, self._firmware, list[Keys]()
        for number, layer in enumerate(self.reference.graph.layers):
            own = (key for key in ("storage", "weights") if (number, key) in formats)
            keys = {key: formats[number, key].name for key in own} | dict(request.kept[number])
            if request.hls and "dtype" not in keys:
                keys |= table_recipe(layer, {**request.keys, **keys})
            if firmware:
                keys |= firmware.of_layer(number, keys)
            rules.append(keys)
        stored = Counter(x.name for (_, key), x in formats.items() if key == "storage")
        shared = {"dtype": stored.most_common(1)[0][0], **request.keys}
        globs = [self._globs.literal(layer.name) for layer in self.reference.graph.layers]
        while True:
            precision = Precision(
                shared, general_first(zip(globs, rules, strict=True), self._globs)
            )
            if not (firmware and shorten):
                return precision
            shortened = firmware.shortened(simulations_of(self.reference, [precision])[0], rules)
            if shortened == rules:
                return precision
            rules = shortened

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        (simulation,) = checked.simulations
        too_wide = [*self._firmware.violations(simulation)] if self._firmware else []
        missed = [*too_wide, *super().violations(checked, run)]
        return missed or [*self._uncovered(simulation.table, run)]

    def _uncovered(self, table: Table, run: Run) -> Iterator[Violation]:
        """The samples may fill only a part of the inputs' range, so `check` cannot tell."""
        overflowing = run.worst_case.overflowing if run.worst_case else []
        proved = {x.name: x.proved_range for x in run.layers if x.name in overflowing}
        for (layer, key), needed in self._covered.items():
            name, format = table.graph.layers[layer].name, table.layers[layer].storage
            if table.layers[layer].wrap and (ends := proved.get(name)):
                needed = replace(needed, reach=max(map(abs, ends)))
            if key == "storage" and not needed.reaches(format):
                yield Violation(
                    dtype=table.precision.dtype,
                    layer=name,
                    rule="range",
                    criterion="range",
                    value=needed.reach,
                    limit=format.largest,
                    blame=name,
                    message=f"{name} reaches {needed.reach:.3g} within the inputs' range, "
                    f"and {format.name} ends at {format.largest:.3g}",
                )

    def spares(self, stats: ErrorStats, run: Run, missed: list[Violation]) -> Array:
        spares = super().spares(stats, run, missed)
        if not self._cautious:
            return spares if missed else np.maximum(spares, 0)
        for number, goal in enumerate(self.prices.goals):
            for x in self._margins(goal, stats, run):
                spares[number] = min(spares[number], digits_between(x.bound, x.limit, math.ulp(0)))
        return spares

    def _margins(self, goal: Goal, stats: ErrorStats, run: Run) -> list[Margin]:
        """Beside each `max_abs_error` that the goal has, unless it was searched for in a range."""
        reference, layer = self.reference, [*run.layers, *run.outputs][goal.point]
        if isinstance(layer, OutputResult) and layer.worst_error is not None:
            return []
        samples = reference.model.samples.count
        values = max(reference.points[goal.point].size / reference.graph.rows, 1)
        factor = growth(stats.error[goal.point], values * samples)
        figures = (x for x in held_figures(goal.limits, layer) if x.key == "max_abs_error")
        return [
            Margin(
                samples=_FRESH * samples,
                confidence=_CONFIDENCE,
                measured=x.figure,
                bound=x.figure * factor,
                limit=x.limit,
            )
            for x in figures
            if x.figure is not None
        ]

    def _described(self, plan: Plan, chosen: Attempt) -> Plan:
        graph, precision, checked = self.reference.graph, chosen.precision, chosen.checked
        rules = {name: precision.rule_for(name, module) for name, module in graph.modules.items()}
        widths = accumulators(self.reference, checked.simulations[0].table)
        if self._firmware:  # the C's own bounds are tighter, and know of the input's `shifts`
            routine = translate(checked.simulations[0])
            widths = {i: replace(x, bits=routine.widths.get(i, 0)) for i, x in widths.items()}
            plan = replace(plan, firmware=routine.figures())
        stats = checked.measurement.runs[0].stats
        margins = (x for goal in self._goals for x in self._margins(goal, stats, chosen.run))
        return replace(
            plan,
            layers={name: dict(precision.layers[rule]) for name, rule in rules.items() if rule},
            accumulators={graph.layers[layer].name: width for layer, width in widths.items()},
            margin=max(margins, key=lambda x: x.bound / (x.limit or math.inf), default=None),
        )


def _prices(
    reference: ReferenceModel,
    words: WordFormats,
    columns: Sequence[Mapping[Word, Format]],
    tables: Sequence[Table],
    goals: list[Goal],
) -> Prices:
    """Of each free word at each length, with the words that follow it. A length has one of the
    `columns`, in which all free words have it, and one of the `tables`.
    """
    steps = step_variances(reference, tables, goals, planned_on(reference))
    rows = {word: number for number, word in enumerate(words.free)}
    variances = np.zeros((len(rows), len(columns), len(steps.goals)))
    for index, prices in steps.own.items():
        node = reference.graph.nodes[index]
        word = node.layer, "storage"
        if node.role == Role.WEIGHTS:
            word = words.leader((node.layer, "weights"))
        variances[rows.get(word, 0)] += prices  # a kept layer adds the same at every length
    counts, bytes, barred = _value_counts(reference.program), np.zeros(variances.shape[:2]), {}
    for column, formats in enumerate(columns):
        for word, format in formats.items():
            place = rows[words.leader(word)], column
            bytes[place] += counts.get(word, 0) * format.bits / 8
            # If no length has room to spare, the longest may still hold the values themselves.
            if not words.ranges[word].fits(format) and column < len(columns) - 1:
                barred[place] = words.ranges[word].reach
    holds = np.ones((len(columns), len(columns)), bool)  # inputs are read as they were written
    return Prices(steps.goals, bytes, np.nan_to_num(variances, nan=np.inf), {}, holds, barred)


def _value_counts(program: Program) -> dict[Word, float]:
    """How many values each word stores. A tensor that layers share counts in the first."""
    counts = {(layer, "storage"): count for layer, count in enumerate(result_counts(program))}
    counted = set()
    for cast, leaf in stored_tensors(program):
        key = "weights" if cast.role == Role.WEIGHTS else "storage"
        if (leaf.index, key) not in counted:
            counted.add((leaf.index, key))
            counts[cast.layer, key] = counts.get((cast.layer, key), 0) + leaf.size
    return counts


def growth(errors: Array, values: float) -> float:
    """How many times larger the worst error may be in fresh samples than in those that were run.

    `errors` holds a norm for each sample, or group of them, over so many `values` in all. The k
    largest exceed the next, u, by b on average. If the tail falls as exp(-x / b), one of f times as
    many passes u + b ln(k f / p) with the chance p. A normal tail falls faster, which leaves room
    for errors whose size differs from sample to sample.
    """
    rarity, ranked = _FRESH / (1 - _CONFIDENCE), np.sort(errors)[::-1]
    normal = _normal_peak(values * rarity) / _normal_peak(values)
    if len(ranked) < _FEWEST_TO_FIT or not 0 < ranked[0] < math.inf:
        return normal
    k = math.isqrt(len(ranked))
    level = ranked[k] + (ranked[:k].mean() - ranked[k]) * math.log(k * rarity)
    # A norm of several values varies less than the largest of them does.
    return max(float(level / ranked[0]), normal if values > len(ranked) else 1.0)


def _normal_peak(count: float) -> float:
    """The typical largest magnitude among so many standard normal values."""
    return -NormalDist().inv_cdf(0.5 / (count + 1))
