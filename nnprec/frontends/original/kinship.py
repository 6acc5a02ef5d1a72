"""Tells a bad conversion, which is measured, from another model, which is refused."""

import math
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from nnprec.frontends.original.ports import unrelated
from nnprec.frontends.original.sketches import constant_values
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array

_FIRST_WEIGHTS = 4


def require_kinship(graph: Graph, original: Graph, twins: Collection[int]) -> None:
    """Some result that depends on weights is alike in both, or some of the first weights are."""
    if any(node.role == Role.WEIGHTS for node in graph.ancestors(twins)):
        return
    first = [*islice(_weights(graph), _FIRST_WEIGHTS)]
    for node in first:
        others = (x for x in _weights(original) if x.size == node.size > 1)
        own = constant_values(graph, node.index)
        theirs = (constant_values(original, x.index) for x in islice(others, _FIRST_WEIGHTS))
        if any(_correlate(own, values) for values in theirs):
            return
    where = f"from '{graph.layers[first[0].layer].name}' on, " if first else ""
    raise unrelated(f"{where}no result resembles one of the original's, and no weights do")


def _weights(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.role == Role.WEIGHTS)


@np.errstate(all="ignore")
def _correlate(a: Array, b: Array) -> bool:
    """Codes have another scale than weights. n values correlate by about 1 / sqrt(n) by chance."""
    return bool(np.corrcoef(a, b)[0, 1] > min(0.5 + 3 / math.sqrt(len(a)), 0.99))
