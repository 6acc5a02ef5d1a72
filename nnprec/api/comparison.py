"""`nnprec.compare`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from nnprec.api.ladders import ladder_for
from nnprec.api.options import ModelSource, Options, several
from nnprec.api.task import Task
from nnprec.api.varied import VariedRequest
from nnprec.config.settings import Settings
from nnprec.config.vary import Vary, parse_vary
from nnprec.diagnose.harm import is_costly
from nnprec.diagnose.violations import violations
from nnprec.engine.heap import tidying_up
from nnprec.frontends.shared.needs import ANY_DTYPE
from nnprec.report.comparison import Comparison, Remedied
from nnprec.report.notes import budget_terms, worded
from nnprec.results import Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.rules import cheapest


@tidying_up
def compare(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    vary: Vary | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """What each dtype keeps and costs and, given a budget, the cheapest that meets it.

    With `vary`, there is a run for each value of some keys of the file, in each dtype.
    """
    if keys := parse_vary(several(vary)):
        return VariedRequest(model, options, budget, min_digits).compare(keys)
    needs = replace(ANY_DTYPE, verdict=min_digits is not None or bool(budget))
    task = Task.load(model, options, budget=budget, needs=needs)
    if gate := task.budget(min_digits):
        task.refuse_unfit_for_verdict()
    precisions = task.job.precisions(())
    # A plan's layer rules would override the other dtypes, and leave only their names.
    chosen = task.dtype_given or task.job.model.original or task.job.planned
    if not precisions or (len(precisions) == 1 and not chosen):  # the file's is one candidate
        ladder = ladder_for(task)
        own = precisions[0].in_dtypes([*ladder, precisions[0].dtype]) if precisions else None
        precisions = own or task.job.precisions(ladder)
    report = task.judge(precisions, gate, shares=True)
    misses = [miss for run in report.runs for miss in violations(gate, report, run)] if gate else []
    best = cheapest(report.runs, misses) if gate else None
    return task.finish(
        Comparison(
            **worded(report),
            budget=budget_terms(gate.limits()),
            limits=gate.limits(),
            cheapest=best.dtype if best else None,
            misses=misses,
            remedied=_remedied(task, report.runs, gate, misses),
        )
    )


def _remedied(
    task: Task, runs: Sequence[Run], gate: Budget, misses: Sequence[Violation]
) -> list[Remedied]:
    """Each dtype that breaks, run again with the settings of its remedy.

    Logits or embeddings that work need none, unless they miss the budget.
    """
    missed = {miss.dtype for miss in misses}
    cures = {
        run.dtype: trial.settings
        for run in runs
        for cause in run.findings
        if (trial := cause.trial)
        and (cause.severity == "error" or (is_costly(cause) and run.dtype in missed))
    }
    precisions = [task.precision_with(dtype, settings) for dtype, settings in cures.items()]
    if not precisions:
        return []
    report = task.judge(precisions, gate, shares=True)
    return [
        Remedied(settings=settings, run=run, misses=violations(gate, report, run) if gate else [])
        for settings, run in zip(cures.values(), report.runs, strict=True)
    ]
