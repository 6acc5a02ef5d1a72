"""Finds the prices of all layers in all dtypes, from one set of sensitivities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nnprec.diagnose.ranges import peak_at
from nnprec.diagnose.repairs import without_ceiling
from nnprec.engine.cost import layer_bytes
from nnprec.engine.effort import is_large
from nnprec.graph.nodes import Role
from nnprec.measure.measurement import measure
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import BFLOAT16, Format
from nnprec.precision.rules import Quantize, Round
from nnprec.precision.table import Table, range_limits
from nnprec.predict.prediction import Prediction, predict
from nnprec.questions.plan.goals import Goal
from nnprec.questions.plan.prices import Prices
from nnprec.reference.model import ReferenceModel

_MOST_GOALS = 8  # each takes a pass of its own; the rest are only confirmed


@dataclass(frozen=True)
class StepVariances:
    """By node, as (tables, goals), and relative to each goal's own values."""

    goals: list[Goal]
    own: Mapping[int, Array]
    reads: Mapping[int, Array]  # what an exact read would add, were its source wider


def step_variances(
    reference: ReferenceModel, tables: Sequence[Table], goals: list[Goal], among: int
) -> StepVariances:
    """On the first so many evaluations."""
    ranking = len(goals) > _MOST_GOALS  # to keep those that are hardest to meet

    @cache
    def priced(point: int, by_kl: bool) -> list[Prediction]:
        at, stage = reference.points[point], "Pricing layers"
        return predict(
            reference, tables, pricing=at, by_kl=by_kl, forward=ranking, among=among, stage=stage
        )

    first = priced(goals[0].point, goals[0].by_kl)
    worst = np.max([prediction.relative_errors for prediction in first], axis=0)
    goals = sorted(goals, key=lambda goal: -worst[goal.point] * 10**goal.digits)[:_MOST_GOALS]
    own: dict[int, Array] = {}
    reads: dict[int, Array] = {}
    for number, goal in enumerate(goals):
        sizes = first[0].references[goal.point] / reference.pilot.scale(
            reference.points[goal.point]
        )
        signal = np.mean(sizes**2) or 1.0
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

    Overflows are ruled out, not priced: one would spoil the price of all that follows it.
    """
    graph, program = reference.graph, reference.program
    roomy = [replace(t, rules={i: without_ceiling(r) for i, r in t.rules.items()}) for t in tables]
    steps = step_variances(reference, roomy, goals, among)
    variances = np.zeros((len(graph.layers), len(tables), len(steps.goals)))
    for index, prices in steps.own.items():
        variances[graph.nodes[index].layer] += prices
    reads: dict[tuple[int, int], Array] = {}
    for index, prices in steps.reads.items():
        node = graph.nodes[index]
        edge = graph.nodes[node.args[0]].layer, node.layer
        reads[edge] = reads.get(edge, 0) + prices
    storages = [table.layers[0].storage for table in tables]
    return Prices(
        goals=steps.goals,
        bytes=np.array([layer_bytes(program, table.layers) for table in tables]).T,
        variances=variances,
        reads=reads,
        holds=np.array([[_keeps_digits(a, b) for b in storages] for a in storages]),
        barred={} if _cannot_overflow(reference, tables) else _overflows(reference, tables),
    )


def _cannot_overflow(reference: ReferenceModel, tables: Sequence[Table]) -> bool:
    """In bfloat16's range a large model is not worth a pass. Confirming would show an overflow."""
    limits = (limit for table in tables for limit in range_limits(table).values())
    return is_large(reference.program) and min(limits, default=math.inf) >= BFLOAT16.largest


def _keeps_digits(reader: Format, writer: Format) -> bool:
    return reader.holds(writer) or (not reader.fixed and reader.precision >= writer.precision)


def _overflows(reference: ReferenceModel, tables: Sequence[Table]) -> dict[tuple[int, int], float]:
    """Masked values may overflow, and a constant that is clamped cannot."""
    found = measure(reference, [], "Finding ranges")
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
            if (rule or is_read) and size > format.largest:
                barred[node.layer, dtype] = max(barred.get((node.layer, dtype), 0.0), size)
    return barred
