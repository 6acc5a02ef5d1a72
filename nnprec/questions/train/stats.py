"""What some steps of a run show against float64: each layer's gradient digits, underflows and lost
updates, the first value that is not finite, and the loss scale that would help most.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.ranges import NonFiniteOrigins
from nnprec.engine.evaluate import evaluate
from nnprec.harm import is_broken
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import all_finite, norms, peak
from nnprec.precision.table import Table, range_limits
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import TrainingStep
from nnprec.questions.train.problem import Params
from nnprec.reference.arithmetic import FLOAT64

# The share of zeros at which a gradient vanishes: if it keeps under a digit, and otherwise.
_FEW_ZEROS, _MANY_ZEROS = 0.05, 0.25
_DAMAGED = 0.3  # a step whose gradient keeps fewer digits is searched for an overflow

_LOSS_SCALES = [4.0**power for power in range(21)]
SCALE_HEADROOM = 4.0  # for a loss scale: gradients may grow between the steps that were sampled
_NOTICEABLE = 0.5  # digits, that a loss scale gains or loses


@dataclass
class _Share:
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
    underflow: _Share = field(default_factory=_Share)
    lost: _Share = field(default_factory=_Share)  # updates that leave a weight as it was
    lost_distance: _Share = field(default_factory=_Share)  # the same, weighted by their size
    vanished_squares: _Share = field(default_factory=_Share)  # in Adam's second moment
    zero_denominators: int = 0  # in Adam's step
    state_overflows: bool = False

    def compare(self, gradient: Array, scale: float, reference: Array) -> None:
        self.values += reference.size
        self.size = math.hypot(self.size, _norm([reference]))
        self.error = math.hypot(self.error, _norm([FLOAT64.lift(gradient) / scale - reference]))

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
class _SampledStep:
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
        self.non_finite: FirstNonFinite | None = None
        # A loss scale must not overflow the first of these, and should rescue the second.
        self.largest_gradient: _SampledStep | None = None
        self.most_underflows: _SampledStep | None = None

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
        seen = _SampledStep(step, reference, _norm(reference.values()), count)
        self.sizes.append(seen.size)
        self.largest_gradient = max(self.largest_gradient or seen, seen, key=lambda each: each.size)
        self.most_underflows = max(
            self.most_underflows or seen, seen, key=lambda each: each.underflows
        )
        if self.non_finite:
            return
        if min(self.digits(seen, step.gradient, scale).values()) < _DAMAGED:
            self.non_finite = _first_non_finite(self.objective, step)

    def digits(self, seen: _SampledStep, gradient: Params, scale: float) -> dict[int, float]:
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


def _norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(norms(array)[0] for array in arrays))


@dataclass(frozen=True)
class FirstNonFinite:
    """Where a step first gets a value that is not finite, though float64's is."""

    hazard: Hazard
    table: Table
    step: int
    backward: bool
    in_loss: bool
    excess: float  # the largest ratio of a float64 value to its format's limit, here or later


def _first_non_finite(objective: Objective, step: TrainingStep) -> FirstNonFinite | None:
    batch, graph = step.batch, objective.problem.graph(step.batch.rows)
    feed = objective.feed(step.weights, batch, objective.loss_scale)
    simulation, plain = objective.simulation(batch.rows), objective.float64.simulation(batch.rows)
    steps = simulation.steps_between(feed, graph.gradients.values())
    exact = evaluate(steps, plain.step_from(0), feed, None, plain.constants)
    origins = NonFiniteOrigins(
        simulation, exact.__getitem__, lambda index, _: ~np.isfinite(exact[index])
    )
    evaluate(steps, origins.watching(simulation.step_with(batch.seed)), feed, (), origins.constant)

    found = origins.found
    harmed = not found.keys().isdisjoint(graph.gradients.values())
    if objective.problem.train.gradient.type == "snr":  # it has no backward pass
        found = {index: hazard for index, hazard in found.items() if index <= graph.loss}
    # An infinite constant may be a harmless mask. It is blamed last, and only if a gradient broke.
    hazards = [hazard for hazard in found.values() if harmed or not hazard.node.constant]
    if not hazards:
        return None
    hazard = min(hazards, key=lambda hazard: (hazard.node.constant, hazard.node.index))
    limits = range_limits(simulation.table)
    return FirstNonFinite(
        hazard,
        simulation.table,
        step.number,
        backward=hazard.node.index > graph.loss,
        in_loss=hazard.node.layer == graph.graph.nodes[graph.loss].layer,
        excess=max([1.0, *(peak(exact[i]) / limits[i] for i in found if i in limits)]),
    )


def best_loss_scale(run_stats: TrainingStats) -> float:
    """Of the scales that do not overflow, the least that is within half a digit of the best."""
    objective = run_stats.objective
    largest, weakest = run_stats.largest_gradient, run_stats.most_underflows
    assert largest and weakest

    def digits(seen: _SampledStep, scale: float) -> dict[int, float]:
        gradient = objective.gradient(seen.step.weights, seen.step.batch, scale)
        return run_stats.digits(seen, gradient, scale)

    def total(scale: float) -> float:
        return sum(sum(digits(seen, scale).values()) for seen in (weakest, largest))

    own = objective.loss_scale
    unharmed, totals = digits(largest, own), {own: total(own)}
    for scale in (scale for scale in _LOSS_SCALES if scale > own):
        stressed = digits(largest, scale * SCALE_HEADROOM)
        if any(stressed[layer] < unharmed[layer] - _NOTICEABLE for layer in unharmed):
            break
        totals[scale] = total(scale)
    return min(scale for scale in totals if totals[scale] > max(totals.values()) - _NOTICEABLE)
