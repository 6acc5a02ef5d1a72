"""Pairs the outputs of a converted model with its original's, one to one."""

import numpy as np

from nnprec.errors import listed
from nnprec.frontends.original.ports import sample_size, unrelated
from nnprec.frontends.original.sketches import constant_values
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import squeezed

_SAME_CONSTANT = 2.0**-8  # as bfloat16 would round it


def paired_outputs(graph: Graph, original: Graph) -> dict[int, int]:
    """By name, or else by position. Values must not decide: they would hide two swapped outputs."""
    found: dict[int, int] = {}
    spare = [index for name, index in original.outputs.items() if name not in graph.outputs]
    for name, index in graph.outputs.items():
        node = graph.nodes[index]
        candidates = [original.outputs[name]] if name in original.outputs else spare
        if not node.size:
            continue
        fitting = [twin for twin in candidates if _fits(graph, index, original, twin)]
        if not fitting:
            what = "is the constant" if node.constant else "has the shape of"
            cause = f"no output of the original {what} '{name}', {list(node.shape)}"
            theirs = [
                f"'{x}', {list(original.nodes[i].shape)}" for x, i in original.outputs.items()
            ]
            raise unrelated(f"{cause}; it has {listed(theirs, limit=6)}")
        twin = fitting[0]
        if name not in original.outputs:
            spare.remove(twin)
        if not node.constant and found.setdefault(index, twin) != twin:
            raise unrelated(f"the output '{name}' repeats another, and the original's does not")
    return found


def _sample_axes(graph: Graph, index: int) -> list[int | None]:
    axes = squeezed(graph.nodes[index].shape)
    if graph.rows in axes:
        axes.remove(graph.rows)
    return axes


def _fits(graph: Graph, index: int, original: Graph, twin: int) -> bool:
    """A constant has no twin, so it must be the original's."""
    node, other = graph.nodes[index], original.nodes[twin]
    if (node.integer, node.constant) != (other.integer, other.constant):
        return False
    if not node.constant:
        # Flattening keeps the values' order, but another shape of the same rank is another layout.
        own, theirs = _sample_axes(graph, index), _sample_axes(original, twin)
        laid_alike = own == theirs or len(own) != len(theirs)
        return laid_alike and sample_size(graph, index) == sample_size(original, twin)
    a, b = constant_values(graph, index), constant_values(original, twin)
    return a.size == b.size and np.allclose(a, b, rtol=_SAME_CONSTANT, atol=0)
