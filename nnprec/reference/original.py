"""The values of the model that a graph was converted from, in the places of their twins."""

from collections.abc import Callable, Iterable, Mapping

from nnprec.engine.model import Model, StoredSamples
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array


def original_feed(graph: Graph, feed: Mapping[int, Array]) -> dict[int, Array]:
    """The same samples, for the original. It may take another number of them at once."""
    assert graph.original
    samples = {
        name: feed[index].reshape(len(feed[index]) * graph.rows, -1)
        for name, index in graph.inputs.items()
    }
    same = Model("", graph.original, StoredSamples(samples))
    return same.feed(range(same.evaluations))


def twin_values(
    nodes: Iterable[Node], values: Callable[[int], Array], evaluations: int
) -> dict[int, Array]:
    """Of the twins among these nodes, from the `values` of the original's nodes."""
    return {
        node.index: as_twin(node, values(node.attrs["original"]), evaluations)
        for node in nodes
        if node.role == Role.TWIN
    }


def as_twin(node: Node, value: Array, evaluations: int) -> Array:
    """In the node's shape, without the samples that only filled the original's last batch."""
    return value.reshape(-1)[: evaluations * node.size].reshape(evaluations, *node.shape)
