"""The steps of training, for one run or for several side by side."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnprec.data.draws import generator
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.questions.train.optimizers import Optimizer
from nnprec.questions.train.problem import Params, TrainingBatch, TrainingProblem
from nnprec.questions.train.update import UpdateResult


@dataclass(frozen=True)
class TrainingStep:
    number: int  # steps and epochs count from 1
    epoch: int
    batch: TrainingBatch
    weights: Params  # before the update
    gradient: Params  # times the loss scale
    update: UpdateResult


def steps_in_epoch(problem: TrainingProblem) -> int:
    return math.ceil(problem.count / problem.rows)


def steps(optimizer: Optimizer, samples: Array, seed: int) -> Iterator[TrainingStep]:
    """The last axis of `samples` lists a run's training set. Any other axes stack runs.

    The batches depend on it and on the seed alone, so that all precisions see the same ones.
    """
    objective, problem = optimizer.objective, optimizer.objective.problem
    weights: Params = {
        name: np.broadcast_to(value, samples.shape[:-1] + value.shape)
        for name, value in objective.held(problem.start, problem.config.seed).items()
    }
    state, number = optimizer.update.at_rest(weights), 0
    for epoch in range(1, problem.train.epochs + 1):
        order = samples
        if problem.train.shuffle and problem.rows < problem.count:
            order = samples[..., generator(seed, "order", epoch).permutation(problem.count)]
        for first in range(0, problem.count, problem.rows):
            number += 1
            batch = problem.batch(
                order[..., first : first + problem.rows], stream_key(seed, number)
            )
            gradient = objective.gradient(weights, batch, objective.loss_scale)
            update = optimizer.step(weights, gradient, state, batch, number)
            yield TrainingStep(number, epoch, batch, weights, gradient, update)
            weights, state = update.weights, update.state
