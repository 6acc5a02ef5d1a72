"""How weights change: gradient descent with momentum, Adam and conjugate gradient, and their loop.

An optimiser's rule is an elementwise graph, so that its steps round like any others.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from nnprec.config import train
from nnprec.data.draws import generator
from nnprec.engine.program import Program
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.precision.keys import Precision
from nnprec.questions.train.objective import Objective, simulation_of
from nnprec.questions.train.problem import Params, TrainingBatch, TrainingProblem

Tensors = Sequence[Tensor]
# (gradient, state, this step's scalars) -> (fall, new state). The new weight is weight - fall.
UpdateRule = Callable[[Tensor, Tensors, Tensors], tuple[Tensor, Tensors]]
State = Mapping[str, Sequence[Array]]

# Conjugate gradient's line search brackets the least loss, and then fits parabolas.
_GROWTH, _MOST_TRIES = 4.0, 24  # to widen or narrow the bracket
_MOST_PARABOLAS, _CLOSE_ENOUGH = 4, 0.01  # of the length


@dataclass(frozen=True)
class UpdateResult:
    weights: Params
    state: State
    falls: Params  # what was subtracted from each weight, before the result was rounded


class _Update:
    """One kernel for each parameter. It stores weights and state in the master format."""

    def __init__(
        self, objective: Objective, rule: UpdateRule, states: int, numbers: int = 0
    ) -> None:
        self.states = states
        self._kernels = {
            name: _UpdateKernel(objective, name, rule, states, numbers) for name in objective.master
        }

    def at_rest(self, weights: Params) -> State:
        return {name: [np.zeros_like(value)] * self.states for name, value in weights.items()}

    def __call__(
        self, weights: Params, gradient: Params, state: State, numbers: Sequence[float], seed: int
    ) -> UpdateResult:
        new_weights, new_state, falls = {}, {}, {}
        scalars = [np.asarray(number) for number in numbers]
        for position, (name, kernel) in enumerate(self._kernels.items()):
            # A dense layer's gradient is a transposed view. Taking every array in that memory
            # order spares a slow copy here, and another in the next forward pass.
            axes = np.argsort(gradient[name].strides)[::-1]
            arrays = [x.transpose(axes) for x in (weights[name], gradient[name], *state[name])]
            given = dict(zip(kernel.leaves, [*arrays, *scalars], strict=True))
            values = kernel.simulation.compute(given, kernel.results, stream_key(seed, position))
            back = np.argsort(axes)
            new_weights[name], falls[name], *rest = (
                values[i].transpose(back) for i in kernel.results
            )
            new_state[name] = rest
        return UpdateResult(new_weights, new_state, falls)


class _UpdateKernel:
    """Updates one number. The engine takes a parameter's elements as stacked evaluations."""

    def __init__(
        self, objective: Objective, name: str, rule: UpdateRule, states: int, numbers: int
    ) -> None:
        builder, master = Builder(), objective.master[name]
        roundings = [master, objective.storage[name], *[master] * states]
        with builder.layer(name, "update"):
            # These need no cast, because they come already rounded.
            weight, gradient, *state = arrays = [builder.emit("input", (), ()) for _ in roundings]
            scalars = [
                builder.cast(builder.emit("input", (), ()), Role.CONSTANT) for _ in range(numbers)
            ]
            if objective.loss_scale != 1:
                gradient = gradient * (1 / Fraction(objective.loss_scale))
            fall, new_state = rule(gradient, state, scalars)
            results = [builder.result(weight - fall), fall, *new_state]
        self.leaves = [x.node.index for x in arrays] + [x.node.args[0] for x in scalars]
        self.results = [x.node.index for x in results]
        program = Program(builder.finish({str(i): x for i, x in enumerate(results)}))
        held = dict(zip(self.leaves, roundings, strict=False))
        self.simulation = simulation_of(program, _precision(objective, name), held)


def _precision(objective: Objective, name: str) -> Precision | None:
    """The layer's own arithmetic, unless the optimiser keeps its weights in another format."""
    if objective.precision is None:
        return None
    keys, master = objective.keys[objective.problem.layer_of[name]], objective.master[name]
    own = {"compute": keys.compute.name} if master.format == keys.storage else {}
    return Precision(
        {
            "storage": master.format.name,
            "rounding": master.mode,
            "overflow": "saturate" if master.saturate else "ieee",
            "subnormals": "flush" if master.flush else "keep",
            **own,
        }
    )


class Optimizer(ABC):
    states = 0  # how many arrays it keeps for each parameter
    numbers = 0  # how many scalars its rule takes anew at each step

    def __init__(self, objective: Objective, config: train.OptimizerConfig) -> None:
        self.objective, self.config = objective, config
        self.update = _Update(objective, self.rule, self.states, self.numbers)

    @abstractmethod
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        """What to subtract from the weight, and the new state."""

    def step(
        self, weights: Params, gradient: Params, state: State, batch: TrainingBatch, number: int
    ) -> UpdateResult:
        """`number` counts the steps from 1."""
        return self.update(weights, gradient, state, (), batch.seed)


class _Descent(Optimizer):
    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        return gradient * self.config.rate, ()


class _Momentum(Optimizer):
    """PyTorch's form: v = momentum v + gradient, then w = w - rate v."""

    states = 1

    def rule(self, gradient: Tensor, state: Tensors, numbers: Tensors) -> tuple[Tensor, Tensors]:
        velocity = _stored(state[0] * self.config.momentum + gradient)
        return velocity * self.config.rate, [velocity]


class _Adam(Optimizer):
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


class _ConjugateGradient(Optimizer):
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
        return (_Momentum if config.momentum else _Descent)(objective, config)
    return (_Adam if config.type == "adam" else _ConjugateGradient)(objective, config)


def line_search(loss_at: Callable[[float], float], guess: float) -> float:
    """The length with the least loss, from the loss's values alone. On a parabola it is exact.

    The loss there is no higher than at 0. The length is 0 only if no such other is found.
    """

    @cache
    def loss(length: float) -> float:
        value = loss_at(length)
        return math.inf if math.isnan(value) else value

    low, best = 0.0, guess
    for _ in range(_MOST_TRIES):
        if loss(best) <= loss(0.0):
            break
        best /= _GROWTH
    else:
        return 0.0
    # A tie counts as no rise: in a narrow format a short step may change no weight at all.
    for _ in range(_MOST_TRIES):
        if not loss(best * _GROWTH) <= loss(best) < math.inf:
            break
        low, best = best, best * _GROWTH
    else:
        return best if loss(best) < loss(0.0) else guess
    high = best * _GROWTH
    for fit in range(_MOST_PARABOLAS):
        left = (best - low) * (loss(high) - loss(best))
        right = (high - best) * (loss(low) - loss(best))
        if not 0 < left + right < math.inf:
            break
        vertex = best + ((high - best) * right - (best - low) * left) / (2 * (left + right))
        if fit and abs(vertex - best) < _CLOSE_ENOUGH * best:
            break
        if loss(vertex) < loss(best):
            best, vertex = vertex, best
        low, high = (vertex, high) if vertex < best else (low, vertex)
    return best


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
