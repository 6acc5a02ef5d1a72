"""An exponential moving average of the weights. It follows a run, and has no part in it."""

from functools import partial

import numpy as np

from nnprec.config.train import Average
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.questions.train.elementwise import Elementwise, Tensors, alpha, stored
from nnprec.questions.train.objective import Objective, rounded
from nnprec.questions.train.problem import Params


class MovingAverage:
    def __init__(self, objective: Objective, config: Average, weights: Params) -> None:
        self._objective, self._seed = objective, objective.problem.config.seed
        own = config.dtype != "storage"
        self.roundings = objective.roundings(config.dtype) if own else objective.master
        formula = partial(_formula, objective, config)
        self._kernels = {
            name: Elementwise(objective, name, formula, [rounding, objective.master[name]])
            for name, rounding in self.roundings.items()
        }
        self.values = {name: rounded(x, self.roundings[name], 0) for name, x in weights.items()}

    def add(self, weights: Params, seed: int) -> None:
        self.values = {
            name: self._towards(name, average, weights[name], stream_key(seed, 2, position))
            for position, (name, average) in enumerate(self.values.items())
        }

    def stuck(self, name: str, gap: float) -> tuple[Array, Array]:
        """The averages that would not move if their weights were this much larger, and all."""
        average = self.values[name]
        weights = rounded(average * (1 + gap), self._objective.master[name], self._seed)
        apart = (weights != average) & np.isfinite(average)
        return apart & (self._towards(name, average, weights, self._seed) == average), apart

    def _towards(self, name: str, average: Array, weights: Array, seed: int) -> Array:
        return self._kernels[name]([average, weights], (), seed, like=1)[0]


def _formula(objective: Objective, config: Average, arrays: Tensors, _: Tensors) -> Tensors:
    average, weight = arrays
    if config.update == "lerp":
        return [stored(average + (stored(weight) - average) * (1 - config.decay))]
    part = weight * alpha(objective, weight, 1 - config.decay)
    return [stored(stored(average * config.decay) + part)]
