"""Where scaled formats apply: as in serving, to most of the products that have weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.errors import UserError, listed
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Graph, Layer, Role
from nnprec.graph.passes import trained
from nnprec.graph.products import heads, spared_layers, spared_products, weightless_products
from nnprec.numerics.formats import INT32
from nnprec.precision.keys import OPERAND_KEYS, Precision, Resolved
from nnprec.precision.training import (
    adapter_layers,
    backward_keys,
    for_training,
    only_weights,
    trained_layers,
)


def scoped(graph: Graph, precision: Precision, layers: list[Resolved]) -> list[Resolved]:
    """Each layer's keys, from those that it was given."""
    if any(x.cache for x in layers):
        cached = {cast.owner for cast in caches(graph)}
        layers = [x if i in cached else replace(x, cache=()) for i, x in enumerate(layers)]
    if not any(x.scaled for x in layers):
        return layers
    layers, spared = [*layers], spared_layers(graph)
    if trained(graph):
        if any(keys.dot_accumulate == INT32 for keys in layers):
            cause = f"{precision.dtype} cannot be trained with exact integer sums"
            raise UserError(cause, hint="--set accumulate=float32 trains on its rounded operands")
        spared |= {index for index in adapter_layers(graph) if only_weights(layers[index])}
        layers = [*map(for_training, layers)]
    for index in spared:
        if not _has_formats(precision, graph.layers[index]):
            layers[index] = layers[index].wide
    return layers


def keys_by_node(graph: Graph, layers: Sequence[Resolved]) -> list[Resolved]:
    """Its layer's. One layer may hold both kinds of product, as an attention layer does."""
    keys = [layers[node.owner] for node in graph.nodes]
    if any(x.scaled for x in layers):
        for index in weightless_products(graph):
            if not keys[index].attention:
                keys[index] = keys[index].wide
        for index, own in backward_keys(graph, keys).items():
            keys[index] = own
    return keys


def _has_formats(precision: Precision, layer: Layer) -> bool:
    """From a layer rule."""
    rule = precision.rule_for(layer.name, layer.module, layer.short_line)
    return rule is not None and not {"dtype", *OPERAND_KEYS}.isdisjoint(precision.layers[rule])


def left_wide(graph: Graph, runs: Sequence[Sequence[Resolved]]) -> Iterator[str]:
    """Sentences for a report's assumptions, from each run's keys by layer."""
    scaled = [layers for layers in runs if any(keys.scaled for keys in layers)]
    if not scaled:
        return
    if trained(graph):
        yield from _in_a_step(graph, scaled)
    for index in sorted({dot.layer for dot in heads(graph)}):
        if not all(layers[index].scaled for layers in scaled):
            name = graph.layers[index].module or graph.layers[index].name
            yield (
                f"Scaled formats leave the embeddings and the head, {name}, in `storage`; "
                f"a rule such as --set layers.{name}=q8_0 narrows the head."
            )
    yield from _routers_and_adapters(graph, scaled)
    spared = {
        node.layer
        for node in map(graph.nodes.__getitem__, weightless_products(graph))
        for keys in (layers[node.layer] for layers in scaled)
        if node.role == Role.OPERANDS and keys.operands in keys.scaled and not keys.attention
    }
    if names := _modules(graph, spared):
        yield (
            f"Scaled formats leave the products without weights, in {listed(names, 2)}, in "
            "`storage`; --set attention=true narrows them."
        )


def _routers_and_adapters(graph: Graph, runs: Sequence[Sequence[Resolved]]) -> Iterator[str]:
    # A step's own sentence names those that train.
    named = (
        adapter_layers(graph)
        if trained(graph) and any(any(map(only_weights, x)) for x in runs)
        else set()
    )
    spared = spared_products(graph)
    kinds = {"a mixture's routers": spared["router"], "low-rank adapters": spared["adapter"]}
    for what, dots in kinds.items():
        wide = {x.layer for x in dots if not all(layers[x.layer].scaled for layers in runs)}
        if names := _modules(graph, wide - named):
            yield (
                f"Scaled formats leave {what}, in {listed(names, 2)}, in `storage`; "
                f"a rule such as --set layers.{names[0]}=q8_0 narrows one."
            )


def _in_a_step(graph: Graph, runs: Sequence[Sequence[Resolved]]) -> Iterator[str]:
    if any(keys.operands in keys.scaled for layers in runs for keys in layers):
        yield "Scaled formats narrow the backward products too, and each scale follows its values."
    if not (runs := [layers for layers in runs if any(map(only_weights, layers))]):
        return
    adapters = adapter_layers(graph)
    if wide := _modules(graph, {i for i in adapters for layers in runs if not layers[i].scaled}):
        yield (
            "As in QLoRA, formats for weights alone leave those that train, in "
            f"{listed(wide, 2)}, in `storage`; a layer rule narrows them."
        )
    elif any(keys.scaled for keys in (x[i] for i in trained_layers(graph) for x in runs)):
        yield (
            "Quantised weights that train are rounded anew in each step, and their gradients pass "
            "straight through, as in quantisation-aware training."
        )


def _modules(graph: Graph, layers: set[int]) -> list[str]:
    return [*dict.fromkeys(graph.layers[i].module or graph.layers[i].name for i in sorted(layers))]
