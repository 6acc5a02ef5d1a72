"""What a plan gives one dtype to: a layer or, in a PyTorch model, all of a module's own layers."""

from nnprec.graph.nodes import Graph


def units_of(graph: Graph) -> list[int]:
    """Each layer's unit. They are numbered in the order of their first layers."""
    numbers: dict[object, int] = {}
    keys = (layer.module if layer.formats else i for i, layer in enumerate(graph.layers))
    return [numbers.setdefault(key, len(numbers)) for key in keys]
