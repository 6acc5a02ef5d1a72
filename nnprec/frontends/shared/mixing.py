"""Tells whether a sample's result depends on the batch that it is in.

No list of operators covers every way to mix samples. So this follows a small batch through the
primitives.
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from nnprec.engine.model import Samples
from nnprec.graph.nodes import Graph
from nnprec.graph.primitives import ELEMENTWISE
from nnprec.numerics.arrays import Array
from nnprec.reference.owners import SEVERAL, owners

TRIAL_ROWS = 3


class Lowered(Protocol):
    """A model as a graph, for one batch size."""

    graph: Graph
    levels: frozenset[str]

    def from_shapes(self) -> Iterable[Array]:
        """Floating-point operands that are computed from shapes, as 1 / batch or table[:batch]."""
        ...


def mixes_samples(single: Lowered, trial: Lowered, samples: Samples) -> bool:
    """From one model, lowered for a batch of one and for a larger one."""
    if _computing(single.graph) != _computing(trial.graph):
        return True
    for one, several in zip(single.from_shapes(), trial.from_shapes(), strict=True):
        if not np.array_equal(np.unique(one), np.unique(several), equal_nan=True):
            return True
    rows = owners(trial.graph, samples, set(trial.graph.outputs.values()))
    for name, index in trial.graph.outputs.items():
        node, alone = trial.graph.nodes[index], single.graph.nodes[single.graph.outputs[name]]
        if node.constant:
            continue
        if node.size != trial.graph.rows * alone.size or (rows[index] == SEVERAL).any():
            return True
        seen, firsts = np.unique(rows[index], return_index=True)
        if (np.diff(firsts[seen >= 0]) < 0).any():  # they have changed places, as in a roll
            return True
    return False


def _computing(graph: Graph) -> set[tuple[str, str]]:
    """The modules and kinds of the layers that compute. Code may choose them by a batch's size."""
    steps = (node for node in graph.nodes if node.op in ELEMENTWISE and not node.constant)
    return {(layer.module, layer.type) for layer in (graph.layers[node.layer] for node in steps)}
