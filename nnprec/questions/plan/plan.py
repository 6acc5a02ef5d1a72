"""A confirmed plan, with the reason for each layer that it keeps wide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.diagnose.wording import number
from nnprec.engine import blas
from nnprec.engine.effort import Allowance, is_large
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import CheckedMeasurement, Setup
from nnprec.questions.analyze.summary import kept_digits
from nnprec.questions.plan.bits_search import BitsSearch, too_few_bits
from nnprec.questions.plan.counts import parameter_counts
from nnprec.questions.plan.dtype_search import DtypeSearch
from nnprec.questions.plan.fixed.accumulators import accumulators
from nnprec.questions.plan.fixed.request import WordRequest
from nnprec.questions.plan.fixed.search import WordSearch
from nnprec.questions.plan.results import Plan, Uniform, WideLayer
from nnprec.questions.plan.search import Attempt, planned_on
from nnprec.reference.model import ReferenceModel
from nnprec.results import ReferenceCheck, Report, Run, Violation
from nnprec.verdict.budget import Budget

_Search = DtypeSearch | WordSearch


@dataclass(frozen=True)
class Outcome:
    report: Report  # of the plan or, if there is none, of the best that was reached
    precision: Precision
    plan: Plan | None
    violations: list[Violation]


@blas.single_threaded()
def find_plan(
    model: Model,
    candidates: Sequence[Precision] | WordRequest,
    budget: Budget,
    setup: Setup,
    max_bits: float | None = None,
) -> Outcome:
    def searched(reference: ReferenceModel) -> tuple[CheckedMeasurement, tuple[_Search, Attempt]]:
        search = _search(reference, candidates, budget, max_bits)
        attempt = search.run()
        return search.checked(attempt), (search, attempt)

    if max_bits is not None and not isinstance(candidates, WordRequest):
        program = Program(model.graph)
        if is_large(program) and (miss := too_few_bits(program, candidates, max_bits)):
            return Outcome(_unrun(model), candidates[0], None, [miss])
    precisions = [candidates.typical] if isinstance(candidates, WordRequest) else candidates
    first = setup.reference(model, precisions)
    checked, (search, attempt) = setup.with_good_reference(first, searched)
    if attempt.passed and is_large(checked.reference.program):
        checked.reference.shortcuts.note(Allowance.SOUND_RUNS, 0, 1)
        run = attempt.run
    else:  # with the prediction and the shares, which the search itself had no need of
        run = checked.run(checked.figures()[0], trials=False)
    plan = _plan(search, attempt) if attempt.passed else None
    missed = [] if plan else search.violations(checked, run)  # now with their causes
    run = replace(run, planned=bool(attempt.precision.layers))
    return Outcome(checked.report([run]), attempt.precision, plan, missed)


def _unrun(model: Model) -> Report:
    reference = ReferenceCheck(kind="none", verified_digits=0.0)
    return Report(name=model.name, seed=model.seed, fan_in_rule=None, reference=reference, runs=[])


def _search(
    reference: ReferenceModel,
    candidates: Sequence[Precision] | WordRequest,
    budget: Budget,
    max_bits: float | None,
) -> _Search:
    if isinstance(candidates, WordRequest):
        return WordSearch(reference, candidates, budget)
    if max_bits is not None:
        return BitsSearch(reference, candidates, budget, max_bits)
    return DtypeSearch(reference, candidates, budget)


def _plan(search: _Search, attempt: Attempt) -> Plan:
    reference, uniform = search.reference, search.uniform
    names, samples = list(reference.graph.modules), reference.model.samples.count
    counts = parameter_counts(reference.program)
    plan = Plan(
        layers={},
        parameters=dict(zip(names, counts, strict=True)),
        bits_per_weight=8 * attempt.run.weight_bytes / sum(counts) if any(counts) else None,
        simulations=search.simulations,
        unseen_samples=max(samples - planned_on(reference) * reference.graph.rows, 0),
        uniform=_uniform(uniform.run) if uniform else None,
        wide=[],
    )
    if isinstance(search, WordSearch):
        found = accumulators(reference, attempt.checked.simulations[0].table)
        precision = attempt.precision
        rules = {x: precision.rule_for(x, module) for x, module in reference.graph.modules.items()}
        return replace(
            plan,
            layers={name: dict(precision.layers[rule]) for name, rule in rules.items() if rule},
            accumulators={names[layer]: each for layer, each in found.items()},
            margin=search.margin(attempt),
        )
    dtypes = search.dtypes_of(attempt.choice)
    last = dict(zip(search.units, names, strict=True))  # it names the unit
    wide = filter(None, (_wide(search, attempt, unit, name) for unit, name in last.items()))
    return replace(
        plan,
        layers=dict(zip(names, dtypes, strict=True)),
        wide=sorted(wide, key=lambda layer: (not layer.out_of_range, -layer.extra_bytes)),
    )


def _uniform(run: Run) -> Uniform:
    return Uniform(
        dtype=run.dtype,
        bytes=run.bytes,
        weight_bytes=run.weight_bytes,
        digits=kept_digits(run.output),
    )


def _wide(search: DtypeSearch, attempt: Attempt, layer: int, called: str) -> WideLayer | None:
    """Why the layer does not take the next cheaper dtype."""
    prices, choice = search.prices, attempt.choice
    costs, own = search.sizes[layer], choice[layer]
    cheaper = [dtype for dtype, cost in enumerate(costs) if cost < costs[own]]
    if not cheaper:
        return None
    other = max(cheaper, key=lambda dtype: (costs[dtype], -prices.variances[layer, dtype].sum()))
    name, size = search.tables[other].precision.dtype, prices.barred.get((layer, other))
    if search.best and search.best.choice[layer] != own:
        cramped = search.tables[search.best.choice[layer]].precision.dtype
        reason = f"{cramped} leaves little headroom"
    elif size is None:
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
