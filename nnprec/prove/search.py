"""Searches the box for the input with the largest error, by simulating. It uses nothing of a proof.

The error has two parts. That of the weights is smooth, and is largest at corners and kinks. That of
the roundings looks random, but a step of a few last places leaves most of it as it was. So the best
inputs so far breed, with steps of every size, and a child keeps the size that worked.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.arrays import Array, deviation
from nnprec.prove.intervals import Interval
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import Trace

_ROUNDS, _FEWEST_ROUNDS = 40, 4  # of which a quarter try points at random
_CHILDREN, _FEWEST_CHILDREN = 1024, 8  # in a round
MOST_POINTS = _ROUNDS * _CHILDREN
_BROOD = 32  # children for each parent
_INHERITING = 0.6  # the children whose step is about their parent's; the others draw theirs anew
_MULTIPLES = 32  # of a power of two, in a typical step
_FINEST_STEP = 40  # bits below the box's width


@dataclass(frozen=True)
class Found:
    errors: Array  # the largest of each output value
    input: Array  # that gave the largest of them all
    # Inputs with large errors, the worst first. They guide a proof, and owe nothing to samples.
    suspects: Array


def split_inputs(graph: Graph, points: Array) -> dict[int, Array]:
    """Each input's values, from rows that hold one input after another."""
    nodes = [graph.nodes[index] for index in graph.inputs.values()]
    parts = np.split(points, np.cumsum([node.size for node in nodes])[:-1], 1)
    pairs = zip(nodes, parts, strict=True)
    return {node.index: part.reshape(len(points), *node.shape) for node, part in pairs}


def real_outputs(graph: Graph) -> list[Node]:
    nodes = (graph.nodes[index] for index in graph.outputs.values())
    return [node for node in nodes if node.size and not node.integer]


class WorstInputSearch:
    def __init__(self, simulation: Simulation, box: Interval) -> None:
        self._simulation, self._box, self._program = simulation, box, simulation.program
        table, work = simulation.table, simulation.program.work
        paired = simulation.paired or any(format.needs_pairs for format in table.formats)
        self._reference = ReferenceRunner(
            self._program, DOUBLE_DOUBLE if paired else FLOAT64
        ).for_erring_input()
        self._random = np.random.default_rng(simulation.seed)
        children = affordable(Allowance.SEARCH, _ROUNDS * work, _CHILDREN, _FEWEST_CHILDREN)
        each = max(children * work, 2 * self._program.batch_work(0))  # it has two readings
        self._rounds = affordable(Allowance.SEARCH, each, _ROUNDS, _FEWEST_ROUNDS)
        self._shape = children, len(box.low)
        # Steps are in bits below the box's width, down to a little under the input's last place.
        self._finest = min(table.layers[0].storage.precision + 4, _FINEST_STEP)
        values = sum(node.size for node in real_outputs(table.graph))
        self._worst = np.zeros(values)
        self._parents, self._errors = np.zeros((0, len(box.low))), np.zeros((0, values))
        self._steps = np.zeros(0)

    def run(self, known: Array) -> Found:
        """From the corners, from anywhere in the box, and at last from `known` inputs too."""
        low, width, quarter = self._box.low, self._box.width, self._rounds // 4
        self._try(np.where(self._corners(), self._box.high, low))
        for _ in range(quarter - 1):  # a third of these values end up on the box's faces
            self._try(low + width * self._random.uniform(-0.25, 1.25, self._shape))
        self._breed_for(self._rounds - 2 * quarter)
        suspects = self._worst_first()
        self._try(known)
        self._breed_for(quarter)
        return Found(self._worst, self._worst_first()[0], suspects)

    def _worst_first(self) -> Array:
        return np.asarray(self._parents[np.argsort(-self._errors.max(1), kind="stable")])

    def _breed_for(self, rounds: int) -> None:
        for _ in range(rounds):
            if np.isfinite(self._worst).all():
                self._breed()

    def errors(self, points: Array) -> Array:
        """Of each output value. It is infinite where the simulation alone is not finite."""
        batches = self._program.batches(len(points))
        return np.concatenate([self._batch_errors(points[x.start : x.stop]) for x in batches])

    @np.errstate(all="ignore")
    def _batch_errors(self, points: Array) -> Array:
        graph, count = self._program.graph, len(points)
        feed, outputs = split_inputs(graph, points), real_outputs(graph)
        stages = self._program.stages(count, whole=True)
        *_, last = Trace(self._reference, stages, feed, remember=False)
        simulated, rows = self._simulation.run(feed, 0, {node.index for node in outputs}), []
        for node in outputs:
            y, exact = simulated[node.index], last.values[node.index]
            error = np.nan_to_num(np.abs(deviation(y, exact)), nan=math.inf, posinf=math.inf)
            error = np.where(np.isfinite(exact), error, 0.0)
            rows.append(np.broadcast_to(error, (count, *node.shape)).reshape(count, -1))
        return np.hstack(rows)

    def _corners(self) -> Array:
        """All of them, if they are few."""
        children, width = self._shape
        if width >= children.bit_length():
            return np.asarray(self._random.random(self._shape) < 0.5)
        return np.asarray((np.arange(2**width)[:, None] >> np.arange(width)) % 2 == 1)

    def _breed(self) -> None:
        random, (children, width) = self._random, self._shape
        parents = random.integers(len(self._parents), size=children)
        inherited = self._steps[parents] + random.standard_normal(children)
        steps = np.where(
            random.random(children) < _INHERITING, inherited, self._any_steps(children)
        )
        moves = random.random(self._shape) < random.random((children, 1)) + 1 / width
        # A multiple of a power of two leaves an input's low bits, and so its rounding, alone.
        unit = np.ldexp(1.0, np.frexp(np.exp2(-steps)[:, None] * self._box.width / _MULTIPLES)[1])
        change = unit * np.rint(_MULTIPLES * random.standard_normal(self._shape))
        self._try(self._parents[parents] + np.where(moves, change, 0.0), steps)

    def _any_steps(self, count: int) -> Array:
        return self._random.uniform(0, self._finest, count)

    def _try(self, points: Array, steps: Array | None = None) -> None:
        points = np.clip(points, self._box.low, self._box.high)
        steps = np.concatenate(
            [self._any_steps(len(points)) if steps is None else steps, self._steps]
        )
        errors = np.concatenate([self.errors(points), self._errors])
        points, self._worst = (
            np.concatenate([points, self._parents]),
            np.maximum(self._worst, errors.max(0)),
        )
        # Half are the worst of all, and half those nearest to the worst of any one output value.
        count = max(self._shape[0] // _BROOD // 2, 1)
        with np.errstate(all="ignore"):
            overall, own = errors.max(1), np.nan_to_num(errors / self._worst).max(1)
        leaders = errors.argmax(0)[np.argsort(-self._worst)[:count]]
        best = np.unique(
            [
                overall.argmax(),
                *leaders,
                *_best_distinct(overall, count),
                *_best_distinct(own, count),
            ]
        )
        self._parents, self._errors, self._steps = points[best], errors[best], steps[best]


def _best_distinct(scores: Array, count: int) -> Array:
    """A step too small to change anything makes a twin, and twins would crowd the others out."""
    with np.errstate(over="ignore"):
        _, first = np.unique(scores.astype(np.float32), return_index=True)
    return np.asarray(first[-count:])
