"""What a file does with its integer codes: stores values in them, or gives them as results."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.shared.dtypes import BOOL, code_bits

# Their results are values of their first input, and quantisers let codes pass through them.
_CARRIERS = frozenset(
    {"DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"MaxPool", "Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze"}
)
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_PACKED = ("MatMulNBits", "GatherBlockQuantized")
_KERNELS = frozenset(
    {"MatMulInteger", "MatMulIntegerToFloat", "ConvInteger", "QGemm", "QAttention"}
    | {"QEmbedLayerNormalization", *_DYNAMIC}
)


def is_integer_kernel(type: str) -> bool:
    """It works on codes and float32 scales, whatever the dtype of the layers around it."""
    return type in _KERNELS or type.startswith("QLinear")


def makes_codes(step: OnnxStep) -> bool:
    scaled_result = step.type == "QGemm" and any(step.inputs[7:])
    return step.type in _QUANTISERS or step.type.startswith("QLinear") or scaled_result


def takes_scaled_codes(step: OnnxStep) -> bool:
    """Each of its inputs of codes is followed by their scale and their zero point."""
    return step.type in ("DequantizeLinear", "QGemm") or step.type.startswith("QLinear")


def narrowest_codes(network: OnnxNetwork) -> int:
    """The bits of a quantised file's narrowest weights, and at most the 8 of usual activations."""
    packed = (x.attributes.get("bits", 4) for x in network.steps if x.type in _PACKED)
    stored = filter(None, map(code_bits, network.constants.values()))
    return int(min([8, *packed, *stored]))


def has_dynamic_scales(network: OnnxNetwork) -> bool:
    """Which all the samples of a batch share."""
    return any(step.type in _DYNAMIC for step in network.steps)


def with_purposes(network: OnnxNetwork) -> OnnxNetwork:
    """Marks each step that makes codes: `storage` (only dequantised again), `result`, or `both`.

    Storage is for `kernels` if they take the codes as they are, so that no layer restores them.
    """
    source, readers, for_kernels = moved_from(network), defaultdict(set), set[str]()
    for step in network.steps:
        carries = step.operator in _CARRIERS or step.operator in ("Shape", "Size")
        restores = step.type == "DequantizeLinear" or is_integer_kernel(step.type)
        for position, name in enumerate(step.inputs):
            if position or not carries:
                readers[source.get(name, name)].add("storage" if restores else "result")
        if step.type.startswith("QLinear") or step.type == "QGemm":
            for_kernels.update(source.get(name, name) for name in step.inputs)
    codes = {step.outputs[0] for step in network.steps if makes_codes(step)}
    outputs = {source.get(name, name) for name in network.outputs.values()}
    for name in outputs:
        readers[name].add("result")
        if outputs <= codes:  # every output is codes, so digits are measured on them
            readers[name].add("storage")

    def marked(step: OnnxStep) -> OnnxStep:
        own: dict[str, object] = {}
        if makes_codes(step):
            uses = readers[step.outputs[0]]
            own = {"purpose": next(iter(uses)) if len(uses) == 1 else "both"}
            if (
                step.type == "QuantizeLinear"
                and uses == {"storage"}
                and step.outputs[0] in for_kernels
            ):
                own = {"purpose": "kernels"}
        elif step.type == "GatherBlockQuantized" and (
            table := network.constants.get(step.inputs[0])
        ):
            own = {"packed": table.dtype == np.uint8}
        return replace(step, attributes={**step.attributes, **own})

    return replace(network, steps=[marked(step) for step in network.steps])


def is_quantised(network: OnnxNetwork) -> bool:
    """Whether weights or activations are restored from codes. An input's codes are just data."""
    source, varying = moved_from(network), network.varying()
    widened: set[str] = set()  # stored codes that are cast, and then scaled by plain arithmetic
    for step in network.steps:
        sources = [source.get(name, name) for name in step.inputs]
        restores = step.type == "DequantizeLinear" and sources[0] not in network.inputs
        if restores or is_integer_kernel(step.type) or step.type in _PACKED:
            return True
        if step.operator == "Cast" and _holds_codes(network, sources[0]):
            widened.add(step.outputs[0])
        elif not widened.isdisjoint(sources) and not varying.issuperset(step.inputs):
            if step.operator == "Mul" and varying.isdisjoint(set(sources) - widened):
                return True
            if step.operator == "Sub":
                widened.add(step.outputs[0])
    return False


def moved_from(network: OnnxNetwork) -> dict[str, str]:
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
