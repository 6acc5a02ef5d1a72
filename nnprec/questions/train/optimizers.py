"""Gradient descent with momentum, Adam and conjugate gradient. Each makes one run's steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from nnprec.config import train
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.questions.train.line_search import line_search
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Params, TrainingBatch
from nnprec.questions.train.update import State, Update, UpdateResult

Tensors = Sequence[Tensor]


class Optimizer(ABC):
    states = 0  # how many arrays it keeps for each parameter
    numbers = 0  # how many scalars its rule takes anew at each step

    def __init__(self, objective: Objective, config: train.OptimizerConfig) -> None:
        self.objective, self.config = objective, config
        self.update = Update(objective, self.rule, self.states, self.numbers)

    @abstractmethod
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        """What to subtract from the weight, and the new state."""

    def step(
        self, weights: Params, gradient: Params, state: State, batch: TrainingBatch, number: int
    ) -> UpdateResult:
        """`number` counts the steps from 1."""
        return self.update(weights, gradient, state, (), batch.seed)


class Descent(Optimizer):
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        return gradient * self.config.rate, ()


class Momentum(Optimizer):
    """PyTorch's form: v = momentum v + gradient, then w = w - rate v."""

    states = 1

    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        velocity = _stored(state[0] * self.config.momentum + gradient)
        return velocity * self.config.rate, [velocity]


class Adam(Optimizer):
    """PyTorch's default: a chain of tensor operations, each stored in the weights' format."""

    states = numbers = 2

    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        (first, second), (rate, correction) = self.config.betas, numbers
        mean = _stored(state[0] + (gradient - state[0]) * (1 - first))
        square = _stored(_stored(state[1] * second) + gradient * (1 - second) * gradient)
        root = _stored(_stored(square.apply("sqrt")) / correction)
        denominator = _stored(root + self.config.eps)  # in float16, 0 + 1e-8 is 0
        return mean / denominator * rate, [mean, square]

    def step(
        self, weights: Params, gradient: Params, state: State, batch: TrainingBatch, number: int
    ) -> UpdateResult:
        first, second = (1 - beta**number for beta in self.config.betas)
        numbers = (self.config.rate / first, math.sqrt(second))
        return self.update(weights, gradient, state, numbers, batch.seed)


class ConjugateGradient(Optimizer):
    """Polak and Ribière's: u = gradient + gamma u, then w = w - length u. Its state is u.

    Its scalars (gamma, and the step's length) are computed in float64.
    """

    states = 1
    numbers = 2

    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        gamma, length = numbers
        uphill = _stored(gradient + state[0] * gamma)
        return uphill * length, [uphill]

    def step(
        self, weights: Params, gradient: Params, state: State, batch: TrainingBatch, number: int
    ) -> UpdateResult:
        slope = _vector(gradient[name] for name in weights)
        if number == 1:
            self.previous, self.length = slope, 1.0
        gamma = float((slope - self.previous) @ slope / (self.previous @ self.previous))

        def moved(length: float) -> UpdateResult:
            return self.update(weights, gradient, state, (gamma, length), batch.seed)

        uphill = moved(0.0).state
        if not 0 < _vector(uphill[name][0] for name in weights) @ slope < math.inf:
            gamma = 0.0  # not a direction of descent: restart
        length = line_search(
            lambda length: self.objective.loss(moved(length).weights, batch).item(), self.length
        )
        self.previous, self.length = slope, length or self.length
        return moved(length)


def _vector(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


def _stored(x: Tensor) -> Tensor:
    return x.builder.result(x)


def make_optimizer(objective: Objective) -> Optimizer:
    config = objective.problem.train.optimizer
    if config.type == "sgd":
        return (Momentum if config.momentum else Descent)(objective, config)
    return (Adam if config.type == "adam" else ConjugateGradient)(objective, config)
