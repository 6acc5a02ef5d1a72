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
from nnprec.questions.train.problem import TrainingBatch, Weights
from nnprec.questions.train.update import Moved, State, Update

Tensors = Sequence[Tensor]


class Optimizer(ABC):
    states = 0  # arrays that it keeps for each parameter
    numbers = 0  # that change from step to step

    def __init__(self, objective: Objective, config: train.OptimizerConfig) -> None:
        self.objective, self.config = objective, config
        self.update = Update(objective, self.rule, self.states, self.numbers)

    @abstractmethod
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        """How far a weight falls, and the new state."""

    def step(
        self, weights: Weights, gradient: Weights, state: State, batch: TrainingBatch, number: int
    ) -> Moved:
        """`number` counts the steps from 1."""
        return self.update(weights, gradient, state, (), batch.seed)


class Descent(Optimizer):
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        return gradient * self.config.rate, ()


class Momentum(Optimizer):
    """PyTorch's form, in which the learning rate stays out of the velocity."""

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
        self, weights: Weights, gradient: Weights, state: State, batch: TrainingBatch, number: int
    ) -> Moved:
        first, second = (1 - beta**number for beta in self.config.betas)
        numbers = (self.config.rate / first, math.sqrt(second))
        return self.update(weights, gradient, state, numbers, batch.seed)


class ConjugateGradient(Optimizer):
    """Polak and Ribière's. Its state is minus the search direction, which the weights fall along.

    Its scalars (gamma, and the step's length) are computed in float64.
    """

    states = 1
    numbers = 2

    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        gamma, length = numbers
        uphill = _stored(gradient + state[0] * gamma)
        return uphill * length, [uphill]

    def step(
        self, weights: Weights, gradient: Weights, state: State, batch: TrainingBatch, number: int
    ) -> Moved:
        slope = _vector(gradient[name] for name in weights)
        if number == 1:
            self.previous, self.length = slope, 1.0
        gamma = float((slope - self.previous) @ slope / (self.previous @ self.previous))

        def moved(length: float) -> Moved:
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
