"""The search among a list of dtypes, of which each layer takes one."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnprec.graph.products import heads
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import FORMAT_KEYS, Keys, Precision, recipe_of
from nnprec.precision.rules import Quantize
from nnprec.precision.table import Table
from nnprec.questions.plan.goals import goals_of
from nnprec.questions.plan.headroom import with_headroom
from nnprec.questions.plan.kept import keys_by_layer, with_kept
from nnprec.questions.plan.prices import Choice
from nnprec.questions.plan.pricing import price
from nnprec.questions.plan.search import Attempt, Search, planned_on
from nnprec.questions.plan.solver import cheapest, most_accurate
from nnprec.questions.plan.units import units_of
from nnprec.reference.model import ReferenceModel
from nnprec.verdict.budget import Budget

_SIMULATIONS = 6
_MOST_SIMULATIONS = 12  # while no mix has passed
_WORTH_TRYING = 0.985  # of the best plan's bytes
_WORTH_MORE_RUNS = 0.9


def own_keys(precision: Precision) -> Keys:
    """Those that a layer rule must repeat, since its dtype replaces the shared formats."""
    return {k: v for k, v in precision.keys.items() if k == "dtype" or k in FORMAT_KEYS}


def _layers_with_scales(table: Table) -> set[int]:
    return {table.graph.nodes[i].layer for i, rule in table.rules.items() if type(rule) is Quantize}


class DtypeSearch(Search):
    def __init__(
        self,
        reference: ReferenceModel,
        candidates: Sequence[Precision],
        budget: Budget,
        units: Sequence[int] = (),
    ) -> None:
        self._kept = candidates[0].layers
        self.tables = tables = reference.calibration.tables(self._as_priced(reference, candidates))
        self._globs = GlobWriter(reference.graph.modules)
        self.units = units or units_of(reference.graph)  # a choice, and the prices, are by unit
        self._heads = {dot.layer for dot in heads(reference.graph)}
        self._narrowed = [_layers_with_scales(table) for table in tables]
        goals = goals_of(reference, budget, tables)
        prices = price(reference, tables, goals, planned_on(reference)).by_unit(self.units)
        coarse = any(format.is_coarse for table in tables for format in table.formats)
        super().__init__(reference, budget, prices, coarse)
        self.sizes = prices.bytes  # what the plan spends

    def _as_priced(
        self, reference: ReferenceModel, candidates: Sequence[Precision]
    ) -> Sequence[Precision]:
        return candidates

    @property
    def uniform(self) -> Attempt | None:
        """The cheapest single dtype that passed."""
        passed = (a for a in self.attempts if a.passed and not a.is_mix)
        return min(passed, key=lambda attempt: attempt.run.bytes, default=None)

    def run(self) -> Attempt:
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
        return self._with_headroom(self.best) if self.best else self._nearest()

    def _with_headroom(self, best: Attempt) -> Attempt:
        choice = with_headroom(best, self.prices, self.tables, self.units, self.precision_of)
        roomy = best if choice == best.choice else self._simulate(choice)
        return roomy if roomy.passed else best

    def _try_uniform(self) -> None:
        """The yardstick for the saving, and the plan to fall back on."""
        layers, dtypes = self.prices.bytes.shape
        # An error that a vector's values share costs no KL, so there no price rules a dtype out.
        # Nor does one say whether a decision will change.
        unsure = [goal.by_loss or goal.stepwise for goal in self.prices.goals]
        most = np.where(unsure, np.inf, self.prices.budgeted * 100**self._doubt)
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

    def precision_of(self, choice: Choice) -> Precision:
        """The commonest dtype, and globs for the rest."""
        names = [layer.name for layer in self.reference.graph.layers]
        choice = tuple(choice[unit] for unit in self.units)
        usual, *others = (dtype for dtype, _ in Counter(choice).most_common())
        rules: dict[str, Keys] = {}
        for dtype in others:
            own = own_keys(self.tables[dtype].precision)
            chosen = [name for name, pick in zip(names, choice, strict=True) if pick == dtype]
            rules |= dict.fromkeys(self._globs.cover(chosen), own)
        for head in self._heads:  # any rule narrows a head, and the commonest dtype does not
            table = self.tables[choice[head]]
            if choice[head] != usual and self._is_idle(choice[head], head):
                rules[names[head]] = {"dtype": recipe_of(table.precision.dtype)["storage"]}
            elif choice[head] == usual and table.layers[head].scaled:
                rules[names[head]] = own_keys(table.precision)
        kept = with_kept(rules, self._kept, self.reference.graph, self._globs)
        return Precision(self.tables[usual].precision.keys, kept)

    def dtypes_of(self, choice: Choice) -> list[str]:
        """Each layer's. In a mix, a recipe that narrows nothing there is its storage format."""
        names = [self.tables[choice[unit]].precision.dtype for unit in self.units]
        for layer, unit in enumerate(self.units if len(set(choice)) > 1 else ()):
            if self._is_idle(choice[unit], layer):
                names[layer] = recipe_of(names[layer])["storage"]
        kept = keys_by_layer(self._kept, self.reference.graph)
        return [x.get("storage", x.get("dtype", name)) for x, name in zip(kept, names, strict=True)]

    def _is_idle(self, dtype: int, layer: int) -> bool:
        return bool(self._narrowed[dtype]) and layer not in self._narrowed[dtype]

    def _simulate(self, choice: Choice) -> Attempt:
        attempt = super()._simulate(choice)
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
