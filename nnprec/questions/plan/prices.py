"""What each layer costs in each dtype, in bytes and in error, from one set of sensitivities.

A price is the variance that a choice adds at a goal. It is first order, so the search corrects it.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from nnprec.config.budget import KEYS, VECTOR_KEYS, Limits
from nnprec.diagnose.ranges import is_past, peak_at, without_ceiling
from nnprec.engine.cost import layer_bytes
from nnprec.graph.nodes import Role
from nnprec.measure.measurement import Measurement
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.precision.globs import matches
from nnprec.precision.rules import Quantize, Round
from nnprec.precision.table import Table
from nnprec.predict.prediction import Prediction, predict
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import has_limit_in_its_units, spare_digits, wanted_digits

Choice = tuple[int, ...]  # a dtype's number for each layer

_MOST_GOALS = 8  # each takes a pass of its own; the rest are only confirmed
_FEWEST_TO_SPLIT, _MOST_TO_PLAN_ON = 32, 1024  # evaluations


@dataclass(frozen=True)
class Goal:
    """A place at which the budget wants digits."""

    point: int  # among the reference's: a layer or an output
    limits: Limits
    digits: float  # that the limits ask for, roughly: the search corrects it by what it measures
    by_loss: bool = False  # it limits KL, perplexity or a cosine
    by_kl: bool = False  # logits, whose errors count only by what they do to the probabilities

    @property
    def stepwise(self) -> bool:
        """It counts changed decisions, which do not fall smoothly with the error."""
        return any(KEYS[key].scale == "decisions" for key in self.limits.given)

    @property
    def in_digits(self) -> bool:
        """No limit in its own units, or for its kind, takes the place of digits."""
        return not self.by_loss and not has_limit_in_its_units(self.limits)

    def spare(self, run: Run) -> float:
        """In digits, and negative where a limit is missed."""
        output = self.point - len(run.layers)
        layer = run.layers[self.point] if output < 0 else run.outputs[output]
        spares = [layer.worst_sample_digits or 0.0] if self.in_digits else []
        return min([*spares, *spare_digits(self.limits, layer)], default=0.0)


def goals_of(reference: ReferenceModel, budget: Budget, tables: Sequence[Table]) -> list[Goal]:
    narrowest = min(table.layers[0].storage.digits for table in tables)

    def goal(number: int, limits: Limits) -> Goal:
        point = reference.points[number]
        values = max(point.size, 1) / reference.graph.rows
        typical = reference.pilot.scale(point) / math.sqrt(values)
        keys = [key for key in limits.vector_keys if VECTOR_KEYS[key] == point.kind]
        wanted = [
            wanted_digits(key, limit, narrowest, typical, reference.model.samples.count)
            for key, limit in limits.given.items()
            if key in keys or key not in VECTOR_KEYS
        ]
        by_kl = point.kind == "logits" and limits.given.keys() <= VECTOR_KEYS.keys()
        by_kl &= bool(keys) or not budget
        return Goal(number, limits, max([0, *wanted]), bool(keys), by_kl)

    layers = [reference.graph.layers[x.layer] for x in reference.points]
    first = len(reference.points.layers)
    outputs = [goal(point, budget.config) for point in range(first, len(layers))]
    return outputs + [
        goal(point, limits)
        for glob, limits in budget.config.layers.items()
        for point, layer in enumerate(layers)
        if matches(layer.name, glob, layer.module) and reference.points[point].nodes
        if (point >= first) == bool(limits.vector_keys)  # only outputs have those figures
    ]


@dataclass(frozen=True)
class Prices:
    """Variances are relative to each goal's own values, and add."""

    goals: list[Goal]
    bytes: Array  # (layers, dtypes)
    variances: Array  # (layers, dtypes, goals)
    # By (writer, reader), as (dtypes, goals): of rounding what a wider layer wrote.
    reads: Mapping[tuple[int, int], Array]
    holds: Array  # (a, b): whether dtype a has all the digits of dtype b
    barred: dict[tuple[int, int], float]  # (layer, dtype) -> the peak that rules it out, or NaN

    def by_unit(self, units: Sequence[int]) -> "Prices":
        """With each layer's rows added to its unit's, and nothing barred yet."""
        bytes, variances = (
            np.zeros((max(units) + 1, *x.shape[1:])) for x in (self.bytes, self.variances)
        )
        np.add.at(bytes, units, self.bytes)
        np.add.at(variances, units, self.variances)
        reads: dict[tuple[int, int], Array] = {}
        for (writer, reader), prices in self.reads.items():
            edge = units[writer], units[reader]
            reads[edge] = reads.get(edge, 0) + prices
        return replace(self, bytes=bytes, variances=variances, reads=reads, barred={})

    @property
    def singles(self) -> list[Choice]:
        """The choices with one dtype throughout."""
        layers, dtypes = self.bytes.shape
        return [(dtype,) * layers for dtype in range(dtypes)]

    def cost(self, choice: Choice) -> float:
        return float(self.bytes[np.arange(len(choice)), choice].sum())

    def variance(self, choice: Choice) -> Array:
        """At each goal."""
        picks, (edges, prices) = np.array(choice), self._read_arrays
        writers, readers = picks[edges.T]
        rounded = ~self.holds[readers, writers]
        own = self.variances[np.arange(len(picks)), picks].sum(0)
        return np.asarray(own + prices[rounded, readers[rounded]].sum(0))

    @property
    def budgeted(self) -> Array:
        """The variance that each goal's digits allow."""
        return np.array([100.0**-goal.digits for goal in self.goals])

    def load(self, choice: Choice) -> float:
        """The variance at the goal that fares worst, as a part of what that allows."""
        return float((self.variance(choice) / self.budgeted).max())

    @cached_property
    def _read_arrays(self) -> tuple[Array, Array]:
        prices = np.reshape([*self.reads.values()], (len(self.reads), *self.variances.shape[1:]))
        return np.array([*self.reads], int).reshape(-1, 2), prices

    def allows(self, choice: Choice) -> bool:
        return self.barred.keys().isdisjoint(enumerate(choice))


def planned_on(reference: ReferenceModel) -> int:
    """The first so many evaluations are priced, and the rest are kept for confirming."""
    count = reference.model.evaluations
    return count if count < _FEWEST_TO_SPLIT else min(count // 2, _MOST_TO_PLAN_ON)


@dataclass(frozen=True)
class StepVariances:
    """By node, as (tables, goals), and relative to each goal's own values."""

    goals: list[Goal]
    own: Mapping[int, Array]
    reads: Mapping[int, Array]  # what an exact read would add, were its source wider


def step_variances(
    reference: ReferenceModel,
    tables: Sequence[Table],
    goals: list[Goal],
    among: int,
    reading: Container[int] = (),
) -> StepVariances:
    """On the first so many evaluations. Reads are priced only in the tables that are `reading`."""
    ranking = len(goals) > _MOST_GOALS  # to keep those that are hardest to meet
    predicted = partial(predict, reference, tables, reading=reading, forward=ranking, among=among)

    @cache
    def priced(point: int, by_kl: bool) -> list[Prediction]:
        return predicted(pricing=reference.points[point], by_kl=by_kl, stage="Pricing layers")

    first = priced(goals[0].point, goals[0].by_kl)
    worst = np.max([prediction.relative_errors for prediction in first], axis=0)
    goals = sorted(goals, key=lambda goal: -worst[goal.point] * 10**goal.digits)[:_MOST_GOALS]
    own: dict[int, Array] = {}
    reads: dict[int, Array] = {}
    for number, goal in enumerate(goals):
        scale = reference.pilot.scale(reference.points[goal.point])
        signal = np.mean((first[0].references[goal.point] / scale) ** 2) or 1.0
        for table, prediction in enumerate(priced(goal.point, goal.by_kl)):
            for found, variances in ((own, prediction.variances), (reads, prediction.reads)):
                for index, variance in variances.items():
                    prices = found.setdefault(index, np.zeros((len(tables), len(goals))))
                    prices[table, number] = variance / signal
    return StepVariances(goals, own, reads)


def price(
    reference: ReferenceModel, tables: Sequence[Table], goals: list[Goal], among: int
) -> Prices:
    """Of each layer in each table's dtype.

    `overflows` are ruled out, not priced: one would spoil the price of all that follows it.
    """
    graph, program = reference.graph, reference.program
    roomy = [replace(t, rules={i: without_ceiling(r) for i, r in t.rules.items()}) for t in tables]
    storages = [table.layers[0].storage for table in tables]
    holds = np.array([[_keeps_digits(a, b) for b in storages] for a in storages])
    narrowing = np.flatnonzero(~holds.all(1)).tolist()  # the others never round what they read
    steps = step_variances(reference, roomy, goals, among, narrowing)
    variances = np.zeros((len(graph.layers), len(tables), len(steps.goals)))
    for index, prices in steps.own.items():
        variances[graph.nodes[index].layer] += prices
    reads: dict[tuple[int, int], Array] = {}
    for index, prices in steps.reads.items():
        node = graph.nodes[index]
        edge = graph.nodes[node.args[0]].layer, node.layer
        reads[edge] = reads.get(edge, 0) + prices
    return Prices(
        goals=steps.goals,
        bytes=np.array([layer_bytes(program, table.layers) for table in tables]).T,
        variances=variances,
        reads=reads,
        holds=holds,
        barred={},
    )


def _keeps_digits(reader: Format, writer: Format) -> bool:
    return reader.holds(writer) or (not reader.fixed and reader.precision >= writer.precision)


def overflows(
    reference: ReferenceModel, tables: Sequence[Table], found: Measurement, units: Sequence[int]
) -> dict[tuple[int, int], float]:
    """As `Prices.barred`. Masked values may overflow, and a constant that is clamped cannot."""
    barred: dict[tuple[int, int], float] = {}
    for node in reference.program.nodes:
        rules = [table.rules.get(node.index) for table in tables]
        is_read = node.role in (Role.READ, Role.RESULT)
        if not (is_read or any(rules)) or node.index in found.masked:
            continue
        size = peak_at(reference, found.peaks, node)
        for dtype, (table, rule) in enumerate(zip(tables, rules, strict=True)):
            keys = table.layers[node.layer]
            lowest = isinstance(rule, Round) and rule.extreme
            if isinstance(rule, Quantize) or lowest or (node.constant and keys.clamp_constants):
                continue
            format = rule.rounding.format if rule else keys.storage
            if (rule or is_read) and is_past(format, size):
                place = units[node.layer], dtype
                barred[place] = max(barred.get(place, 0.0), size)
    return barred
