"""What a report of training assumes about its loop."""

from collections.abc import Iterator, Sequence

from nnprec.errors import listed
from nnprec.precision.keys import DECLARED
from nnprec.questions.train.gradients import followed_share
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import TrainingProblem


def loop_notes(problem: TrainingProblem, objectives: Sequence[Objective]) -> Iterator[str]:
    train = problem.train
    for each in objectives:
        if each.precision and each.precision.dtype == DECLARED:
            types = listed([*dict.fromkeys(x.format.name for x in each.storage.values())])
            yield f"`declared` keeps the module's own types. The trained parameters are {types}."
    if (count := train.accumulate_steps) > 1:
        yield f"Each step adds up the gradients of {count:,} batches or ranks, one after another."
        if (own := problem.batches_in_step) < count:
            yield (
                f"To get them, a step repeats {'one batch' if own == 1 else f'{own:,} batches'}. "
                "That is the worst case: "
                "new batches agree less, and their sum stalls later."
            )
        if (share := followed_share(problem)) < 1:
            yield f"A sample of {share:.2g} of the gradient's values went through every addition."
    if train.max_grad_norm:
        yield f"The gradient is clipped to a norm of {train.max_grad_norm:g}."
    if train.ema:
        yield f"An average of the weights has a decay of {train.ema.decay:.10g}."
    if problem.is_module and train.loss_scale == "dynamic":
        if problem.chose_steps:
            yield "The loss scale starts where GradScaler's would settle, if that is under 65536."
        if any(x.format.name == "float16" for each in objectives for x in each.master.values()):
            yield "GradScaler refuses float16 parameters, so its rule was followed without it."
