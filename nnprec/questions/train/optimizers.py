"""How weights change: SGD, Adam and AdamW as PyTorch computes them, and conjugate gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nnprec.config.train import OptimizerConfig
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.questions.train.elementwise import Elementwise, Tensors, alpha, stored
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Params, TrainingBatch

State = dict[str, Sequence[Array]]

# Conjugate gradient's line search brackets the least loss, and then fits parabolas.
_GROWTH, _MOST_TRIES = 4.0, 24  # to widen or narrow the bracket
_MOST_PARABOLAS, _CLOSE_ENOUGH = 4, 0.01  # of the length


class _Moved(NamedTuple):
    """What an optimiser's rule gives. The new weight is weight - fall."""

    weight: Tensor
    fall: Tensor
    state: Tensors
    decay: Tensor | None = None  # what weight decay changed, where it is stored by itself


@dataclass(frozen=True)
class UpdateResult:
    weights: Params
    state: State
    # The rest is only for a run in some precision.
    falls: Params = field(default_factory=dict)  # what was subtracted, before any rounding
    undecayed: Params = field(default_factory=dict)  # where weight decay changed nothing


class _Update:
    """One kernel for each parameter. It stores weights and state in the master format."""

    def __init__(self, optimizer: "Optimizer") -> None:
        objective, self.states = optimizer.objective, optimizer.states
        self._simulated = objective.precision is not None
        # Clipping comes after the loss scale is taken out again.
        scaled = objective.loss_scale != 1 or objective.is_dynamic
        self._unscales = scaled and not objective.problem.train.max_grad_norm
        read = objective.storage if objective.problem.train.is_plain else objective.master
        self._kernels = {
            name: Elementwise(
                objective,
                name,
                partial(self._formula, optimizer, optimizer.settings[name]),
                held=[master, read[name], *[master] * self.states],
                numbers=optimizer.scalars + self._unscales,
            )
            for name, master in objective.master.items()
        }

    def _formula(
        self, optimizer: "Optimizer", settings: OptimizerConfig, arrays: Tensors, numbers: Tensors
    ) -> Tensors:
        weight, gradient, *state = arrays
        if self._unscales:
            gradient, numbers = gradient * numbers[-1], numbers[:-1]
        moved = optimizer.rule(settings, weight, gradient, state, numbers)
        results = [stored(moved.weight - moved.fall), *moved.state]
        if self._simulated:
            results += [moved.fall] if moved.decay is None else [moved.fall, moved.decay]
        return results

    def at_rest(self, weights: Params) -> State:
        return {name: [np.zeros_like(value)] * self.states for name, value in weights.items()}

    def __call__(
        self,
        weights: Params,
        gradient: Params,
        state: State,
        numbers: Mapping[str, Sequence[float]],
        scale: float,
        seed: int,
    ) -> UpdateResult:
        """Empties `state` as it goes, so that the old and the new are never both whole."""
        new_weights, new_state, falls, undecayed = {}, State(), {}, {}
        for position, (name, kernel) in enumerate(self._kernels.items()):
            arrays = [weights[name], gradient[name], *state.pop(name)]
            own = [*numbers[name], 1 / scale] if self._unscales else numbers[name]
            new_weights[name], *rest = kernel(arrays, own, stream_key(seed, position), like=1)
            new_state[name], details = rest[: self.states], rest[self.states :]
            if details:
                falls[name] = details[0]
            if details[1:]:
                undecayed[name] = details[1] == 0
        return UpdateResult(new_weights, new_state, falls, undecayed)


class Optimizer(ABC):
    states = 0  # how many arrays it keeps for each parameter
    scalars = 0  # how many numbers its rule takes anew at each step

    def __init__(self, objective: Objective) -> None:
        self.objective, config = objective, objective.problem.train.optimizer
        self.settings = {name: config.of(name) for name in objective.master}
        self.update = _Update(self)

    @abstractmethod
    def rule(
        self,
        settings: OptimizerConfig,
        weight: Tensor,
        gradient: Tensor,
        state: Tensors,
        numbers: Tensors,
    ) -> _Moved: ...

    def numbers(self, settings: OptimizerConfig, number: int) -> Sequence[float]:
        return ()

    def step(
        self,
        weights: Params,
        gradient: Params,
        state: State,
        batch: TrainingBatch,
        number: int,
        scale: float = 1.0,
    ) -> UpdateResult:
        """`number` counts the steps from 1. The gradient is that of the loss times `scale`."""
        numbers = {name: self.numbers(each, number) for name, each in self.settings.items()}
        return self.update(weights, gradient, state, numbers, scale, batch.seed)

    def _with_decay(
        self, settings: OptimizerConfig, weight: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient with the weight's own term, and what that changed."""
        if not settings.decay:
            return gradient, None
        if settings.fused:
            return gradient + weight * settings.decay, None
        total = stored(gradient + weight * alpha(self.objective, weight, settings.decay))
        return total, total - stored(gradient)


class _Descent(Optimizer):
    """PyTorch's form: v = momentum v + gradient, then w = w - rate v."""

    def __init__(self, objective: Objective) -> None:
        config = objective.problem.train.optimizer
        self.states = int(any(each.momentum for each in (config, *config.groups)))
        super().__init__(objective)

    def rule(
        self,
        settings: OptimizerConfig,
        weight: Tensor,
        gradient: Tensor,
        state: Tensors,
        numbers: Tensors,
    ) -> _Moved:
        def factor(value: float) -> Tensor | float:
            return value if settings.fused else alpha(self.objective, weight, value)

        gradient, decay = self._with_decay(settings, weight, gradient)
        if not settings.momentum:
            return _Moved(weight, gradient * factor(settings.rate), state, decay)
        kept = state[0] * settings.momentum
        # A YAML network's plain momentum is one kernel. PyTorch's is mul_ and then add_.
        plain = not (self.objective.problem.is_module or settings.decay or settings.nesterov)
        velocity = (kept if plain or settings.fused else stored(kept)) + gradient
        new_state = [stored(velocity)]
        way = velocity if settings.fused else new_state[0]
        if settings.nesterov:
            way = gradient + way * factor(settings.momentum)
            way = way if settings.fused else stored(way)
        return _Moved(weight, way * factor(settings.rate), new_state, decay)


class _Adam(Optimizer):
    """PyTorch's default: a chain of tensor operations, each stored in the weights' format."""

    states = scalars = 2

    def rule(
        self,
        settings: OptimizerConfig,
        weight: Tensor,
        gradient: Tensor,
        state: Tensors,
        numbers: Tensors,
    ) -> _Moved:
        def result(x: Tensor) -> Tensor:
            return x if settings.fused else stored(x)

        (first, second), (rate, correction), decay = settings.betas, numbers, None
        if settings.type == "adam":
            gradient, decay = self._with_decay(settings, weight, gradient)
        elif settings.decay:
            shrunk = result(weight * (1 - settings.rate * settings.decay))
            weight, decay = shrunk, None if settings.fused else weight - shrunk
        mean = result(state[0] + (gradient - state[0]) * (1 - first))
        square = result(result(state[1] * second) + gradient * (1 - second) * gradient)
        root = result(result(square.apply("sqrt")) / correction)
        eps = settings.eps if settings.fused else alpha(self.objective, root, settings.eps)
        denominator = result(root + eps)  # in float16, 0 + 1e-8 is 0
        new_state = [stored(mean), stored(square)] if settings.fused else [mean, square]
        return _Moved(weight, mean / denominator * rate, new_state, decay)

    def numbers(self, settings: OptimizerConfig, number: int) -> Sequence[float]:
        first, second = (1 - beta**number for beta in settings.betas)
        return settings.rate / first, math.sqrt(second)


def settled_step(adam: OptimizerConfig) -> float:
    """The RMS of Adam's steps once the gradient is mostly noise, which its mean averages down."""
    return adam.rate * math.sqrt((1 - adam.betas[0]) / (1 + adam.betas[0]))


def decay_rate(settings: OptimizerConfig, gradient_rms: float) -> float:
    """The share of a weight that its decay takes off in a step, once the state has settled."""
    rate = settings.rate * settings.decay
    if settings.type == "adam":  # whose decay is part of the gradient, and is divided as that is
        return rate / (gradient_rms + settings.eps) if gradient_rms else 0.0
    return rate / (1 - settings.momentum)


class _ConjugateGradient(Optimizer):
    """Polak and Ribière's: u = gradient + gamma u, then w = w - length u. Its state is u.

    Its scalars (gamma, and the step's length) are computed in float64.
    """

    states = 1
    scalars = 2

    def rule(
        self,
        settings: OptimizerConfig,
        weight: Tensor,
        gradient: Tensor,
        state: Tensors,
        numbers: Tensors,
    ) -> _Moved:
        gamma, length = numbers
        uphill = stored(gradient + state[0] * gamma)
        return _Moved(weight, uphill * length, [uphill])

    def step(
        self,
        weights: Params,
        gradient: Params,
        state: State,
        batch: TrainingBatch,
        number: int,
        scale: float = 1.0,
    ) -> UpdateResult:
        slope = _vector(gradient[name] for name in weights)
        if number == 1:
            self.previous, self.length = slope, 1.0
        gamma = float((slope - self.previous) @ slope / (self.previous @ self.previous))

        def moved(length: float) -> UpdateResult:
            numbers = dict.fromkeys(weights, (gamma, length))
            return self.update(weights, gradient, dict(state), numbers, scale, batch.seed)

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


def make_optimizer(objective: Objective) -> Optimizer:
    config = objective.problem.train.optimizer
    if config.is_adam:
        return _Adam(objective)
    return _Descent(objective) if config.type == "sgd" else _ConjugateGradient(objective)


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
