"""Figures of some steps of a run: the gradient's error against float64, and lost updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from nnprec.harm import is_broken
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import all_finite, norms
from nnprec.questions.train.birth import Birth, find_birth
from nnprec.questions.train.loop import TrainingStep
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Params
from nnprec.reference.arithmetic import FLOAT64

# The share of zeros at which a gradient vanishes: if it keeps under a digit, and otherwise.
_FEW_ZEROS, _MANY_ZEROS = 0.05, 0.25
_DAMAGED = 0.3  # a step whose gradient keeps fewer digits is searched for an overflow


@dataclass
class Share:
    part: float = 0.0
    whole: float = 0.0

    def add(self, part: Array, whole: Array) -> None:
        self.part += float(part.sum(dtype=float))
        self.whole += float(whole.sum(dtype=float))

    @property
    def value(self) -> float:
        return self.part / self.whole if self.whole else 0.0


@dataclass
class LayerStats:
    """Of one layer's parameters."""

    values: int = 0
    size: float = 0.0  # the norm of the float64 gradients
    error: float = 0.0  # the norm of their errors
    underflow: Share = field(default_factory=Share)
    lost: Share = field(default_factory=Share)  # updates that leave a weight as it was
    lost_distance: Share = field(default_factory=Share)  # the same, weighted by their size
    vanished_squares: Share = field(default_factory=Share)  # in Adam's second moment
    zero_denominators: int = 0  # in Adam's step
    state_overflows: bool = False

    def compare(self, gradient: Array, scale: float, reference: Array) -> None:
        self.values += reference.size
        self.size = math.hypot(self.size, norm([reference]))
        self.error = math.hypot(self.error, norm([FLOAT64.lift(gradient) / scale - reference]))

    @property
    def rms(self) -> float:
        return self.size / math.sqrt(self.values)

    @property
    def digits(self) -> float:
        return digits(self.error, self.size, FLOAT64.digits)

    @property
    def vanishes(self) -> bool:
        """A few zeros among gradients that keep their digits are harmless."""
        return self.underflow.value >= (_FEW_ZEROS if is_broken(self.digits) else _MANY_ZEROS)


@dataclass(frozen=True)
class SampledStep:
    step: TrainingStep
    reference: Params  # the float64 gradient, at the same weights
    size: float  # its norm
    underflows: int


class TrainingStats:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.problem = objective, objective.problem
        self._floorless = Objective(self.problem, objective.precision, underflow=False)
        self.layers = self._empty_stats()
        self.sizes: list[float] = []  # of the whole float64 gradient, at each sampled step
        self.birth: Birth | None = None
        # A loss scale must not overflow the first of these, and should rescue the second.
        self.largest_gradient: SampledStep | None = None
        self.most_underflows: SampledStep | None = None

    def add(self, step: TrainingStep) -> None:
        scale = self.objective.loss_scale
        # With `snr`, both gradients take the same draws, so only the dtype makes them differ.
        reference = self.objective.float64.gradient(step.weights, step.batch, 1.0)
        underflows = self._underflows(step, reference)
        for name, layer in self.problem.layer_of.items():
            stats = self.layers[layer]
            stats.compare(step.gradient[name], scale, reference[name])
            stats.underflow.add(underflows[name], reference[name] != 0)
            self._add_update(stats, step, name)
        count = sum(int(zeros.sum()) for zeros in underflows.values())
        seen = SampledStep(step, reference, norm(reference.values()), count)
        self.sizes.append(seen.size)
        self.largest_gradient = max(self.largest_gradient or seen, seen, key=lambda each: each.size)
        self.most_underflows = max(
            self.most_underflows or seen, seen, key=lambda each: each.underflows
        )
        if not self.birth and min(self.digits(seen, step.gradient, scale).values()) < _DAMAGED:
            self.birth = find_birth(self.objective, step)

    def digits(self, seen: SampledStep, gradient: Params, scale: float) -> dict[int, float]:
        """By layer, of a gradient at one sampled step."""
        layers = self._empty_stats()
        for name, layer in self.problem.layer_of.items():
            layers[layer].compare(gradient[name], scale, seen.reference[name])
        return {layer: stats.digits for layer, stats in layers.items()}

    def _empty_stats(self) -> dict[int, LayerStats]:
        return {layer: LayerStats() for layer in self.problem.layer_of.values()}

    def _underflows(self, step: TrainingStep, reference: Params) -> Params:
        """Zeros that more range would prevent, unlike those of cancellation or a ReLU's branch."""
        zeros = {name: (step.gradient[name] == 0) & (reference[name] != 0) for name in reference}
        if not any(each.any() for each in zeros.values()):
            return zeros
        scale = self.objective.loss_scale
        spared = self._floorless.gradient(step.weights, step.batch, scale)
        for name, rounding in self.objective.storage.items():
            too_small = np.abs(reference[name]) * scale < rounding.format.smallest
            zeros[name] &= too_small | (spared[name] != 0)
        return zeros

    def _add_update(self, stats: LayerStats, step: TrainingStep, name: str) -> None:
        fall, state = step.update.falls[name], step.update.state[name]
        optimizer = self.problem.train.optimizer
        # An update is lost too where rate x gradient underflows to 0 inside the optimiser.
        meant = (fall != 0) | ((step.gradient[name] != 0) & (optimizer.rate > 0))
        unmoved = step.update.weights[name] == step.weights[name]
        stats.lost.add(meant & unmoved, meant)
        stats.lost_distance.add(np.abs(fall) * unmoved, np.abs(fall))
        if all_finite(step.gradient[name]):
            stats.state_overflows |= not all(map(all_finite, state))
        if optimizer.type == "adam":
            stats.vanished_squares.add((state[0] != 0) & (state[1] == 0), state[0] != 0)
            stats.zero_denominators += int(((state[1] == 0) & ~np.isfinite(fall)).sum())


def norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(norms(array)[0] for array in arrays))
