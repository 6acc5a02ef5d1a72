"""The training loop: its batches, its loss scale, and its steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from nnprec.data.draws import generator
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.numerics.norms import all_finite
from nnprec.questions.train.gradients import Clipped, Summed, clipped, summed
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import Optimizer, UpdateResult
from nnprec.questions.train.problem import Params, TrainingBatch, TrainingProblem

_GROWTH, _GROWTH_INTERVAL = 2.0, 2000  # of a dynamic loss scale, as in PyTorch's GradScaler


@dataclass(frozen=True)
class TakenStep:
    number: int  # steps and epochs count from 1
    epoch: int
    batches: Sequence[TrainingBatch]
    weights: Params  # before the update
    scale: float
    summed: Summed
    clipped: Clipped | None
    update: UpdateResult
    skipped: bool  # by a dynamic loss scale, since a gradient was not finite

    @property
    def gradient(self) -> Params:
        """Times the loss scale."""
        return self.summed.gradient


def first_weights(objective: Objective) -> Params:
    return objective.held(objective.problem.start, objective.problem.config.seed)


def steps(optimizer: Optimizer, samples: Array, seed: int) -> Iterator[TakenStep]:
    """The last axis of `samples` lists a run's training set. Any other axes stack runs."""
    objective, problem = optimizer.objective, optimizer.objective.problem
    weights: Params = {
        name: np.broadcast_to(value, samples.shape[:-1] + value.shape)
        for name, value in first_weights(objective).items()
    }
    state, scale = optimizer.update.at_rest(weights), objective.loss_scale
    updates = since_change = 0  # of the scale
    schedule = islice(batches_by_step(problem, samples, seed), problem.steps)
    for number, (epoch, batches) in enumerate(schedule, 1):
        total, cut = summed(objective, weights, batches, scale), None
        skipped = objective.is_dynamic and not all(map(all_finite, total.gradient.values()))
        if skipped:
            update = UpdateResult(weights, state)
        else:
            if problem.train.max_grad_norm:
                cut = clipped(objective, total.gradient, scale, batches[0].seed)
            updates += 1
            update = optimizer.step(
                weights, (cut or total).gradient, state, batches[0], updates, scale
            )
        yield TakenStep(number, epoch, batches, weights, scale, total, cut, update, skipped)
        weights, state = update.weights, update.state
        del total, cut, update  # each is as large as the model
        since_change += 1
        if skipped or (objective.is_dynamic and since_change == _GROWTH_INTERVAL):
            scale, since_change = scale / _GROWTH if skipped else scale * _GROWTH, 0


def batches_by_step(
    problem: TrainingProblem, samples: Array, seed: int
) -> Iterator[tuple[int, list[TrainingBatch]]]:
    """With each step's epoch. They depend on the arguments alone, and not on the precision."""
    number, each = 0, problem.batches_in_step
    for epoch in count(1):
        order = samples
        if problem.shuffles:
            order = samples[..., generator(seed, "order", epoch).permutation(problem.count)]
        for step in range(problem.steps_in_epoch):
            number, batches = number + 1, []
            for turn in range(each):
                first = (step * each + turn) % problem.batches * problem.rows
                key = stream_key(seed, number, turn) if turn else stream_key(seed, number)
                batches.append(problem.batch(order[..., first : first + problem.rows], key))
            yield epoch, batches
