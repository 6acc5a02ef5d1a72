"""Tells a bad conversion, which is measured, from another model, which is refused."""

import math
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.frontends.original.ports import unrelated
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array
from nnprec.reference.arithmetic import FLOAT64

_FIRST_WEIGHTS = 4


def require_kinship(graph: Graph, original: Graph, twins: Collection[int]) -> None:
    """Some result that depends on weights is alike in both, or some of the first weights are."""
    if any(node.role == Role.WEIGHTS for node in graph.ancestors(twins)):
        return
    first = [*islice(_weights(graph), _FIRST_WEIGHTS)]
    for node in first:
        others = (x for x in _weights(original) if x.size == node.size > 1)
        own = _values(graph, node)
        if any(_correlate(own, _values(original, x)) for x in islice(others, _FIRST_WEIGHTS)):
            return
    where = f"from '{graph.layers[first[0].layer].name}' on, " if first else ""
    raise unrelated(f"{where}no result resembles one of the original's, and no weights do")


def _weights(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.role == Role.WEIGHTS)


def _values(graph: Graph, node: Node) -> Array:
    return evaluate(graph.ancestors([node.index]), FLOAT64.step, {}, {node.index})[
        node.index
    ].ravel()


@np.errstate(all="ignore")
def _correlate(a: Array, b: Array) -> bool:
    """Codes have another scale than weights. n values correlate by about 1 / sqrt(n) by chance."""
    return bool(np.corrcoef(a, b)[0, 1] > min(0.5 + 3 / math.sqrt(len(a)), 0.99))
