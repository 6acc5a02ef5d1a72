"""What a file does with its integer codes: stores values in them, takes them, or gives them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnprec.config.input import Data
from nnprec.data.arrays import GIVEN_DATA, is_table, only_array, open_data
from nnprec.frontends.onnx.network import SHAPE_READERS, OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.reading import read_network
from nnprec.frontends.shared.dtypes import BOOL, FLOAT, Constant, code_bits, is_float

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

# Where a step that makes codes has their scale, which their zero point follows. Others: at 3.
_SCALE_OF_RESULT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearMatMul", "QLinearConv"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}


def is_integer_kernel(type: str) -> bool:
    """It works on codes and float32 scales, whatever the dtype of the layers around it."""
    return type in _KERNELS or type.startswith("QLinear")


def makes_codes(step: OnnxStep) -> bool:
    scaled_result = step.type == "QGemm" and any(step.inputs[7:])
    return step.type in _QUANTISERS or step.type.startswith("QLinear") or scaled_result


def _takes_scaled_codes(step: OnnxStep) -> bool:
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
    source, readers, for_kernels = _moved_from(network), defaultdict(set), set[str]()
    for step in network.steps:
        carries = step.operator in _CARRIERS or step.operator in SHAPE_READERS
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
            only_stores = step.type == "QuantizeLinear" and uses == {"storage"}
            if only_stores and step.outputs[0] in for_kernels:
                own = {"purpose": "kernels"}
        elif step.type == "GatherBlockQuantized" and step.inputs[0] in network.constants:
            own = {"packed": network.constants[step.inputs[0]].dtype == np.uint8}
        return replace(step, attributes={**step.attributes, **own})

    return replace(network, steps=[marked(step) for step in network.steps])


def is_quantised(network: OnnxNetwork) -> bool:
    """Whether weights or activations are restored from codes. An input's codes are just data."""
    source, varying = _moved_from(network), network.varying()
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


def _moved_from(network: OnnxNetwork) -> dict[str, str]:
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


def with_real_ports(network: OnnxNetwork, data: Data | None, original: Path | None) -> OnnxNetwork:
    """Gives a file that takes or returns codes the real inputs and outputs of its original.

    The program round such a file quantises its inputs and restores its outputs, with the file's own
    scales. Those steps are added, so that what they lose is counted too. `original` is the original
    if that is an ONNX file, which may have integers there too.
    """
    inputs, outputs = dict(_quantisers(network)), dict(_restorers(network))
    if not (inputs or outputs):
        return network
    if original:
        other = read_network(original)
        whole = [name for name, x in other.inputs.items() if not is_float(x.dtype)]
        alone = len(other.inputs) == 1
        inputs = {x: inputs[x] for x in inputs if not (x in whole or (alone and whole))}
        outputs = {} if any(map(makes_codes, other.steps)) else outputs
    inputs = {name: step for name, step in inputs.items() if _is_real(data, name)}
    codes = {name: step.outputs[0] for name, step in inputs.items()}
    zeros = {
        step.inputs[2]: Constant(np.zeros(()), network.inputs[name].dtype)
        for name, step in inputs.items()
        if step.inputs[2] not in network.constants
    }
    steps = (replace(x, inputs=[codes.get(name, name) for name in x.inputs]) for x in network.steps)
    types = {name: replace(network.inputs[name], dtype=FLOAT) for name in inputs}
    notes = [f"The input '{x}' was quantised with the file's own scale." for x in inputs]
    notes += [f"The output '{x}' was restored from its codes." for x in outputs]
    return replace(
        network,
        inputs={**network.inputs, **types},
        constants={**network.constants, **zeros},
        steps=[*inputs.values(), *steps, *outputs.values()],
        outputs={**network.outputs, **{name: x.outputs[0] for name, x in outputs.items()}},
        assumptions=[*network.assumptions, *notes],
    )


def _is_real(data: Data | None, name: str) -> bool:
    """An array of integers holds the codes themselves."""
    if data is None or is_table(data):
        return True
    arrays = open_data(data, GIVEN_DATA)
    key = name if name in arrays else only_array(arrays)
    return key is not None and is_float(arrays[key].dtype)


def _quantisers(network: OnnxNetwork) -> Iterator[tuple[str, OnnxStep]]:
    """For each input of codes, from a step that reads it."""
    source = _moved_from(network)
    for step in filter(_takes_scaled_codes, network.steps):
        for position, name in enumerate(step.inputs):
            origin, (scale, zero) = source.get(name, name), _scale_at(step, position + 1)
            if origin not in network.inputs or is_float(network.inputs[origin].dtype):
                continue
            if _scale_applies(network, scale, zero, is_moved=origin != name):
                operands = [origin, scale, zero or f"{origin}/zero_point"]
                yield origin, _added("QuantizeLinear", origin, operands, step)


def _restorers(network: OnnxNetwork) -> Iterator[tuple[str, OnnxStep]]:
    source = _moved_from(network)
    makers = {step.outputs[0]: step for step in network.steps if makes_codes(step)}
    for name, value in network.outputs.items():
        if step := makers.get(source.get(value, value)):
            scale, zero = _scale_at(step, _SCALE_OF_RESULT.get(step.type, 3))
            if _scale_applies(network, scale, zero, is_moved=value in source):
                yield name, _added("DequantizeLinear", name, [value, scale, zero], step)


def _scale_at(step: OnnxStep, position: int) -> list[str]:
    return [*step.inputs[position:], "", ""][:2]


def _scale_applies(network: OnnxNetwork, scale: str, zero: str, is_moved: bool) -> bool:
    """It must be stored. Scales by channel would not fit values that are laid out otherwise."""
    if scale not in network.constants or (zero and zero not in network.constants):
        return False
    return not is_moved or network.constants[scale].read().size == 1


def _added(operator: str, port: str, inputs: list[str], like: OnnxStep) -> OnnxStep:
    own = like.attributes if like.type in ("QuantizeLinear", "DequantizeLinear") else {}
    name, layout = f"{port}/{operator}", {x: own[x] for x in ("axis", "block_size") if x in own}
    return OnnxStep(name, "", operator, inputs, [name], layout)
