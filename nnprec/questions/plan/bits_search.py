"""The search for the most accurate mix of dtypes within so many bits a weight."""

from collections.abc import Sequence

import numpy as np

from nnprec.engine.cost import layer_bytes, total_bytes
from nnprec.engine.effort import is_large
from nnprec.engine.program import Program
from nnprec.graph.products import heads
from nnprec.measure.errors import ErrorStats
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision, Resolved
from nnprec.precision.table import resolve_layers
from nnprec.questions.analyze.analysis import CheckedMeasurement
from nnprec.questions.analyze.summary import kept_digits
from nnprec.questions.plan.counts import parameter_counts
from nnprec.questions.plan.dtype_search import DtypeSearch, own_keys
from nnprec.questions.plan.prices import Choice
from nnprec.questions.plan.search import Attempt
from nnprec.questions.plan.solver import most_accurate_within, smallest
from nnprec.questions.plan.units import tied_units
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget

_MIXES = 3  # one, and more only while a finding rules out a part of the last

_UNUSABLE = ("no_digits", "not_finite", "cannot_run")


class BitsSearch(DtypeSearch):
    def __init__(
        self,
        reference: ReferenceModel,
        candidates: Sequence[Precision],
        budget: Budget,
        max_bits: float,
    ) -> None:
        program = reference.program
        super().__init__(reference, candidates, budget, tied_units(program))
        self._max_bits, self._parameters = max_bits, sum(parameter_counts(program))
        self._most_bytes = max_bits * self._parameters / 8
        self.sizes = _weight_bytes(program, self.units, [table.layers for table in self.tables])

    def _as_priced(
        self, reference: ReferenceModel, candidates: Sequence[Precision]
    ) -> Sequence[Precision]:
        return [_with_head(each, reference.program) for each in candidates]

    @property
    def best(self) -> Attempt | None:
        return max((x for x in self.attempts if x.passed), key=_accuracy, default=None)

    @property
    def uniform(self) -> Attempt | None:
        """The most accurate single dtype that fits."""
        return next((x for x in self.attempts if x.passed and not x.is_mix), None)

    def run(self) -> Attempt:
        least = smallest(self.prices, self.sizes)
        if self._bytes(least) > self._most_bytes:
            return self._simulate(least)
        single = self._best_single()
        if single and not is_large(self.reference.program):  # as a yardstick
            self._simulate(single)
        for _ in range(_MIXES):
            choice = self._solved()
            if choice in self._tried() or self._simulate(choice).passed:
                break
        if single and not self.best and single not in self._tried():
            self._simulate(single)
        return self.best or max(self.attempts, key=_accuracy)

    def _best_single(self) -> Choice | None:
        """By the prices, the most accurate dtype that fits with no mixing."""
        units, dtypes = self.sizes.shape
        singles = filter(self.prices.allows, ((dtype,) * units for dtype in range(dtypes)))
        fitting = (choice for choice in singles if self._bytes(choice) <= self._most_bytes)
        return min(fitting, key=self.prices.load, default=None)

    def _solved(self) -> Choice:
        """A number that layers share is priced once, but is stored in each format that they use."""
        most = self._most_bytes
        while choice := most_accurate_within(self.prices, self.sizes, most):
            if (excess := self._bytes(choice) - self._most_bytes) <= 0:
                return choice
            most -= max(excess, self._most_bytes - most, 1)  # the cut at least doubles
        return smallest(self.prices, self.sizes)

    def _bytes(self, choice: Choice) -> int:
        layers = resolve_layers(self.reference.graph, self.precision_of(choice))
        return total_bytes(self.reference.program, layers, results=False)

    def violations(self, checked: CheckedMeasurement, run: Run) -> list[Violation]:
        """With no other budget, any mix that fits and keeps a part of a digit is an answer."""
        found = super().violations(checked, run)
        found = [x for x in found if self.budget or x.criterion in _UNUSABLE]
        if run.weight_bytes <= self._most_bytes:
            return found
        bits, safe = 8 * run.weight_bytes / self._parameters, bool(self.prices.barred)
        return [_too_many(run.dtype, run.output.name, bits, self._max_bits, safe), *found]

    def _spares(self, stats: ErrorStats, run: Run, violations: list[Violation]) -> Array:
        spares = super()._spares(stats, run, violations)
        return spares if self.budget else np.zeros_like(spares)


def too_few_bits(
    program: Program, candidates: Sequence[Precision], max_bits: float
) -> Violation | None:
    """From the counts alone, with each layer in its smallest dtype. Nothing is run."""
    graph, units = program.graph, tied_units(program)
    keys = [resolve_layers(graph, _with_head(each, program)) for each in candidates]
    sizes = _weight_bytes(program, units, keys)
    choice = np.lexsort(np.broadcast_arrays(sizes.sum(0), sizes), axis=1)[:, 0]
    layers = [keys[choice[unit]][layer] for layer, unit in enumerate(units)]
    bits = 8 * total_bytes(program, layers, results=False) / sum(parameter_counts(program))
    dtype = candidates[sizes.sum(0).argmin()].dtype
    return _too_many(dtype, graph.layers[-1].name, bits, max_bits) if bits > max_bits else None


def _too_many(dtype: str, layer: str, bits: float, limit: float, safe: bool = False) -> Violation:
    enough = np.ceil(bits * 100) / 100  # so that it will do as the next limit
    mix = "The smallest mix without an overflow" if safe else "The smallest mix"
    stored = "counting scales, and the biases and embeddings that no recipe narrows"
    return Violation(
        dtype=dtype,
        layer=layer,
        rule="max_bits",
        criterion="max_bits",
        value=bits,
        limit=limit,
        blame=None,
        message=f"{mix} takes {enough:g} bits a weight, {stored}",
    )


def _weight_bytes(
    program: Program, units: Sequence[int], keys: Sequence[Sequence[Resolved]]
) -> Array:
    """(units, dtypes)"""
    sizes = np.zeros((max(units) + 1, len(keys)))
    np.add.at(sizes, units, np.transpose([layer_bytes(program, x, results=False) for x in keys]))
    return sizes


def _accuracy(attempt: Attempt) -> float:
    output = attempt.run.output
    return kept_digits(output) if output.kl_divergence is None else -output.kl_divergence


def _with_head(precision: Precision, program: Program) -> Precision:
    """Narrows a language model's head too, unless it shares its weights with the embedding."""
    graph, counts = program.graph, parameter_counts(program)
    untied = (x for x in heads(graph) if counts[x.layer] >= x.shape[-1] * program.fan_in(x))
    rules = {graph.layers[dot.layer].name: own_keys(precision) for dot in untied}
    return Precision(precision.keys, {**rules, **precision.layers})
