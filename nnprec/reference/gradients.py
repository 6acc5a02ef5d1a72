"""How large each gradient would be, had the terms of its last sum not cancelled.

That sum is over the batch, so sqrt(sum of terms^2) is also about how much another batch would
change the gradient. An error far under it does no harm, however small the gradient itself is.
"""

import numpy as np

from nnprec.engine.model import LOSS_SCALE
from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms
from nnprec.reference.runner import StageValues


def last_sums(graph: Graph) -> dict[int, set[int]]:
    """By gradient, the sums that it is made from with no other in between."""
    gradients = [index for index in graph.outputs.values() if graph.nodes[index].is_gradient]
    if not gradients:
        return {}
    backward = downstream(graph.nodes, [graph.inputs[LOSS_SCALE]], lambda node: not node.integer)
    return last_sums_among(graph, gradients, backward)


def last_sums_among(graph: Graph, gradients: list[int], backward: set[int]) -> dict[int, set[int]]:
    """The same for these nodes, where `backward` has those of the backward pass."""
    found: dict[int, set[int]] = {}
    for index in gradients:
        seen, todo, found[index] = {index}, [index], set()
        while todo:
            node = graph.nodes[todo.pop()]
            if node.op in ("sum", "dot") or node.primitive.has(Fact.OVERLAPS):
                found[index].add(node.index)
            else:
                todo += backward.intersection(node.args) - seen
                seen.update(node.args)
    return found


class GradientTerms:
    """Of one batch of the reference, whose stages it must be shown in order."""

    def __init__(self, sums: dict[int, set[int]], evaluations: int) -> None:
        self._sums, self._count = sums, evaluations
        self._wanted = set[int]().union(*sums.values())
        self._sizes: dict[int, Array] = {}  # (2, evaluations): a sum's norm, and its terms'

    def note(self, found: StageValues) -> None:
        for node in found.stage.nodes:
            if node.index in self._wanted:
                own = norms(found.values[node.index], self._count)
                self._sizes[node.index] = np.array([own, self._terms(node, found)])

    def of(self, gradient: int, own: Array) -> Array:
        """By evaluation, from the gradient's `own` norms. Later steps scale both alike."""
        sizes = [self._sizes[index] for index in self._sums[gradient]]
        total, terms = np.hypot.reduce([np.zeros((2, self._count)), *sizes])
        scaled = np.where(total > 0, own * (terms / total), terms)
        return np.where(np.isfinite(scaled), scaled, 0.0)

    def _terms(self, node: Node, found: StageValues) -> Array:
        if node.op != "dot":
            return norms(found.values[node.args[0]], self._count)
        # The sum over i, j and k of (a_ik b_kj)^2 is that over k of |a_k|^2 |b_k|^2.
        a, b = (found.values[arg].real for arg in node.args[:2])
        lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        columns, rows = np.linalg.norm(a, axis=-2), np.linalg.norm(b, axis=-1)
        return norms(np.broadcast_to(columns * rows, (*lead, a.shape[-1])), self._count)
