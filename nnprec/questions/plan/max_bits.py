"""The space of `plan --max-bits`: the same dtypes, for the least error within so many bits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.cost import layer_bytes, parameter_counts, stored_tensors, total_bytes
from nnprec.engine.effort import is_large
from nnprec.engine.program import SMALL_CONSTANT, Program
from nnprec.graph.nodes import Graph
from nnprec.graph.products import heads
from nnprec.measure.errors import ErrorStats
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision, Resolved
from nnprec.precision.rules import Quantize, Round, Rule
from nnprec.precision.table import Table, resolve_layers
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.analyze.summary import kept_digits
from nnprec.questions.plan.dtypes import DtypeSpace, own_keys, units_of
from nnprec.questions.plan.prices import Choice
from nnprec.questions.plan.results import Plan
from nnprec.questions.plan.search import Attempt, Confirmer, PlanSearch
from nnprec.questions.plan.solver import most_accurate_within, smallest
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget

_UNUSABLE = ("no_digits", "not_finite", "cannot_run")
_FAR_FINER = 3  # bits, which leave a 64th of the variance: less than the noise in a price


class MaxBitsSpace(DtypeSpace):
    def __init__(
        self,
        reference: ReferenceModel,
        candidates: Sequence[Precision],
        budget: Budget,
        max_bits: float,
        *,
        tf32_off: bool = False,
    ) -> None:
        program = reference.program
        self._max_bits, self._parameters = max_bits, sum(parameter_counts(program))
        super().__init__(reference, candidates, budget, tf32_off=tf32_off)
        self._most_bytes = max_bits * self._parameters / 8
        self._sizes = _weight_bytes(program, self._units, [x.layers for x in self._tables])
        self._answers: dict[frozenset[tuple[int, int]], Choice | None] = {}  # by what is barred

    def _units_of_layers(self) -> list[int]:
        return _tied_units(self.reference.program)

    def _as_priced(self, candidate: Precision) -> Precision:
        return _with_head(candidate, self.reference.program)

    def _worth_pricing(self, tables: Sequence[Table]) -> Sequence[Table]:
        """Pricing a rounding of weights takes a product, which a large model is spared where it
        can decide nothing: in a format too wide to fit, and far finer than any scaled one.
        """
        rules = (rule for table in tables for rule in table.rules.values())
        scaled = [rule.rounding.format.precision for rule in rules if type(rule) is Quantize]
        program = self.reference.program
        if not (scaled and is_large(program)):
            return tables
        fine, nodes = max(scaled) + _FAR_FINER, program.graph.nodes
        weights = {i for i in program.frozen if nodes[i].size > SMALL_CONSTANT}

        def is_slight(index: int, rule: Rule) -> bool:
            format = rule.rounding.format
            is_plain = type(rule) is Round and not format.fixed and index in weights
            return is_plain and format.bits > self._max_bits and format.precision >= fine

        return [
            replace(table, rules={i: x for i, x in table.rules.items() if not is_slight(i, x)})
            for table in tables
        ]

    def find(self, confirmer: Confirmer) -> tuple[Attempt, Plan | None]:
        search = self._searched(confirmer)
        if not (best := search.best):
            return min(search.attempts, key=self.measured_cost), None
        plan = confirmer.plan(best, search.best_single)
        return best, self._described(plan, best.choice, best.choice)

    def singles(self) -> Iterator[Choice]:
        """The most accurate that fits. The search needs none, so a large model is spared it."""
        if not is_large(self.reference.program) and (single := self._single()):
            yield single

    def proposals(self, search: PlanSearch) -> Iterator[Choice | None]:
        """Only one, until a miss rules out a part of it."""
        if (barred := frozenset(self.prices.barred)) not in self._answers:
            self._answers[barred] = self._most_accurate()
        yield self._answers[barred]

    def _single(self) -> Choice | None:
        fitting = (x for x in self.prices.singles if self.prices.allows(x) and self._excess(x) <= 0)
        return min(fitting, key=self.prices.load, default=None)

    def _most_accurate(self) -> Choice | None:
        """A number that layers share is priced once, but is stored in each format that they use. So
        an answer may be too large, and then the solver is asked again for fewer bytes.
        """
        most = self._most_bytes
        while choice := most_accurate_within(self.prices, self._sizes, most):
            if (excess := self._excess(choice)) <= 0:
                return choice
            most -= max(excess, self._most_bytes - most, 1)  # the cut at least doubles
        choice = smallest(self.prices, self._sizes)
        return choice if self._excess(choice) <= 0 else None

    def fallback(self) -> Choice:
        """If nothing fits, the report shows the smallest mix."""
        return self._single() or smallest(self.prices, self._sizes)

    def priced_cost(self, choice: Choice) -> float:
        return self.prices.load(choice)

    def measured_cost(self, attempt: Attempt) -> float:
        output = attempt.run.output
        return -kept_digits(output) if output.kl_divergence is None else output.kl_divergence

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        """With no other budget, any mix that fits and keeps a part of a digit is an answer."""
        found = super().violations(checked, run)
        found = [x for x in found if self.budget or x.criterion in _UNUSABLE]
        if run.weight_bytes <= self._most_bytes:
            return found
        bits = 8 * run.weight_bytes / self._parameters
        mix = "The smallest mix without an overflow" if self.prices.barred else "The smallest mix"
        return [_too_many(f"{mix} takes", run.dtype, run.output.name, bits, self._max_bits), *found]

    def spares(self, stats: ErrorStats, run: Run, missed: list[Violation]) -> Array:
        spares = super().spares(stats, run, missed)
        return spares if self.budget else np.zeros_like(spares)

    def _excess(self, choice: Choice) -> float:
        """The bytes by which the weights pass the limit."""
        layers = resolve_layers(self.reference.graph, self.precision_of(choice))
        return total_bytes(self.reference.program, layers, results=False) - self._most_bytes


def has_parameters(graph: Graph) -> bool:
    return any(parameter_counts(Program(graph)))


def too_few_bits(
    graph: Graph, candidates: Sequence[Precision], max_bits: float
) -> Violation | None:
    """From the counts alone, with each unit in its smallest dtype. No weight is read.

    It is a lower bound, which more candidates can only lower. A small model gets no answer, since
    it is cheap to run, and its report can then say what the smallest mix keeps.
    """
    program = Program(graph)
    if not is_large(program) or not (parameters := sum(parameter_counts(program))):
        return None
    keys = [resolve_layers(graph, _with_head(each, program)) for each in candidates]
    sizes = _weight_bytes(program, _tied_units(program), keys)
    bits = float(8 * sizes.min(1).sum() / parameters)
    if bits <= max_bits:
        return None
    dtype = candidates[sizes.sum(0).argmin()].dtype
    start = "The smallest mix takes at least"
    return _too_many(start, dtype, graph.layers[-1].name, bits, max_bits)


def _too_many(start: str, dtype: str, layer: str, bits: float, limit: float) -> Violation:
    enough = np.ceil(bits * 100) / 100  # so that it will do as the next limit
    stored = "counting scales, and the biases and embeddings that no recipe narrows"
    return Violation(
        dtype=dtype,
        layer=layer,
        rule="max_bits",
        criterion="max_bits",
        value=bits,
        limit=limit,
        blame=None,
        message=f"{start} {enough:g} bits a weight, {stored}",
    )


def _tied_units(program: Program) -> list[int]:
    """With those that share weights joined, since a second format would store them twice."""
    units, first = units_of(program.graph), dict[int, int]()
    for cast, leaf in stored_tensors(program):
        kept, joined = units[first.setdefault(leaf.index, cast.layer)], units[cast.layer]
        if kept != joined and leaf.size > 1:
            units = [kept if unit == joined else unit for unit in units]
    numbers: dict[int, int] = {}
    return [numbers.setdefault(unit, len(numbers)) for unit in units]


def _weight_bytes(
    program: Program, units: Sequence[int], keys: Sequence[Sequence[Resolved]]
) -> Array:
    """(units, dtypes)"""
    sizes = np.zeros((max(units) + 1, len(keys)))
    np.add.at(sizes, units, np.transpose([layer_bytes(program, x, results=False) for x in keys]))
    return sizes


def _with_head(precision: Precision, program: Program) -> Precision:
    """Narrows a language model's head too, unless it shares its weights with the embedding."""
    graph, counts = program.graph, parameter_counts(program)
    untied = (x for x in heads(graph) if counts[x.layer] >= x.shape[-1] * program.fan_in(x))
    rules = {graph.layers[dot.layer].name: own_keys(precision) for dot in untied}
    return Precision(precision.keys, {**rules, **precision.layers})
