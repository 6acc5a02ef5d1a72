"""What a file does with its integer codes: stores values in them, or gives them as results."""

from collections import defaultdict
from dataclasses import replace

from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.shared.dtypes import BOOL

# Their results are values of their first input, and quantisers let codes pass through them.
_CARRIERS = frozenset(
    {"DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"MaxPool", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"}
    | {"Unsqueeze"}
)


def with_purposes(network: OnnxNetwork) -> OnnxNetwork:
    """Marks each QuantizeLinear as `storage` (only dequantised again), `result`, or `both`."""
    source, readers = _sources(network), defaultdict(set)
    for step in network.steps:
        carries = step.operator in _CARRIERS or step.operator in ("Shape", "Size")
        for position, name in enumerate(step.inputs):
            if position or not carries:
                restores = step.operator == "DequantizeLinear" and not position
                readers[source.get(name, name)].add("storage" if restores else "result")
    codes = {step.outputs[0] for step in network.steps if step.operator == "QuantizeLinear"}
    outputs = {source.get(name, name) for name in network.outputs.values()}
    for name in outputs:
        readers[name].add("result")
        if outputs <= codes:  # every output is codes, so digits are measured on them
            readers[name].add("storage")

    def marked(step: OnnxStep) -> OnnxStep:
        if step.operator != "QuantizeLinear":
            return step
        uses = readers[step.outputs[0]]
        purpose = uses.pop() if len(uses) == 1 else "both"
        return replace(step, attributes={**step.attributes, "purpose": purpose})

    return replace(network, steps=[marked(step) for step in network.steps])


def is_quantised(network: OnnxNetwork) -> bool:
    """Whether weights or activations are restored from codes. An input's codes are just data."""
    source, varying = _sources(network), network.varying()
    widened: set[str] = set()  # stored codes that are cast, and then scaled by plain arithmetic
    for step in network.steps:
        sources = [source.get(name, name) for name in step.inputs]
        if step.operator == "DequantizeLinear" and sources[0] not in network.inputs:
            return True
        if step.operator == "Cast" and _holds_codes(network, sources[0]):
            widened.add(step.outputs[0])
        elif not widened.isdisjoint(sources) and not varying.issuperset(step.inputs):
            if step.operator == "Mul" and varying.isdisjoint(set(sources) - widened):
                return True
            if step.operator == "Sub":
                widened.add(step.outputs[0])
    return False


def _sources(network: OnnxNetwork) -> dict[str, str]:
    """For each value that was only moved, the one that it was moved from."""
    source: dict[str, str] = {}
    for step in network.steps:
        if step.operator in _CARRIERS and step.inputs:
            source |= dict.fromkeys(step.outputs, source.get(step.inputs[0], step.inputs[0]))
    source.pop("", None)
    return source


def _holds_codes(network: OnnxNetwork, name: str) -> bool:
    """A stored matrix of 8 bits or fewer, which is not a mask."""
    stored = network.constants.get(name)
    if not stored or stored.dtype == BOOL or stored.dtype.itemsize > 1:
        return False
    values = stored.read()
    return values.ndim >= 2 and bool(((values != 0) & (values != 1)).any())
