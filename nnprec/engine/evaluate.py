"""The one evaluation loop. Each reading of a graph is this loop with another `step`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from nnprec.graph.nodes import Node

Value = TypeVar("Value")


def evaluate(
    nodes: Sequence[Node],
    step: Callable[[Node, list[Value]], Value],
    given: Mapping[int, Value],
    keep: Collection[int] | None = None,
) -> dict[int, Value]:
    """Computes the nodes that are not given, and frees all but `keep` after their last use."""
    values = dict(given)
    todo = [node for node in nodes if node.index not in given]
    last_use = {arg: node.index for node in todo for arg in (node.index, *node.args)}
    with np.errstate(all="ignore"):  # overflows and NaNs are results here, not accidents
        for node in todo:
            values[node.index] = step(node, [values[arg] for arg in node.args])
            if keep is not None:
                for arg in {node.index, *node.args}:
                    if last_use[arg] == node.index and arg not in keep:
                        del values[arg]
    return values
