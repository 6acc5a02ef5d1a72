"""Where scaled formats apply: as in serving, to products with weights, and not to the head."""

from collections.abc import Iterator, Sequence

from nnprec.errors import listed
from nnprec.graph.nodes import Graph, Layer, Role
from nnprec.graph.products import heads, weightless_products
from nnprec.precision.keys import OPERAND_KEYS, Precision, Resolved


def keys_by_node(graph: Graph, layers: Sequence[Resolved]) -> list[Resolved]:
    """Its layer's. One layer may hold both kinds of product, as an attention layer does."""
    keys = [layers[node.layer] for node in graph.nodes]
    if any(x.scaled for x in layers):
        for index in weightless_products(graph):
            if not keys[index].attention:
                keys[index] = keys[index].wide
    return keys


def spares_head(precision: Precision, head: Layer) -> bool:
    """Unless a layer rule gives the head its formats."""
    rule = precision.rule_for(head.name, head.module)
    return rule is None or precision.layers[rule].keys().isdisjoint({"dtype", *OPERAND_KEYS})


def left_wide(graph: Graph, runs: Sequence[Sequence[Resolved]]) -> Iterator[str]:
    """Sentences for a report's assumptions, from each run's keys by layer."""
    scaled = [layers for layers in runs if any(keys.scaled for keys in layers)]
    if not scaled:
        return
    for index in sorted({dot.layer for dot in heads(graph)}):
        if not all(layers[index].scaled for layers in scaled):
            name = graph.layers[index].module or graph.layers[index].name
            yield (
                f"Scaled formats leave the embeddings and the head, {name}, in `storage`; "
                f"a rule such as --set layers.{name}=q8_0 narrows the head."
            )
    spared = {
        node.layer
        for node in map(graph.nodes.__getitem__, weightless_products(graph))
        for keys in (layers[node.layer] for layers in scaled)
        if node.role == Role.OPERANDS and keys.operands in keys.scaled and not keys.attention
    }
    names = [*dict.fromkeys(graph.layers[i].module or graph.layers[i].name for i in sorted(spared))]
    if names:
        yield (
            f"Scaled formats leave the products without weights, in {listed(names, 2)}, in "
            "`storage`; --set attention=true narrows them."
        )
