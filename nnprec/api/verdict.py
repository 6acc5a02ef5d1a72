"""`nnprec.check`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from nnprec.api.options import File, ModelSource, Options, checked_digits, file_or_mapping
from nnprec.api.task import Task
from nnprec.config.settings import Settings
from nnprec.diagnose.violations import violations
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.frontends.shared.needs import Needs
from nnprec.report.notes import budget_terms, worded
from nnprec.report.presentable import Presentable
from nnprec.report.verdict import Verdict
from nnprec.verdict.baseline import read_baseline
from nnprec.verdict.budget import MAX_DROP, output_layers


@tidying_up
def check(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    baseline: File | Presentable | Mapping[str, Any] | None = None,
    max_drop: float | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Whether every dtype meets the budget. A miss is a result, not an exception."""
    if max_drop is not None and baseline is None:
        raise UserError("there is no --baseline to drop from", place="--max-drop")
    drop = MAX_DROP if max_drop is None else checked_digits(max_drop, "--max-drop")
    if isinstance(baseline, Presentable):
        baseline = baseline.to_dict()
    if baseline is not None:
        baseline = file_or_mapping(baseline, "baseline", "a report, or its JSON file")
    task = Task.load(model, options, reads=[baseline], budget=budget, needs=Needs(verdict=True))
    task.refuse_unfit_for_verdict()
    precisions = task.chosen_precisions()
    gate = task.budget(min_digits)
    if baseline is not None:
        dtypes = [precision.dtype for precision in precisions]
        earlier = read_baseline(baseline, dtypes, output_layers(gate.graph), task.job.model)
        gate = replace(gate, baseline=earlier, max_drop=drop)
    if not gate:
        hint = "give --min-digits, --budget or --baseline, or add a `budget:` block"
        raise UserError("there is no budget to check", place=task.job.place, hint=hint)
    report = task.judge(precisions, gate, shares=False, remedies=True)
    missed = [each for run in report.runs for each in violations(gate, report, run)]
    return task.finish(
        Verdict(
            **worded(report),
            passed=not missed,
            violations=missed,
            budget=budget_terms(gate.limits()),
            limits=gate.limits(),
        )
    )
