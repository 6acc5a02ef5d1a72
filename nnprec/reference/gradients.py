"""How large each gradient would be, had the terms of its last sums not cancelled.

Those are over the batch, so sqrt(sum of terms^2) is also about how much another batch would
change the gradient. An error far under it does no harm, however small the gradient itself is.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.passes import gradient_nodes
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import StageValues

ZERO = 1e-11  # of its terms: float64 itself leaves about this much of a sum that is exactly 0
_KEEP_TERMS = ("cast", "reshape", "transpose", "neg", "add", "sub")  # each once, and unscaled


class LastSums:
    """Those that each gradient is made from with no other in between, and the steps since."""

    def __init__(self, graph: Graph, gradients: Iterable[int], backward: Collection[int]) -> None:
        self.backward = backward  # the nodes of the backward pass
        self.plain: dict[int, list[int]] = {}  # the sums of each gradient that only adds some up
        self.followed: set[int] = set()  # of the other gradients: the sums, and the steps since
        for index in gradients:
            nodes = self._since_sums(graph, graph.nodes[index])
            steps = [node for node in nodes if not _is_sum(node)]
            if all(_keeps_terms(graph, node) for node in steps):
                self.plain[index] = [node.index for node in nodes if _is_sum(node)]
            else:
                self.followed |= {node.index for node in nodes if node.args}

    @classmethod
    def of_step(cls, graph: Graph) -> "LastSums":
        """There are none unless the graph is a training step."""
        gradients = [index for index in graph.outputs.values() if graph.nodes[index].is_gradient]
        return cls(graph, gradients, gradient_nodes(graph))

    def _since_sums(self, graph: Graph, gradient: Node) -> list[Node]:
        found, todo = {gradient.index: gradient}, [gradient]
        while todo:
            node = todo.pop()
            for arg in () if _is_sum(node) else node.args:
                if arg in self.backward and arg not in found:
                    found[arg] = graph.nodes[arg]
                    todo.append(found[arg])
        return [*found.values()]


def _is_sum(node: Node) -> bool:
    return node.op in ("sum", "dot") or node.primitive.has(Fact.OVERLAPS)


def _keeps_terms(graph: Graph, node: Node) -> bool:
    return node.op in _KEEP_TERMS and all(graph.nodes[x].size == node.size for x in node.args)


class GradientTerms:
    """Of one batch of the reference, whose stages it must be shown in order."""

    def __init__(self, sums: LastSums, evaluations: int) -> None:
        self._sums, self._count = sums, evaluations
        self._plain_sums = {index for own in sums.plain.values() for index in own}
        # All are by node, and all but the squares by evaluation.
        self._terms: dict[int, Array] = {}  # the norm of a plain sum's
        self._squares: dict[int, Array] = {}  # of each value's terms, added up
        self._peaks: dict[int, Array] = {}
        self._shrunk: dict[int, Array] = {}  # by how much, since a sum that is exactly 0

    @np.errstate(all="ignore")
    def note(self, found: StageValues) -> None:
        self._squares = {i: x for i, x in self._squares.items() if i in found.values}
        for node in found.stage.nodes:
            if node.index in self._plain_sums:
                self._terms[node.index] = self._norm_of_terms(node, found)
            if node.index in self._sums.followed:
                self._squares[node.index] = self._squared(node, found)
            if node.index in self._sums.backward:
                self._note_zero(node, found.peaks[node.index])

    def knows(self, index: int) -> bool:
        return index in self._sums.plain or index in self._squares or index in self._shrunk

    @np.errstate(all="ignore")
    def of(self, index: int, own: Array) -> Array:
        """By evaluation, for a node of the latest stage with these norms of its `own`."""
        terms = [own * self._shrunk.get(index, 0.0)]
        if sums := self._sums.plain.get(index):
            terms.append(np.hypot.reduce([self._terms[i] for i in sums]))
        elif index in self._squares:
            terms.append(norms(np.sqrt(self._squares[index]), self._count))
        return np.asarray(np.where(np.isfinite(terms), terms, 0.0).max(0))

    def _norm_of_terms(self, node: Node, found: StageValues) -> Array:
        if node.op != "dot":
            return norms(found.values[node.args[0]], self._count)
        # The sum over i, j and k of (a_ik b_kj)^2 is that over k of |a_k|^2 |b_k|^2.
        a, b = (found.values[arg].real for arg in node.args[:2])
        lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        columns, rows = np.linalg.norm(a, axis=-2), np.linalg.norm(b, axis=-1)
        return norms(np.broadcast_to(columns * rows, (*lead, a.shape[-1])), self._count)

    def _squared(self, node: Node, found: StageValues) -> Array:
        """The steps are linear in the gradients, so the same step on squares gives squares."""

        def operand(index: int) -> Array:
            if index in self._squares and not _is_sum(node):
                return self._squares[index]
            value = FLOAT64.lift(found.values[index])
            is_value = index in values_of(node) or node.op == "per"
            return value * value if is_value else value

        step = replace(node, op="add") if node.op == "sub" else node
        return np.abs(FLOAT64.step(step, [*map(operand, node.args)]))

    def _note_zero(self, node: Node, peaks: Array) -> None:
        """What is made only from such a sum is 0 too, though its own terms do not cancel."""
        self._peaks[node.index] = peaks
        adds = node.op in ("add", "sub")  # any other step's forward values are factors, or zeros
        operands = [arg for arg in values_of(node) if adds or arg in self._sums.backward]
        if operands and all(arg in self._shrunk for arg in operands):
            self._shrunk[node.index] = np.min([self._shrunk[arg] for arg in operands], 0)
        elif adds or node.op == "sum":
            terms = reduce(np.maximum, (self._peaks.get(arg, 0.0) for arg in operands), 0 * peaks)
            if (peaks < ZERO * terms).all():
                self._shrunk[node.index] = terms / peaks
