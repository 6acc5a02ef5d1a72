"""Holds some steps of a run against float64: gradients at the same weights, and lost updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.formats import Format
from nnprec.numerics.norms import all_finite, norms, peak
from nnprec.questions.train.loop import Step
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Weights
from nnprec.reference.arithmetic import FLOAT64

_SINGULAR = ("div", "log", "log1p", "sqrt", "pow")  # can fail on values that are in range
_FEW_ZEROS, _MANY_ZEROS = 0.05, 0.25
_DAMAGED = 0.3  # digits, under which a gradient's steps are searched for an overflow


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
class GradientStats:
    """Of one layer's parameters."""

    values: int = 0
    size: float = 0.0  # the norm of the float64 gradients
    error: float = 0.0
    underflow: Share = field(default_factory=Share)
    lost: Share = field(default_factory=Share)  # by count
    lost_distance: Share = field(default_factory=Share)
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
        return self.underflow.value >= (_FEW_ZEROS if self.digits < 1 else _MANY_ZEROS)


@dataclass(frozen=True)
class Birth:
    """Where a value first stops being finite, though it is finite in float64."""

    step: int
    node: Node
    backward: bool
    format: Format
    peak: float  # the largest magnitude that float64 has there
    excess: float  # how many times too large the step's values get, there or later
    overflow: bool  # and not a division by zero, or the like


@dataclass(frozen=True)
class Examined:
    step: Step
    reference: Weights
    size: float
    underflows: int


class Examination:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.problem = objective, objective.problem
        self._floorless = Objective(self.problem, objective.precision, underflow=False)
        self.layer_stats = self._empty_tallies()
        self.sizes: list[float] = []  # of the whole float64 gradient, at each examined step
        self.birth: Birth | None = None
        # The steps that a loss scale has to suit: the largest gradient, and the most zeros.
        self.loudest: Examined | None = None
        self.faintest: Examined | None = None

    def examine(self, step: Step) -> None:
        scale = self.objective.loss_scale
        # With `snr` it has the same draws, so the estimator's own noise is no error.
        reference = self.objective.float64.gradient(step.weights, step.batch, 1.0)
        underflows = self._underflows(step, reference)
        for name, layer in self.problem.layer_of.items():
            stats = self.layer_stats[layer]
            stats.compare(step.gradient[name], scale, reference[name])
            stats.underflow.add(underflows[name], reference[name] != 0)
            self._tally_update(stats, step, name)
        count = sum(int(zeros.sum()) for zeros in underflows.values())
        seen = Examined(step, reference, norm(reference.values()), count)
        self.sizes.append(seen.size)
        self.loudest = max(self.loudest or seen, seen, key=lambda each: each.size)
        self.faintest = max(self.faintest or seen, seen, key=lambda each: each.underflows)
        if not self.birth and min(self.digits(seen, step.gradient, scale).values()) < _DAMAGED:
            self.birth = self._find_birth(step)

    def digits(self, seen: Examined, gradient: Weights, scale: float) -> dict[int, float]:
        """By layer, of a gradient at one examined step."""
        layer_stats = self._empty_tallies()
        for name, layer in self.problem.layer_of.items():
            layer_stats[layer].compare(gradient[name], scale, seen.reference[name])
        return {layer: stats.digits for layer, stats in layer_stats.items()}

    def _empty_tallies(self) -> dict[int, GradientStats]:
        return {layer: GradientStats() for layer in self.problem.layer_of.values()}

    def _underflows(self, step: Step, reference: Weights) -> Weights:
        """Zeros for want of range: not from cancellation, an exact fit or a ReLU that tipped."""
        zeros = {name: (step.gradient[name] == 0) & (reference[name] != 0) for name in reference}
        if not any(each.any() for each in zeros.values()):
            return zeros
        scale = self.objective.loss_scale
        spared = self._floorless.gradient(step.weights, step.batch, scale)
        for name, rounding in self.objective.storage.items():
            too_small = np.abs(reference[name]) * scale < rounding.format.smallest
            zeros[name] &= too_small | (spared[name] != 0)
        return zeros

    def _tally_update(self, stats: GradientStats, step: Step, name: str) -> None:
        fall, state = step.moved.falls[name], step.moved.state[name]
        optimizer = self.problem.train.optimizer
        # A step that underflows inside the optimiser is lost too.
        meant = (fall != 0) | ((step.gradient[name] != 0) & (optimizer.rate > 0))
        unmoved = step.moved.weights[name] == step.weights[name]
        stats.lost.add(meant & unmoved, meant)
        stats.lost_distance.add(np.abs(fall) * unmoved, np.abs(fall))
        if all_finite(step.gradient[name]):
            stats.state_overflows |= not all(map(all_finite, state))
        if optimizer.type == "adam":
            stats.vanished_squares.add((state[0] != 0) & (state[1] == 0), state[0] != 0)
            stats.zero_denominators += int(((state[1] == 0) & ~np.isfinite(fall)).sum())

    def _find_birth(self, step: Step) -> Birth | None:
        graph, scale = self.problem.graph(step.batch.rows), self.objective.loss_scale
        simulated, exact = (
            objective.backpropagate(step.weights, step.batch, scale, keep_all=True)
            for objective in (self.objective, self.objective.float64)
        )
        bad = {i for i, x in simulated.items() if (~np.isfinite(x) & np.isfinite(exact[i])).any()}
        # An infinite constant may be a harmless mask, so it is blamed last.
        harmed = not bad.isdisjoint(graph.gradients.values())
        if self.problem.train.gradient.type == "snr":  # which has no backward pass
            bad = {index for index in bad if index <= graph.loss}
        births = [
            node
            for node in graph.graph.nodes
            if node.index in bad and bad.isdisjoint(node.args) and (harmed or not node.constant)
        ]
        if not births:
            return None
        node = min(births, key=lambda node: node.constant)
        table = self.objective.runner(step.batch.rows).table
        assert table
        formats = {index: rule.rounding.format for index, rule in table.rules.items()}
        format = formats.get(node.index, table.layers[node.layer].compute)
        peaks = {index: peak(exact[index]) for index in bad}
        return Birth(
            step=step.number,
            node=node,
            backward=node.index > graph.loss,
            format=format,
            peak=peaks[node.index],
            excess=max([1.0, *(peaks[i] / formats[i].largest for i in bad if i in formats)]),
            overflow=node.op not in _SINGULAR or peaks[node.index] > format.largest,
        )


def norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(norms(array)[0] for array in arrays))
