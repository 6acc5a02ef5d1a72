"""`nnprec.plan`."""

from typing import Any, Unpack

from nnprec.api.options import File, ModelSource, Options, output_path
from nnprec.api.task import Task
from nnprec.config.settings import Settings
from nnprec.errors import UserError
from nnprec.files import write_atomically
from nnprec.frontends.recipes import PLAN_MARK
from nnprec.precision.keys import DECLARED, Precision
from nnprec.questions.plan.file import precision_yaml
from nnprec.report.document import visible
from nnprec.report.planning import Planning

PLAN_DTYPES = ("float16", "float32")
EXPORT_DTYPES = ("float32", "float16", "bfloat16")


def plan(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    out: File | None = None,
    export: File | None = None,
    **options: Unpack[Options],
) -> Planning:
    """The mix of dtypes with the fewest bytes that meets the budget. `.plan` is None if none."""
    out = output_path(out, "--out", ".yaml", ".yml")
    export = output_path(export, "--export", ".onnx")
    task = Task.load(model, options, writes=[out, export], budget=budget)
    if not (gate := task.budget(min_digits)):
        raise UserError("there is no budget to plan for", hint="give --min-digits or --budget")
    task.refuse_unfit_for_verdict()
    candidates = _candidates(task, export is not None)
    from nnprec.questions.plan.plan import find_plan

    with task.setup() as setup:
        found = find_plan(task.job.model, candidates, gate, setup)
    if found.plan and export is not None and task.job.onnx:
        from nnprec.frontends.onnx.export import export_mixed

        clamp = found.precision.keys.get("clamp_constants", False)
        export_mixed(
            task.job.onnx, found.plan.layers, export, task.job.files, clamp_constants=clamp
        )
    if found.plan and out is not None:
        comment = f"{PLAN_MARK}, for {', '.join(gate.terms())}."
        write_atomically(out, precision_yaml(found.precision, visible(comment)))
    extras: dict[str, Any] = {
        "plan": found.plan,
        "violations": found.violations,
        "precision": found.precision,
    }
    return task.finish(Planning(**vars(found.report), **extras, budget=gate.terms()))


def _candidates(task: Task, exporting: bool) -> list[Precision]:
    """A plan takes the place of the file's layer rules, and of its dtype if it has only one."""
    precisions = task.job.precisions(PLAN_DTYPES)
    if len(precisions) == 1 and not task.dtype_given:
        precisions = precisions[0].in_dtypes([precisions[0].dtype, *PLAN_DTYPES])
    task.refuse_exact(precisions, "plan")
    if "storage" in precisions[0].keys or any(p.dtype == DECLARED for p in precisions):
        raise UserError(
            "a plan chooses the formats, so `storage` and `declared` have no place in it"
        )
    if exporting and not task.job.onnx:
        raise UserError("only an ONNX model can be exported", place="--export")
    if exporting and (own := precisions[0].keys.keys() & {"weights", "operands"}):
        cause = f"an exported layer has one dtype, so `{min(own)}` cannot be set apart"
        raise UserError(cause, place="--export")
    for precision in precisions if exporting else ():
        if precision.dtype not in EXPORT_DTYPES:
            hint = f"choose among {', '.join(EXPORT_DTYPES)}"
            raise UserError(f"cannot export {precision.dtype}", place="--export", hint=hint)
    return [Precision(precision.keys) for precision in precisions]
