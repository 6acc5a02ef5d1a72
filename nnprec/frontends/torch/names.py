"""Names for the layers of a PyTorch model."""

from collections import Counter
from dataclasses import replace

from nnprec.graph.nodes import INPUT_LAYER, Graph


def with_names(graph: Graph) -> Graph:
    """A module's only layer has its path. Others are as `attn/matmul`, and then `attn/matmul_1`."""
    sizes = Counter(layer.module for layer in graph.layers[1:])
    taken, counts, layers = {INPUT_LAYER, *sizes}, Counter[str](), [graph.layers[0]]
    for layer in graph.layers[1:]:
        name = stem = f"{layer.module}/{layer.type}".removeprefix("/")
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        alone = sizes[layer.module] == 1 and layer.module not in ("", INPUT_LAYER)
        layers.append(replace(layer, name=layer.module if alone else name))
    return replace(graph, layers=tuple(layers))
