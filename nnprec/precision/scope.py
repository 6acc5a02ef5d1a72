"""Where scaled formats apply: as in serving, to products with weights, and not to the head."""

from collections.abc import Sequence

from nnprec.graph.nodes import Graph, Layer
from nnprec.graph.products import weightless_products
from nnprec.precision.keys import OPERAND_KEYS, Precision, Resolved


def keys_by_node(graph: Graph, layers: Sequence[Resolved]) -> list[Resolved]:
    """Its layer's. One layer may hold both kinds of product, as an attention layer does."""
    keys = [layers[node.layer] for node in graph.nodes]
    for index in weightless_products(graph) if any(x.scaled for x in layers) else ():
        keys[index] = keys[index] if keys[index].attention else keys[index].wide
    return keys


def spares_head(precision: Precision, head: Layer) -> bool:
    """Unless a layer rule gives the head its formats."""
    rule = precision.rule_for(head.name, head.module)
    return rule is None or precision.layers[rule].keys().isdisjoint({"dtype", *OPERAND_KEYS})
