"""What scaled formats mean in a training step: as in torchao's float8 training, and in QLoRA."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from nnprec.graph.nodes import Graph, Role
from nnprec.graph.passes import gradient_nodes, trained
from nnprec.graph.products import head_layers, operand_casts, weighted_products
from nnprec.numerics.formats import Format
from nnprec.numerics.scaled import E8M0, Group, ScaledFormat
from nnprec.precision.keys import Resolved
from nnprec.precision.mappings import operand_format

# With one scale for a whole tensor, a gradient needs range more than digits.
_OF_GRADIENTS = {"fp8": "{like: fp8, element: float8_e5m2, static: false}"}
_BY_POWERS_OF_TWO = frozenset({"fp8-dynamic"})


@cache
def for_training(keys: Resolved) -> Resolved:
    return replace(keys, weights=_following(keys.weights), operands=_following(keys.operands))


def _following(format: Format | ScaledFormat) -> Format | ScaledFormat:
    """Weights and gradients change in size as they train, so static scales would soon be wrong."""
    if isinstance(format, Format):
        return format
    if format.name in _BY_POWERS_OF_TWO:
        return replace(format, scale=E8M0, scale_rounding="up")
    return replace(format, static=False)


def only_weights(keys: Resolved) -> bool:
    """Such weights are quantised to be stored, and are widened again for each product."""
    return isinstance(keys.weights, ScaledFormat) and isinstance(keys.operands, Format)


def backward_keys(graph: Graph, keys: Sequence[Resolved]) -> dict[int, Resolved]:
    """For the operands that only backward products take, given each node's keys."""
    gradients, found = gradient_nodes(graph), dict[int, Resolved]()
    dots = [node for node in graph.nodes if node.op == "dot" and gradients]
    forward = {x for dot in dots if dot.index not in gradients for x in operand_casts(graph, dot)}
    for cast in {x for dot in dots for x in operand_casts(graph, dot)} - forward:
        own, weights = keys[cast.index], keys[cast.index].weights
        if cast.index in gradients and own.operands.name in _OF_GRADIENTS:
            format = operand_format(_OF_GRADIENTS[own.operands.name], "operands")
            found[cast.index] = replace(own, operands=format)
        elif cast.role == Role.WEIGHTS and isinstance(weights, ScaledFormat) and only_weights(own):
            # This product sums along the other axis, and the stored blocks stay as they lie.
            turned = replace(weights, group=Group(*weights.group[::-1]))
            found[cast.index] = replace(own, weights=turned)
    return found


def trained_layers(graph: Graph) -> set[int]:
    """Those with a product whose weights train."""
    names, products = set(trained(graph).values()), weighted_products(graph)
    return {graph.nodes[index].layer for index, own in products.items() if own & names}


def adapter_layers(graph: Graph) -> set[int]:
    """The `trained_layers`, if other products than the head's have frozen weights."""
    layers, products = trained_layers(graph), weighted_products(graph)
    stored = {graph.nodes[index].layer for index, names in products.items() if names}
    return layers if stored - layers - head_layers(graph) else set()
