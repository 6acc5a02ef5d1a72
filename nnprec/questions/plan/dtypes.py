"""The space of `plan --dtype A,B`: each unit takes one of a list of dtypes, for the fewest bytes.

A unit is a layer or, in a PyTorch model, all of a module's own layers.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnprec.config.budget import Limits
from nnprec.diagnose.naming import number
from nnprec.diagnose.ranges import range_hazards
from nnprec.engine.effort import is_large
from nnprec.graph.nodes import Graph
from nnprec.graph.products import spared_products
from nnprec.measure.measurement import measure
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import FORMAT_KEYS, OPERAND_KEYS, Keys, Precision, recipe_of
from nnprec.precision.rules import Quantize
from nnprec.precision.table import Table, resolve_layers
from nnprec.questions.plan.prices import Choice, Goal, goals_of, overflows, planned_on, price
from nnprec.questions.plan.request import keys_by_layer, with_kept
from nnprec.questions.plan.results import Plan, WideLayer
from nnprec.questions.plan.search import (
    PRICES_REACH,
    Attempt,
    Confirmer,
    PlanSearch,
    Space,
    price_doubt,
    variance_limits,
)
from nnprec.questions.plan.solver import cheapest, most_accurate
from nnprec.reference.model import ReferenceModel
from nnprec.verdict.budget import Budget

_HEADROOM_PRICE = 0.01  # of the plan's bytes, worth paying to be rid of `low_headroom` warnings


class DtypeSpace(Space):
    """A choice gives each unit the number of its candidate. The prices are by unit too."""

    def __init__(
        self,
        reference: ReferenceModel,
        candidates: Sequence[Precision],
        budget: Budget,
        *,
        tf32_off: bool = False,
    ) -> None:
        super().__init__(reference, budget)
        self._kept, self._tf32_off = candidates[0].layers, tf32_off
        self._globs = GlobWriter(reference.graph.modules)
        self._spared = {x.layer for dots in spared_products(reference.graph).values() for x in dots}
        self._units = self._units_of_layers()
        priced = [self._as_run(self._as_priced(each)) for each in candidates]
        self._tables = tables = reference.calibration.tables(priced)
        self._narrowed = [_layers_with_scales(table) for table in tables]
        self._goals = goals = goals_of(reference, budget, tables)
        prices = price(reference, self._worth_pricing(tables), goals, planned_on(reference))
        self.prices = prices.by_unit(self._units)
        self._sizes: Array = self.prices.bytes  # what the plan spends
        coarse = any(format.is_coarse for table in tables for format in table.formats)
        self._doubt = price_doubt(reference, coarse)

    def _units_of_layers(self) -> list[int]:
        return units_of(self.reference.graph)

    def _as_priced(self, candidate: Precision) -> Precision:
        return candidate

    def _worth_pricing(self, tables: Sequence[Table]) -> Sequence[Table]:
        return tables

    def _searched(self, confirmer: Confirmer) -> PlanSearch:
        """Any pass shows the ranges, so a large model takes them from its first simulation."""
        reference, search = self.reference, PlanSearch(self, confirmer)
        first = search.first_choice() if is_large(reference.program) else None
        if first:
            _, found = confirmer.measured(self.precision_of(first))
        else:
            found = measure(reference, [], "Finding ranges")
        self.prices.barred.update(overflows(reference, self._tables, found, self._units))
        if first and self.prices.allows(first):
            search.attempt(first)
        search.run()
        return search

    def find(self, confirmer: Confirmer) -> tuple[Attempt, Plan | None]:
        search = self._searched(confirmer)
        if not (best := search.best):
            return search.nearest, None
        chosen, roomy = best, self._with_headroom(best)
        if roomy != best.choice and (attempt := search.attempt(roomy)).passed:
            chosen = attempt
        plan = confirmer.plan(chosen, search.best_single)
        return chosen, self._described(plan, chosen.choice, best.choice)

    def singles(self) -> Iterator[Choice]:
        """From the cheapest up, unless the prices rule one out."""
        # An error that a vector's values share costs no KL, so there no price rules a dtype out.
        # Nor does one say whether a decision will change.
        prices = self.prices
        unsure = [goal.by_loss or goal.stepwise for goal in prices.goals]
        most = np.where(unsure, np.inf, prices.budgeted * 100**self._doubt)
        for choice in sorted(prices.singles, key=prices.cost):
            if prices.allows(choice) and (prices.variance(choice) <= most).all():
                yield choice

    def proposals(self, search: PlanSearch) -> Iterator[Choice | None]:
        for limits in variance_limits(self.prices, search.attempts, self._doubt):
            yield cheapest(self.prices, limits, search.tried)

    def fallback(self) -> Choice:
        return most_accurate(self.prices)

    def learn_from(self, miss: Attempt) -> None:
        """Prices are first order, so they never learn of a flipped decision or an underflow."""
        if not self.prices.allows(miss.choice):  # a known overflow explains it
            return
        if self._widen_unpriced(miss):
            return
        by_limits = all(x.criterion in Limits.model_fields for x in miss.violations)
        if by_limits and miss.spare > -PRICES_REACH and is_large(self.reference.program):
            return
        run = miss.checked.run(*miss.checked.measured_figures(), trials=False)
        failed = {violation.rule for violation in self.violations(miss.checked, run)}
        units = dict(zip(self.reference.graph.modules, self._units, strict=True))
        for finding in run.findings:
            if finding.code in failed or finding.code == "decision_flip":
                for unit in map(units.__getitem__, finding.blamed):
                    self.prices.barred[unit, miss.choice[unit]] = math.nan

    def _widen_unpriced(self, miss: Attempt) -> bool:
        """Only the hardest goals are priced, so a unit that leads to none of them looks free.

        Where one of the other goals is missed, such units must take a more accurate dtype.
        """
        prices, graph, points = self.prices, self.reference.graph, self.reference.points

        def units_before(goals: Iterable[Goal]) -> set[int]:
            nodes = graph.ancestors(index for goal in goals for index in points[goal.point].nodes)
            return {self._units[node.layer] for node in nodes}

        missed = (goal for goal in self._goals if goal.spare(miss.run) < 0)
        errors = prices.variances.sum((0, 2))
        for unit in units_before(missed) - units_before(prices.goals):
            no_better = errors >= errors[miss.choice[unit]]
            if any((unit, x) not in prices.barred for x in np.flatnonzero(~no_better).tolist()):
                for dtype in np.flatnonzero(no_better).tolist():
                    prices.barred.setdefault((unit, dtype), math.nan)
        return not prices.allows(miss.choice)

    def precision_of(self, choice: Choice) -> Precision:
        return self._as_run(self._mixed(choice))

    def _mixed(self, choice: Choice) -> Precision:
        """The commonest dtype, and globs for the rest."""
        names = [layer.name for layer in self.reference.graph.layers]
        picks = [choice[unit] for unit in self._units]
        usual, *others = (dtype for dtype, _ in Counter(picks).most_common())
        rules: dict[str, Keys] = {}
        for dtype in others:
            own = own_keys(self._tables[dtype].precision)
            chosen = [name for name, pick in zip(names, picks, strict=True) if pick == dtype]
            rules |= dict.fromkeys(self._globs.cover(chosen), own)
        for layer in sorted(self._spared):  # any rule narrows one, and the commonest dtype does not
            table = self._tables[picks[layer]]
            if picks[layer] != usual and self._is_idle(picks[layer], layer):
                rules[names[layer]] = {"dtype": recipe_of(table.precision.dtype)["storage"]}
            elif picks[layer] == usual and table.layers[layer].scaled:
                rules[names[layer]] = own_keys(table.precision)
        kept = with_kept(rules, self._kept, self.reference.graph, self._globs)
        return Precision(self._tables[usual].precision.keys, kept)

    def _is_idle(self, dtype: int, layer: int) -> bool:
        """Whether this is a recipe that narrows other layers, but nothing in this one."""
        return bool(self._narrowed[dtype]) and layer not in self._narrowed[dtype]

    def _as_run(self, precision: Precision) -> Precision:
        """With tf32 off, the layers that would use it get a rule for true float32 products."""
        graph = self.reference.graph
        if not (self._tf32_off and (layers := tf32_layers(graph, precision))):
            return precision
        rules = dict.fromkeys(self._globs.cover(layers), dict.fromkeys(OPERAND_KEYS, FLOAT32.name))
        return Precision(precision.keys, with_kept(precision.layers, rules, graph, self._globs))

    def _with_headroom(self, best: Attempt) -> Choice:
        """The choice, less the `low_headroom` warnings that are cheap to remove."""
        if not any(finding.code == "low_headroom" for finding in best.run.findings):
            return best.choice
        reference, prices = self.reference, self.prices
        ranges = [table.layers[0].storage.largest for table in self._tables]
        most_bytes = prices.cost(best.choice) * (1 + _HEADROOM_PRICE)
        most_variance = prices.variance(best.choice) * 100 ** best.spares.clip(max=20)

        def cramped(choice: Choice) -> set[int]:
            (table,) = reference.calibration.tables([self.precision_of(choice)])
            hazards = range_hazards(reference, table, best.checked.measurement)
            tight = (x for x in hazards if x.code == "low_headroom" or x.too_large)
            return {self._units[hazard.node.layer] for hazard in tight}

        def widened(choice: Choice, unit: int) -> Choice | None:
            roomier = (dtype for dtype, x in enumerate(ranges) if x > 2 * ranges[choice[unit]])
            affordable = (
                x
                for x in (_changed(choice, unit, dtype) for dtype in roomier)
                if prices.allows(x) and prices.cost(x) <= most_bytes
                if (prices.variance(x) <= most_variance).all()
            )
            return min(
                affordable, key=lambda x: (prices.cost(x), prices.variance(x).sum()), default=None
            )

        chosen, warned = best.choice, cramped(best.choice)
        for unit in sorted(warned, key=lambda unit: prices.bytes[unit].max()):
            # A warning moves on to the next layer that holds the large value, so follow it.
            trial = widened(chosen, unit) if unit in warned else None
            while trial and (moved := (left := cramped(trial)) - (warned - {unit})):
                trial = widened(trial, min(moved))
            if trial:
                chosen, warned = trial, left
        return chosen

    def _described(self, plan: Plan, choice: Choice, cramped: Choice) -> Plan:
        """`cramped` is the choice before any headroom was added."""
        graph = self.reference.graph
        names = dict(zip(self._units, graph.modules, strict=True))  # a unit's last layer names it
        wide = filter(None, (self._wide(choice, cramped, *unit) for unit in names.items()))
        return replace(
            plan,
            layers=dict(zip(graph.modules, self._dtypes_of_layers(choice), strict=True)),
            wide=sorted(wide, key=lambda layer: (not layer.out_of_range, -layer.extra_bytes)),
            without_tf32=tf32_layers(graph, self._mixed(choice)) if self._tf32_off else [],
        )

    def _dtypes_of_layers(self, choice: Choice) -> Iterator[str]:
        """In a mix, a recipe that narrows nothing in a layer is its storage format there."""
        is_mix, kept = len(set(choice)) > 1, keys_by_layer(self._kept, self.reference.graph)
        for layer, (unit, own) in enumerate(zip(self._units, kept, strict=True)):
            dtype = self._name(choice[unit])
            if is_mix and self._is_idle(choice[unit], layer):
                dtype = recipe_of(dtype)["storage"]
            yield own.get("storage", own.get("dtype", dtype))

    def _wide(self, choice: Choice, cramped: Choice, unit: int, called: str) -> WideLayer | None:
        """Why the unit does not take the next cheaper dtype, if there is one."""
        prices, sizes, own = self.prices, self._sizes[unit], choice[unit]
        cheaper = [dtype for dtype, size in enumerate(sizes) if size < sizes[own]]
        if not cheaper:
            return None
        other = max(cheaper, key=lambda x: (sizes[x], -prices.variances[unit, x].sum()))
        name, peak = self._name(other), prices.barred.get((unit, other))
        if cramped[unit] != own:
            reason = f"{self._name(cramped[unit])} leaves little headroom"
        elif peak is None:
            before, after = prices.variance(choice), prices.variance(_changed(choice, unit, other))
            drop = math.log10(max((after / np.where(before > 0, before, np.inf)).max(), 1)) / 2
            reason = f"{name} would cost {f'{drop:.2f}' if drop >= 0.005 else 'under 0.01'} digits"
        elif math.isnan(peak):
            reason = f"{name} failed here"
        else:
            reason = f"{number(peak)} overflows {name}"
        return WideLayer(
            layer=called,
            dtype=self._name(own),
            extra_bytes=round(sizes[own] - sizes.min()),
            out_of_range=peak is not None,
            reason=reason,
        )

    def _name(self, dtype: int) -> str:
        return self._tables[dtype].precision.dtype


def units_of(graph: Graph) -> list[int]:
    """Each layer's unit. They are numbered in the order of their first layers."""
    numbers: dict[object, int] = {}
    keys = (layer.module if layer.formats else i for i, layer in enumerate(graph.layers))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def own_keys(precision: Precision) -> Keys:
    """Those that a layer rule must repeat, since its dtype replaces the shared formats."""
    return {k: v for k, v in precision.keys.items() if k == "dtype" or k in FORMAT_KEYS}


def tf32_layers(graph: Graph, precision: Precision) -> list[str]:
    """Those whose float32 products PyTorch by default hands to the device's tf32 unit."""
    layers = zip(graph.layers, resolve_layers(graph, precision), strict=True)
    return [layer.name for layer, keys in layers if keys.kernel.products]


def _layers_with_scales(table: Table) -> set[int]:
    return {table.graph.nodes[i].layer for i, rule in table.rules.items() if type(rule) is Quantize}


def _changed(choice: Choice, unit: int, dtype: int) -> Choice:
    return (*choice[:unit], dtype, *choice[unit + 1 :])
