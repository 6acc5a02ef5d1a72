"""Checks a reference that is too large for mpmath: a few values of each step, from its operands."""

from collections import Counter
from dataclasses import replace

import numpy as np

from nnprec.engine.program import Program
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Reach
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.norms import peak
from nnprec.reference.arithmetic import multiprecision
from nnprec.reference.runner import StageValues

_TERMS = 4000  # shared among the sums and dot products
_VALUES = 300  # shared among the elementwise steps
_MOST_TIMES = 8  # that one step is checked


class SpotCheck:
    """`worst` is the largest disagreement with mpmath, over the step's largest term or result."""

    def __init__(self, program: Program, dps: int, seed: int, evaluations: int) -> None:
        """It looks at so many of a batch's first evaluations."""
        self._first = slice(evaluations)
        self._exact, self._random = multiprecision(dps), np.random.default_rng(seed)
        steps = [node for node in program.live if node.size and not node.integer]
        sums = [node for node in steps if node.primitive.accumulates]
        elementwise = [node for node in steps if node.primitive.elementwise]
        chosen = _spread(elementwise, [1] * len(elementwise), _VALUES, self._random)
        chosen += _spread(sums, [program.fan_in(node) for node in sums], _TERMS, self._random)
        self._times, self.worst = Counter(node.index for node in chosen), 0.0

    def check(self, found: StageValues) -> None:
        for node in found.stage.nodes:
            for _ in range(self._times[node.index]):
                self.worst = max(self.worst, self._disagreement(node, found))

    def _disagreement(self, node: Node, found: StageValues) -> float:
        exact, result = self._exact, found.values[node.index]
        place = tuple(
            self._random.integers((result if node.constant else result[self._first]).shape)
        )
        args = _operands_at(node, [found.values[arg] for arg in node.args], place, result.shape)
        step = replace(node, op="sum") if node.op == "cumsum" else node
        wanted = exact.lower(exact.step(step, [exact.lift(x) for x in args])).reshape(())
        error = abs(float(deviation(result[place], wanted)))
        if not error > 0:  # an infinity or a NaN has no digits to check
            return 0.0
        largest = found.peaks[node.index][self._first].max()
        return error / float(max(abs(float(wanted.real)), largest, _term_size(node, args)))


def _spread(
    nodes: list[Node], costs: list[int], budget: int, random: np.random.Generator
) -> list[Node]:
    """Nodes in random order, and round again, until the budget is spent."""
    order = np.tile(random.permutation(len(nodes)), _MOST_TIMES)
    count = np.searchsorted(np.cumsum(np.array(costs)[order]), budget) + 1
    return [nodes[i] for i in order[:count]]


def _operands_at(
    node: Node, args: list[Array], place: tuple[int, ...], shape: tuple[int, ...]
) -> list[Array]:
    def at_place(operands: list[Array]) -> list[Array]:
        return [np.asarray(np.broadcast_to(x, shape)[place]) for x in operands]

    match node.primitive.reach:
        case Reach.ROW:
            return [args[0][place[:-1]]]
        case Reach.PREFIX:
            return [args[0][place[:-1]][: place[-1] + 1]]
        case Reach.MATRIX:
            a, b = (np.broadcast_to(x, shape[:-2] + x.shape[-2:])[place[:-2]] for x in args[:2])
            return [a[place[-2]][None, :], b[:, place[-1]][:, None], *at_place(args[2:])]
    return at_place(args)


def _term_size(node: Node, args: list[Array]) -> float:
    """Cancellation in a sum is the network's doing, and no fault of the arithmetic."""
    if not node.primitive.accumulates:
        return 0.0
    return peak(args[0].real * args[1].real.T if node.op == "dot" else args[0])
