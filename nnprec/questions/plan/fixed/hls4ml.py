"""A plan as the `hls_config` of hls4ml's converters."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nnprec.errors import UserError
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Graph, Layer, Role
from nnprec.numerics.formats import Format
from nnprec.numerics.rules import Rounding
from nnprec.precision.fixed import table_of
from nnprec.precision.hls import ROUNDINGS, hls_name
from nnprec.precision.keys import Keys, Precision, resolve
from nnprec.precision.table import resolve_layers
from nnprec.questions.plan.fixed.structure import exact_layers, stored_in
from nnprec.questions.plan.results import AccumulatorWidth

_MODES = {mode: name for name, mode in ROUNDINGS.items()}
_PRODUCT = {"cast", "dot", "add", "constant", *MOVEMENT}


def require_hls4ml(graph: Graph, keys: Keys) -> None:
    """Refuses what hls4ml would compute in another way than the plan did."""
    for key in ("operands", "compute", "accumulate"):
        if keys.get(key, "exact") != "exact":
            cause = f"the settings for hls4ml give each layer exact sums, so `{key}` cannot be set"
            raise UserError(cause, place="--out")
    for key in ("rounding", "weight_rounding"):
        if keys.get(key, "nearest_even") not in _MODES:
            hint = f"choose among {', '.join(_MODES)}"
            raise UserError(f"HLS has no `{key}: {keys[key]}`", place="--out", hint=hint)
    exact, weights = exact_layers(graph), stored_in(graph, Role.WEIGHTS)
    others = {n.layer for n in graph.nodes if n.op not in _PRODUCT and not n.integer}
    for number, layer in enumerate(graph.layers[1:], 1):
        product = len(weights[number]) == 1 and number not in others
        if not (product or number in exact or _has_own_table(layer)):
            cause = (
                f"hls4ml computes '{layer.name}' ({layer.type}) in another way than is simulated"
            )
            hint = (
                "it can take dense, convolution, ReLU, max-pool, add and reshaping layers, and "
                "sigmoid or tanh over its own range; fold a scaler or a batch norm into the "
                "weights, and end before a softmax"
            )
            raise UserError(cause, place="--out", hint=hint)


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
    modules = Counter(graph.modules.values())
    layers: dict[str, Any] = {}
    formats = [keys.storage for keys in resolved]
    for layer, keys in zip(graph.layers[1:], resolved[1:], strict=True):
        types = {"result": _type(keys.storing(keys.storage))}
        if (width := accumulators.get(layer.name)) and isinstance(keys.weights, Format):
            types["weight"] = _type(keys.storing_offline(keys.weights))
            types["bias"] = _type(keys.storing_offline(keys.storage))
            types["accum"] = f"ap_fixed<{width.bits},{width.bits - width.fraction_bits}>"
            formats.append(keys.weights)
        size = {"TableSize": layer.lookup.entries} if layer.lookup else {}
        layers[_hls_layer_name(layer, modules)] = {"Precision": types, **size}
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


def _hls_layer_name(layer: Layer, modules: Counter[str]) -> str:
    """As torch.fx names a module: `net.0` is `net_0`, and `0` is `_0`."""
    name = layer.module if layer.module and modules[layer.module] == 1 else layer.name
    return re.sub(r"^(?=\d)|\W", "_", name)
