"""`nnprec.compare`."""

from typing import Unpack

from nnprec.analysis.budget import cheapest
from nnprec.api.options import File, Options
from nnprec.api.task import Task
from nnprec.report.comparison import Comparison

LADDER = ("float64", "float32", "tf32", "float16", "bfloat16", "int8", "fp8", "mxfp8", "nvfp4")


def compare(
    model: File, *, min_digits: float | None = None, **options: Unpack[Options]
) -> Comparison:
    """What each dtype keeps and costs and, given a budget, the cheapest that meets it."""
    task = Task.load(model, options)
    budget = task.budget(min_digits)
    # float64 needs a double-double reference, which is slow on a model of real size.
    ladder = LADDER[1:] if task.job.onnx else LADDER
    precisions = task.job.precisions(ladder)
    if len(precisions) == 1 and not options.get("dtype"):  # the file's dtype is one candidate
        precisions = precisions[0].in_dtypes([*ladder, precisions[0].dtype])
    report = task.study(precisions)
    if not budget:
        return task.finish(Comparison(**vars(report)))
    misses = [miss for run in report.runs for miss in budget.violations(report, run)]
    best = cheapest(report.runs, misses)
    return task.finish(
        Comparison(
            **vars(report),
            budget=budget.terms(),
            cheapest=best.dtype if best else None,
            misses=misses,
        )
    )
