"""Pairs the outputs of a converted model with its original's, one to one."""

from collections.abc import Mapping

import numpy as np

from nnprec.errors import quoted
from nnprec.frontends.original.ports import sample_size, unrelated
from nnprec.frontends.original.sketches import constant_values, distances
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array

_SAME_CONSTANT = 2.0**-8  # as bfloat16 would round it


def paired_outputs(
    graph: Graph, original: Graph, own: Mapping[int, Array], theirs: Mapping[int, Array]
) -> dict[int, int]:
    """By name. A renamed one takes the nearest in value, by its sketch, of those that are left."""

    def apart(index: int, twin: int) -> float:
        known = index in own and twin in theirs
        return float(distances(own[index][None], theirs[twin][None])[0, 0]) if known else np.inf

    found: dict[int, int] = {}
    spare = [index for name, index in original.outputs.items() if name not in graph.outputs]
    for name, index in graph.outputs.items():
        node = graph.nodes[index]
        candidates = [original.outputs[name]] if name in original.outputs else spare
        if not node.size:
            continue
        fitting = [twin for twin in candidates if _fits(graph, index, original, twin)]
        if not fitting:
            what = "is the constant" if node.constant else "has the size of"
            cause = f"no output of the original {what} '{name}', {list(node.shape)}"
            raise unrelated(f"{cause}; its outputs are {quoted(list(original.outputs))}")
        twin = min(fitting, key=lambda twin: apart(index, twin))
        if name not in original.outputs:
            spare.remove(twin)
        if not node.constant and found.setdefault(index, twin) != twin:
            raise unrelated(f"the output '{name}' repeats another, and the original's does not")
    return found


def _fits(graph: Graph, index: int, original: Graph, twin: int) -> bool:
    """A constant has no twin, so it must be the original's."""
    node, other = graph.nodes[index], original.nodes[twin]
    if (node.integer, node.constant) != (other.integer, other.constant):
        return False
    if not node.constant:
        return sample_size(graph, index) == sample_size(original, twin)
    a, b = constant_values(graph, index), constant_values(original, twin)
    return a.size == b.size and np.allclose(a, b, rtol=_SAME_CONSTANT, atol=0)
