"""Blame by experiment: the fewest layers whose widening is measured to cure a run.

First order cannot see across a discrete decision or an overflow, and this can.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.features import LostFeatures
from nnprec.diagnose.search import Group, LayerSearch
from nnprec.diagnose.variations import narrower, varied, widened
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.graph.primitives import MOVEMENT
from nnprec.harm import APART, SMALL
from nnprec.measure.features import feature_norms
from nnprec.measure.outputs import LabelStats
from nnprec.measure.vectors import kl_norms
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.norms import norms
from nnprec.precision.keys import Precision

# What any network may lose: in roundings, of a whole output and of its worst part; and of labels.
_USUAL_WHOLE, _USUAL_PART, _USUAL_LABELS = 3, 10, 0.01
_MOST_USUAL = 0.25  # so that an output of zeros is harmed in the coarsest format too
_HARMED = 3  # times the usual error: half a digit
_MOST = 0.5**0.5  # of an error, which is half of its variance
_RECOVERED = 0.8  # of the lost digits, for a cure
_FEWEST_RUNS, _MOST_RUNS = 40, 300


@dataclass(frozen=True)
class Blame:
    wider: Format
    groups: Sequence[Group]  # in the model's order
    shares: Mapping[str, float]  # of the outputs' error variance, by layer; empty if that is usual
    first: str  # the layer whose rounding does the most harm

    @property
    def layers(self) -> list[str]:
        return [name for group in self.groups for name in group]


class Ablation:
    """A run's harms are the relative errors of each whole output, and then of their parts.

    Those of logits go by their KL divergence. Their plain errors come last, and count only where
    nothing else is harmed: a shift that softmax ignores may still miss a limit on digits.
    """

    def __init__(
        self,
        simulation: Simulation,
        excerpt: Excerpt,
        features: Sequence[LostFeatures],
        unit: float,
        ordinary: float,
    ) -> None:
        """`unit` is one rounding's error, and `ordinary` a sample's with no hazard, if known."""
        self._simulation, self._table = simulation, simulation.table
        self._excerpt, self._features, self._reference = excerpt, features, excerpt.reference
        outputs, model = len(self._reference.points.outputs), self._reference.model
        whole, part = (max(usual * unit, ordinary) for usual in (_USUAL_WHOLE, _USUAL_PART))
        labels = [
            part if p.tensor in model.levels else _USUAL_LABELS
            for p in self._reference.points.integer_outputs
        ]
        usual = [whole] * outputs + [part] * (outputs + len(features)) + labels
        self._logits, self._main = self._reference.points.logits, len(usual)
        usual += [whole] * len(self._logits) + [part] * len(self._logits)
        self._usual = np.minimum(usual, _MOST_USUAL)
        self._before = self._harms(simulation)
        self._goal = self._before
        self._tried: dict[tuple[Format, frozenset[str]], Array] = {}
        self._wider = FLOAT32

    def blame(self) -> Blame | None:
        """None if no widening helps, as where the fault is in the data or the formula."""
        narrow = self._choose_wider_format()
        floor = np.maximum(self._widened([narrow]), self._usual)
        harmed = self._before > _HARMED * floor
        if not harmed.any():
            return None
        cured = floor**_RECOVERED * self._before ** (1 - _RECOVERED)
        self._goal = np.where(harmed, cured, _HARMED * floor)
        if harmed[: self._main].any():
            harmed[self._main :], self._goal[self._main :] = False, np.inf
        groups = self._search(narrow)
        return Blame(self._wider, groups, *self._shares(groups, harmed))

    def harmful_alone(self, steps: Sequence[int]) -> int | None:
        """Of these roundings, the first that does most of the harm with the others taken away."""

        def harms(kept: Sequence[int]) -> Array:
            removed = set(steps).difference(kept)
            rules = {i: rule for i, rule in self._table.rules.items() if i not in removed}
            return self._harms(replace(self._simulation, table=replace(self._table, rules=rules)))

        harmed = self._before > _HARMED * np.maximum(harms(()), self._usual) if steps else None
        if harmed is None or not harmed.any():
            return None
        worst, left = int((self._before * harmed).argmax()), steps
        while len(left) > 1:
            halves = left[: len(left) // 2], left[len(left) // 2 :]
            left = next((x for x in halves if harms(x)[worst] > _MOST * self._before[worst]), ())
        return left[0] if left else None

    def is_cured_by(self, precision: Precision) -> bool:
        """Once `blame` has found what a cure can reach."""
        return bool((self._harms(varied(self._reference, precision)) <= self._goal).all())

    def settle_for(self, simulation: Simulation) -> None:
        """From now on, a run is cured if it keeps a digit, and loses under one against this."""
        self._goal = np.maximum(self._goal, np.minimum(10**APART * self._harms(simulation), SMALL))

    def harm_in(self, precision: Precision) -> float:
        """In whole digits short of a cure, so that remedies that do about as well tie."""
        short = self._harms(varied(self._reference, precision)) / self._goal
        return round(math.log10(max(short.max(), 1)))

    def _choose_wider_format(self) -> list[str]:
        """float32, unless float64 cures more. Returns the layers that are narrower."""
        single = self._widened([narrower(self._table, FLOAT32)])
        if (single > _HARMED * self._usual).any():
            self._wider = FLOAT64
            double = self._widened([narrower(self._table, FLOAT64)])
            if not (single > _HARMED * np.maximum(double, self._usual)).any():
                self._wider = FLOAT32
        return narrower(self._table, self._wider)

    def _search(self, layers: Group) -> list[Group]:
        program = self._reference.program
        work = program.batch_work(self._excerpt.norms.shape[1] / program.graph.rows)
        runs = affordable(Allowance.BLAME_SEARCH, work, _MOST_RUNS, _FEWEST_RUNS)
        search = LayerSearch(lambda x: bool((self._widened([[*x]]) <= self._goal).all()), runs)
        groups = search.fewest(layers, program.graph.modules)
        if search.cut_short:
            self._reference.shortcuts.note(Allowance.BLAME_SEARCH, runs, runs + 1)
        return groups

    def _shares(self, groups: list[Group], harmed: Array) -> tuple[dict[str, float], str]:
        """Narrows the groups again in the model's order, and credits each with what it adds.

        So of a writer and a reader that would round a value alike, the writer is blamed. Layers
        that only move values come last, since in a loop they are read as often as they are written.
        """
        graph = self._table.graph
        nodes = (n for n in graph.nodes if n.op != "cast" and n.op not in MOVEMENT)
        computing = {graph.layers[node.layer].name for node in nodes if node.args or not node.layer}
        groups = sorted(groups, key=computing.isdisjoint)
        steps = min(len(groups), _FEWEST_RUNS // 4)
        cuts = [len(groups) * step // steps for step in range(steps + 1)]
        squares = np.array([self._widened(groups[cut:]) for cut in cuts]) ** 2
        members = [[name for group in groups[a:b] for name in group] for a, b in pairwise(cuts)]
        parts = squares[:, harmed] / self._before[harmed] ** 2
        first = members[int(np.diff(parts.sum(1)).argmax())][0]
        outputs = len(self._reference.points.outputs)
        if not harmed[:outputs].any():
            return {}, first
        variances = squares[:, :outputs].sum(1)
        added = np.diff(np.maximum.accumulate(np.minimum(variances, variances[-1]))) / variances[-1]
        pairs = zip(members, added.tolist(), strict=True)
        return {name: share / len(names) for names, share in pairs for name in names}, first

    def _widened(self, groups: Collection[Group]) -> Array:
        layers = frozenset(name for group in groups for name in group)
        if not layers:
            return self._before
        if (self._wider, layers) not in self._tried:
            simulation = varied(
                self._reference, widened(self._table.precision, layers, self._wider)
            )
            self._tried[self._wider, layers] = self._harms(simulation)
        return self._tried[self._wider, layers]

    def _harms(self, simulation: Simulation) -> Array:
        excerpt, reference, rows = self._excerpt, self._reference, self._reference.graph.rows
        values = simulation.run(excerpt.feed, excerpt.first, reference.points.all_output_nodes)
        errors = excerpt.errors(values)
        by_sample, (outputs, samples) = excerpt.error_norms(errors), excerpt.norms.shape

        def whole_and_worst(sizes: Array) -> Array:
            whole = relative_error(norms(sizes, outputs), norms(excerpt.against, outputs))
            return np.array([whole, relative_error(sizes, excerpt.against).max(1)])

        plain = whole_and_worst(by_sample)[:, self._logits]
        for position in self._logits:
            (index,) = reference.points.outputs[position].nodes
            by_sample[position] = kl_norms(excerpt.judged[index], values[index])
        harms = [*whole_and_worst(by_sample).flat]
        for lost in self._features:
            truth = excerpt.judged[reference.points.outputs[lost.output].nodes[0]]
            found = feature_norms(truth, errors[lost.output], rows, samples)
            against = lost.against * math.sqrt(samples / reference.model.samples.count)
            harms.append(relative_error(found, against).max())
        for point in reference.points.integer_outputs:
            stats = LabelStats.of(excerpt.judged[point.nodes[0]], values[point.nodes[0]], samples)
            harms.append(stats.harm(point.tensor in reference.model.levels))
        return np.minimum([*harms, *plain.flat], 1.0)
