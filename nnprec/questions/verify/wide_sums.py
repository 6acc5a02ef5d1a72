"""Some of PyTorch's kernels keep a sum in 16 bits, which must excuse no other kernel."""

from collections.abc import Container
from dataclasses import replace

from nnprec.engine.model import Model
from nnprec.graph.nodes import Layer, Node, Trait


def with_wide_sums(model: Model, device: str, but: Container[str] = ()) -> Model:
    """This device's running sums are float32, except in layers of these types."""

    def widened(layer: Layer) -> Layer:
        kernels = {
            target: kernel
            for target, kernel in layer.kernels.items()
            if not (target.endswith(device) and (kernel.sums == "storage" or kernel.stored_every))
        }
        return layer if layer.type in but else replace(layer, kernels=kernels)

    return replace(model, graph=replace(model.graph, layers=(*map(widened, model.graph.layers),)))


def with_wide_totals(model: Model, but: Container[str] = ()) -> Model:
    """No device stores a finished sum, except in layers of these types."""
    graph = model.graph

    def widened(node: Node) -> Node:
        if Trait.STORED_TOTAL not in node.traits or graph.layers[node.layer].type in but:
            return node
        return replace(node, attrs={**node.attrs, "only": frozenset()})

    return replace(model, graph=replace(graph, nodes=(*map(widened, graph.nodes),)))
