"""A confirmed plan, with the reason for each layer that it keeps wide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.hazards import number
from nnprec.engine import blas
from nnprec.engine.model import Model
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup
from nnprec.questions.analyze.summary import kept_digits
from nnprec.questions.budget.gate import Budget
from nnprec.questions.plan.results import Plan, Uniform, WideLayer
from nnprec.questions.plan.search import Attempt, Search
from nnprec.reference.check import better_arithmetic
from nnprec.results import Report, Run, Violation


@dataclass(frozen=True)
class Outcome:
    report: Report  # of the plan or, if there is none, of the best that was reached
    precision: Precision
    plan: Plan | None
    violations: list[Violation]


@blas.single_threaded()
def find_plan(
    model: Model, candidates: Sequence[Precision], budget: Budget, setup: Setup
) -> Outcome:
    reference = setup.reference(model, candidates)
    tables = reference.calibration.tables(candidates)
    while True:
        search = Search(reference, tables, budget)
        search.run()
        attempt = search.best or max(search.attempts, key=lambda attempt: attempt.spare)
        checked = attempt.checked
        if attempt is not search.attempts[0]:
            checked = CheckedMeasurement.of(reference, checked.simulations, checked.measurement)
        if checked.digits.enough or not (better := better_arithmetic(reference, setup.kind)):
            # With the prediction and the shares, which the search itself had no need of.
            report = checked.report([checked.run(checked.figures()[0], trials=False)])
            plan = _plan(search, attempt) if attempt.passed else None
            return Outcome(report, attempt.precision, plan, attempt.violations)
        reference = reference.in_arithmetic(better)


def _plan(search: Search, attempt: Attempt) -> Plan:
    reference, uniform = search.reference, search.uniform
    dtypes = [table.precision.dtype for table in search.tables]
    last = dict(zip(search.units, reference.graph.modules, strict=True))  # it names the unit
    wide = filter(None, (_wide(search, attempt, unit, name) for unit, name in last.items()))
    return Plan(
        layers={
            layer.name: dtypes[attempt.choice[unit]]
            for layer, unit in zip(reference.graph.layers, search.units, strict=True)
        },
        simulations=len(search.attempts),
        unseen_samples=max(
            reference.model.samples.count - search.planned_on * reference.graph.rows, 0
        ),
        uniform=_uniform(uniform.run) if uniform else None,
        wide=sorted(wide, key=lambda layer: (not layer.out_of_range, -layer.extra_bytes)),
    )


def _uniform(run: Run) -> Uniform:
    return Uniform(dtype=run.dtype, bytes=run.bytes, digits=kept_digits(run.output))


def _wide(search: Search, attempt: Attempt, layer: int, called: str) -> WideLayer | None:
    """Why the layer does not take the next cheaper dtype."""
    prices, choice = search.prices, attempt.choice
    costs, own = prices.bytes[layer], choice[layer]
    cheaper = [dtype for dtype, cost in enumerate(costs) if cost < costs[own]]
    if not cheaper:
        return None
    other = max(cheaper, key=lambda dtype: (costs[dtype], -prices.variances[layer, dtype].sum()))
    name, size = search.tables[other].precision.dtype, prices.barred.get((layer, other))
    if size is None:
        changed = (*choice[:layer], other, *choice[layer + 1 :])
        before = prices.variance(choice)
        growth = (prices.variance(changed) / np.where(before > 0, before, np.inf)).max()
        drop = math.log10(max(growth, 1)) / 2
        reason = f"{name} would cost {f'{drop:.2f}' if drop >= 0.005 else 'under 0.01'} digits"
    else:
        reason = f"{name} failed here" if math.isnan(size) else f"{number(size)} overflows {name}"
    return WideLayer(
        layer=called,
        dtype=search.tables[own].precision.dtype,
        extra_bytes=round(costs[own] - costs.min()),
        out_of_range=size is not None,
        reason=reason,
    )
