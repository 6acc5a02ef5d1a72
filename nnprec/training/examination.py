"""Holds some steps of a run against float64: gradients at the same weights, and lost updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from nnprec.analysis.digits import digits
from nnprec.engine.arithmetic import FLOAT64
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite, norms
from nnprec.training.loop import Step
from nnprec.training.objective import Objective
from nnprec.training.problem import Weights

_DAMAGED = 0.3  # digits, under which a gradient's steps are searched for an overflow


@dataclass
class Share:
    part: float = 0.0
    whole: float = 0.0

    def add(self, part: Array, whole: Array) -> None:
        self.part += float(part.sum())
        self.whole += float(whole.sum())

    @property
    def value(self) -> float:
        return self.part / self.whole if self.whole else 0.0


@dataclass
class Tally:
    """Of one layer's parameters."""

    values: int = 0
    size: float = 0.0  # the norm of the float64 gradients
    error: float = 0.0
    underflow: Share = field(default_factory=Share)
    lost: Share = field(default_factory=Share)  # by count
    lost_distance: Share = field(default_factory=Share)
    vanished_squares: Share = field(default_factory=Share)  # in Adam's second moment
    state_overflows: bool = False

    def compare(self, gradient: Array, reference: Array) -> None:
        self.values += reference.size
        self.size = math.hypot(self.size, norm([reference]))
        self.error = math.hypot(self.error, norm([gradient - reference]))

    @property
    def rms(self) -> float:
        return self.size / math.sqrt(self.values)

    @property
    def digits(self) -> float:
        return digits(self.error, self.size, FLOAT64.digits)


@dataclass(frozen=True)
class Birth:
    """Where a value first stops being finite, though it is finite in float64."""

    step: int
    node: Node
    backward: bool
    peak: float  # the largest magnitude that float64 has there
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
        self.tallies = self._empty_tallies()
        self.sizes: list[float] = []  # of the whole float64 gradient, at each examined step
        self.birth: Birth | None = None
        # The steps that a loss scale has to suit: the largest gradient, and the most zeros.
        self.loudest: Examined | None = None
        self.faintest: Examined | None = None

    def examine(self, step: Step) -> None:
        scale, gradients = self.objective.loss_scale, self.problem.graph(step.batch.rows).gradients
        values = self.objective.float64.backpropagate(step.weights, step.batch, 1.0)
        reference = {name: values[index] for name, index in gradients.items()}
        underflows = self._underflows(step, reference)
        for name, layer in self.problem.layer_of.items():
            tally = self.tallies[layer]
            tally.compare(step.gradient[name] / scale, reference[name])
            tally.underflow.add(underflows[name], reference[name] != 0)
            self._tally_update(tally, step, name)
        count = sum(int(zeros.sum()) for zeros in underflows.values())
        seen = Examined(step, reference, norm(reference.values()), count)
        self.sizes.append(seen.size)
        self.loudest = max(self.loudest or seen, seen, key=lambda each: each.size)
        self.faintest = max(self.faintest or seen, seen, key=lambda each: each.underflows)
        if not self.birth and min(self.digits(seen, step.gradient, scale).values()) < _DAMAGED:
            self.birth = self._find_birth(step)

    def digits(self, seen: Examined, gradient: Weights, scale: float) -> dict[int, float]:
        """By layer, of a gradient at one examined step."""
        tallies = self._empty_tallies()
        for name, layer in self.problem.layer_of.items():
            tallies[layer].compare(gradient[name] / scale, seen.reference[name])
        return {layer: tally.digits for layer, tally in tallies.items()}

    def _empty_tallies(self) -> dict[int, Tally]:
        return {layer: Tally() for layer in self.problem.layer_of.values()}

    def _underflows(self, step: Step, reference: Weights) -> Weights:
        """Zeros that the backward pass makes: not a ReLU that tipped over, nor an exact fit."""
        zeros = {name: (step.gradient[name] == 0) & (reference[name] != 0) for name in reference}
        if not any(each.any() for each in zeros.values()):
            return zeros
        graph, batch = self.problem.graph(step.batch.rows), step.batch
        simulated = self.objective.backpropagate(step.weights, batch, 1.0, keep_all=True)
        given = {i: FLOAT64.lift(value) for i, value in simulated.items() if i <= graph.loss}
        exact = self.objective.float64.runner(batch.rows).run(given, graph.gradients.values(), 0)
        return {name: zeros[name] & (exact[i] != 0) for name, i in graph.gradients.items()}

    def _tally_update(self, tally: Tally, step: Step, name: str) -> None:
        fall, state = step.moved.falls[name], step.moved.state[name]
        optimizer = self.problem.train.optimizer
        # A step that underflows inside the optimiser is lost too.
        meant = (fall != 0) | ((step.gradient[name] != 0) & (optimizer.rate > 0))
        unmoved = step.moved.weights[name] == step.weights[name]
        tally.lost.add(meant & unmoved, meant)
        tally.lost_distance.add(np.abs(fall) * unmoved, np.abs(fall))
        if all_finite(step.gradient[name]):
            tally.state_overflows |= not all(map(all_finite, state))
        if optimizer.type == "adam":
            tally.vanished_squares.add((state[0] != 0) & (state[1] == 0), state[0] != 0)

    def _find_birth(self, step: Step) -> Birth | None:
        graph, scale = self.problem.graph(step.batch.rows), self.objective.loss_scale
        simulated, exact = (
            objective.backpropagate(step.weights, step.batch, scale, keep_all=True)
            for objective in (self.objective, self.objective.float64)
        )
        bad = {i for i, x in simulated.items() if (~np.isfinite(x) & np.isfinite(exact[i])).any()}
        # An infinite constant may be a harmless mask, so it is blamed last.
        harmed = not bad.isdisjoint(graph.gradients.values())
        masks = {index for index in bad if graph.graph.nodes[index].constant}
        births = [
            node
            for node in graph.graph.nodes
            if node.index in bad and bad.isdisjoint(node.args) and (harmed or not node.constant)
        ]
        if not births:
            return None
        node = min(births, key=lambda node: node.index in masks)
        peak = float(np.abs(exact[node.index]).max())
        rule = (table := self.objective.runner(step.batch.rows).table) and table.rules.get(
            node.index
        )
        singular = node.op in ("div", "log", "log1p", "sqrt", "pow")
        overflow = not singular or (rule is not None and peak > rule.rounding.format.largest)
        return Birth(step.number, node, node.index > graph.loss, peak, overflow)


def norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(norms(array)[0] for array in arrays))
