"""A plan as the `hls_config` of hls4ml's converters."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnprec.errors import UserError
from nnprec.graph.nodes import Graph, Layer
from nnprec.numerics.formats import EXACT, Format
from nnprec.numerics.rules import Rounding
from nnprec.precision.fixed import table_of
from nnprec.precision.hls import ROUNDINGS, hls_name
from nnprec.precision.keys import Keys, Precision, resolve
from nnprec.precision.table import resolve_layers
from nnprec.questions.plan.request import WordRequest
from nnprec.questions.plan.results import AccumulatorWidth
from nnprec.questions.plan.structure import exact_layers, moving_layers, products, separate_biases

_MODES = {mode: name for name, mode in ROUNDINGS.items()}
# An ONNX node from Keras is named MODEL/LAYER/OPERATION. One from PyTorch starts with a slash.
_KERAS = re.compile(r"(?:StatefulPartitionedCall/)?[^/]+/([^/]+)/")


def for_hls4ml(graph: Graph, request: WordRequest) -> WordRequest:
    """hls4ml adds a bias in the product's accumulator, so nothing is rounded between the two."""
    _require_hls4ml(graph, request)
    inside = {layer for chain in separate_biases(graph).values() for layer in chain}
    kept = [
        {**keys, "storage": EXACT.name} if layer in inside else keys
        for layer, keys in enumerate(request.kept)
    ]
    return replace(request, hls=True, kept=kept)


def _require_hls4ml(graph: Graph, request: WordRequest) -> None:
    """Refuses what hls4ml would compute in another way than the plan did."""
    known = {0, *exact_layers(graph), *products(graph), *separate_biases(graph)}
    floating = {node.layer for node in graph.nodes if not node.integer}
    for number, (layer, own) in enumerate(zip(graph.layers, request.kept, strict=True)):
        _require_keys(layer, {**request.keys, **own})
        if number in floating and not (number in known or _has_own_table(layer)):
            cause = (
                f"hls4ml computes '{layer.name}' ({layer.type}) in another way than is simulated"
            )
            hint = (
                "it can take dense, convolution, ReLU, max-pool, add and reshaping layers, and "
                "sigmoid or tanh over its own range; fold a scaler or a batch norm into the "
                "weights, and end before a softmax"
            )
            raise UserError(cause, place="--out", hint=hint)


def _require_keys(layer: Layer, keys: Keys) -> None:
    for key in ("operands", "compute", "accumulate"):
        if keys.get(key, "exact") != "exact":
            cause = f"the settings for hls4ml give each layer exact sums, so `{key}` cannot be set"
            raise UserError(cause, place="--out")
    for key in ("rounding", "weight_rounding"):
        if keys.get(key, "nearest_even") not in _MODES:
            hint = f"choose among {', '.join(_MODES)}"
            raise UserError(f"HLS has no `{key}: {keys[key]}`", place="--out", hint=hint)
    resolved = resolve({"dtype": "q8.8", **keys})
    if not all(isinstance(x, Format) and x.fixed for x in (resolved.storage, resolved.weights)):
        cause = f"hls4ml needs fixed point, and the rule for '{layer.name}' gives another format"
        raise UserError(cause, place="--out")
    if resolved.hls:
        cause = f"the settings for hls4ml give '{layer.name}' exact sums, and its dtype does not"
        raise UserError(cause, place="--out", hint="give that type as the layer's `storage`")


def table_recipe(layer: Layer, keys: Keys) -> dict[str, str]:
    """The key that makes a sigmoid or a tanh hls4ml's table, with its rounded entries."""
    if not table_of(layer, hls=True):
        return {}
    resolved = resolve(keys)
    return {"dtype": hls_name(_type(resolved.storing(resolved.storage)))}


def hls_config(
    graph: Graph, precision: Precision, accumulators: Mapping[str, AccumulatorWidth]
) -> str:
    """What hls4ml adds, such as a transpose, takes the model's default, which holds any value."""
    resolved = resolve_layers(graph, precision)
    product_of = {bias: chain[0] for bias, chain in separate_biases(graph).items()}
    layers: dict[str, Any] = {}
    formats = [keys.storage for keys in resolved if keys.storage.fixed]
    for number, name in _hls_names(graph).items():
        layer, keys = graph.layers[number], resolved[number]
        product = product_of.get(number, number)
        types, weights = {"result": _type(keys.storing(keys.storage))}, resolved[product].weights
        if (width := accumulators.get(layer.name)) and isinstance(weights, Format):
            types["weight"] = _type(resolved[product].storing_offline(weights))
            types["bias"] = _type(keys.storing_offline(keys.storage))
            types["accum"] = f"ap_fixed<{width.bits},{width.bits - width.fraction_bits}>"
            formats.append(weights)
        size = {"TableSize": layer.lookup.entries} if layer.lookup else {}
        layers[name] = {"Precision": types, **size}
    integer = max(x.integer_bits for x in formats) + 1  # a sign for the unsigned
    fraction = max(x.fraction_bits for x in formats)
    config = {
        "Model": {"Precision": f"ap_fixed<{integer + fraction},{integer}>", "ReuseFactor": 1},
        # Each converter names the input in its own way.
        "LayerType": {"Input": {"Precision": _type(resolved[0].storing(resolved[0].storage))}},
        "LayerName": layers,
    }
    return json.dumps(config, indent=2) + "\n"


def _has_own_table(layer: Layer) -> bool:
    """hls4ml's tables may have any number of entries, but their ranges are fixed."""
    own, used = table_of(Layer(layer.name, layer.type), hls=True), table_of(layer, hls=True)
    return bool(own and used and (own.low, own.high) == (used.low, used.high))


def _type(rounding: Rounding) -> str:
    format, overflow = rounding.format, "AP_WRAP" if rounding.wrap else "AP_SAT"
    kind = "ap_fixed" if format.lowest < 0 else "ap_ufixed"
    return f"{kind}<{format.bits},{format.integer_bits},{_MODES[rounding.mode]},{overflow}>"


def _hls_names(graph: Graph) -> dict[int, str]:
    """Of the layers that hls4ml has too. A product with a separate bias goes by that bias."""
    chains, moving = separate_biases(graph), moving_layers(graph)
    inside = {layer for chain in chains.values() for layer in chain}
    own = {i: x for i, x in enumerate(graph.layers) if i and x.results and i not in inside}
    modules = Counter(layer.module for layer in own.values())
    names: dict[int, str] = {}
    taken = set()
    for number, layer in own.items():
        if scope := _KERAS.match(layer.name):
            if number in moving:  # the exporter's, for channels that Keras keeps last
                continue
            # hls4ml makes a layer of its own from the `activation` inside `dense`: `dense_relu`.
            name = f"{scope[1]}_{layer.type.lower()}" if scope[1] in taken else scope[1]
        else:  # as torch.fx names a module: `net.0` is `net_0`, and `0` is `_0`
            first = graph.layers[chains.get(number, [number])[0]]
            name = first.module if first.module and modules[first.module] == 1 else first.name
            name = re.sub(r"^(?=\d)|\W", "_", name)
        taken.add(name)
        names[number] = name
    return names
