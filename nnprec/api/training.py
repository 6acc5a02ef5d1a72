"""`nnprec.train`."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Literal, Unpack

from nnprec.api.options import (
    Arrays,
    File,
    ModelSource,
    Options,
    model_source,
    output_path,
    refuse_options,
    several,
)
from nnprec.api.task import Task
from nnprec.config.file import own_config
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.frontends.cache import refuse_cache_in_training
from nnprec.frontends.job import Job
from nnprec.frontends.shared.needs import Needs
from nnprec.numerics.formats import FLOAT32
from nnprec.precision.keys import DECLARED, Precision
from nnprec.report.assumptions import worded
from nnprec.report.training import Training

if TYPE_CHECKING:
    from nnprec.frontends.torch.optimizer import TorchOptimizer
    from nnprec.questions.train.problem import TrainingProblem


@tidying_up
def train(
    model: ModelSource,
    *,
    targets: Arrays | None = None,
    optimizer: object = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    master_weights: str | None = None,
    loss_scale: float | Literal["dynamic"] | None = None,
    save: File | None = None,
    **options: Unpack[Options],
) -> Training:
    """Whether the network still learns in each dtype. Divergence is a result, not an exception.

    A PyTorch model takes a few steps, from which the findings say what a long run will do.
    With no `dtype`, it has the types that it came in.
    `optimizer` is as the key of `train:`, or a `torch.optim` optimiser, whose settings are read.
    """
    from nnprec.questions.train.problem import load_problem
    from nnprec.questions.train.step_graph import differentiated

    for key in ("reference", "dps"):
        if options.get(key) is not None:
            cause = "train has no such option: its reference is always the float64 run"
            raise UserError(cause, place=key)
    refuse_options(options, "train", "calibration", "output_kind", "scheduler", "gradients")
    save = output_path(save, "--save", ".safetensors")
    own = _torch_optimizer(optimizer, has_rate=learning_rate is not None)
    if optimizer is not None:  # first, so that the user's other keys can change its settings
        first = {"optimizer": own.keys if own else optimizer}
        options["train"] = [first, *several(options.get("train"))]  # type: ignore[list-item]
    is_module = bool(own_config(model_source(model), ()).imported)
    needs = Needs((DECLARED if is_module else FLOAT32.name,), step=is_module)

    def load(options: Options) -> tuple[Task, "TrainingProblem"]:
        task = Task.load(model, options, writes=[save], targets=targets, needs=needs)
        job, precisions = task.job, _precisions(task.job)
        task.refuse_undeployable(precisions, "train")
        refuse_cache_in_training(job.config.precision)
        if save is not None and len(precisions) > 1:
            raise UserError("a file holds one dtype", place="--save", hint="choose it with --dtype")
        trained = set(differentiated(job.model.graph))
        problem = load_problem(
            job,
            own.by_parameter(job.config.module, trained) if own else None,
            epochs=epochs,
            learning_rate=learning_rate,
            master_weights=master_weights,
            loss_scale=loss_scale,
        )
        problem.assumptions += own.notes(job.config.module) if own else ()
        return task, problem

    task, problem = load(options)
    precisions = _precisions(task.job)

    @cache
    def problem_in(dtype: str) -> "TrainingProblem":
        """A module is traced only in the dtypes that were asked for, and in float32."""
        is_traced = dtype in (FLOAT32.name, *(each.dtype for each in precisions))
        return problem if is_traced or not is_module else load({**options, "dtype": dtype})[1]

    def variant(dtype: str, settings: Sequence[str]) -> tuple["TrainingProblem", Precision]:
        return problem_in(dtype), task.precision_with(dtype, settings)

    with task.setup() as setup:
        from nnprec.questions.train.real_run import RealSteps, real_steps
        from nnprec.questions.train.runs import train_in_each

        real = real_steps(task.job.model, precisions, setup) if is_module else RealSteps()
    report = train_in_each(problem, precisions, variant, real, task.progress, save)
    return task.finish(Training(**worded(report)))


def _precisions(job: Job) -> list[Precision]:
    """By default float32, unless a module's parameters have other types: float32 would pass it."""
    parameters = (node for node in job.model.graph.nodes if node.is_parameter)
    types = {node.attrs.get("formats", {}).get(DECLARED, FLOAT32) for node in parameters}
    return job.precisions([FLOAT32.name if types <= {FLOAT32} else DECLARED])


def _torch_optimizer(given: object, has_rate: bool) -> "TorchOptimizer | None":
    if given is None or isinstance(given, str | Mapping):
        return None
    torch = sys.modules.get("torch")  # whoever holds one has imported it
    if not (torch and isinstance(given, torch.optim.Optimizer)):
        cause = f"expected a name, a mapping or a torch.optim optimiser, not {type(given).__name__}"
        raise UserError(cause, place="optimizer")
    from nnprec.frontends.torch.optimizer import TorchOptimizer

    return TorchOptimizer(given, has_rate)
