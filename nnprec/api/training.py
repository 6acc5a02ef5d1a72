"""`nnprec.train`."""

from typing import Unpack

from nnprec.api.options import Arrays, File, ModelSource, Options, output_path
from nnprec.api.task import Task
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.frontends.shared.needs import Needs
from nnprec.report.assumptions import worded
from nnprec.report.training import Training


@tidying_up
def train(
    model: ModelSource,
    *,
    targets: Arrays | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    master_weights: str | None = None,
    loss_scale: float | None = None,
    save: File | None = None,
    **options: Unpack[Options],
) -> Training:
    """Whether the network still learns in each dtype. Divergence is a result, not an exception."""
    from nnprec.questions.train.problem import load_problem

    for key in ("reference", "dps"):
        if options.get(key) is not None:
            cause = "train has no such option: its reference is always the float64 run"
            raise UserError(cause, place=key)
    for key in ("calibration", "output_kind", "scheduler", "text", "tokens"):
        if options.get(key) is not None:
            raise UserError("train has no such option", place=key)
    save = output_path(save, "--save", ".safetensors")
    task = Task.load(model, options, writes=[save], targets=targets, needs=Needs())
    precisions = task.job.precisions(["float32"])
    task.refuse_undeployable(precisions, "train")
    if save is not None and len(precisions) > 1:
        raise UserError("a file holds one dtype", place="--save", hint="choose it with --dtype")
    problem = load_problem(
        task.job,
        epochs=epochs,
        learning_rate=learning_rate,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    from nnprec.questions.train.runs import train_in_each

    report = train_in_each(problem, precisions, task.progress, save)
    return task.finish(Training(**worded(report)))
