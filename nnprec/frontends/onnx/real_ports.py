"""Gives a file that takes or returns codes the real inputs and outputs of its original.

The program round such a file quantises its inputs and restores its outputs, with the file's own
scales. Those steps are added here, so that what they lose is counted too.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnprec.config.input import Data
from nnprec.data.arrays import is_table, only_array, open_data
from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.quantisation import makes_codes, moved_from, takes_scaled_codes
from nnprec.frontends.onnx.reading import read_network
from nnprec.frontends.shared.dtypes import FLOAT, Constant, is_float

# Where a step that makes codes has their scale, which their zero point follows. Others: at 3.
_SCALE_OF_RESULT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearMatMul", "QLinearConv"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}


def with_real_ports(network: OnnxNetwork, data: Data | None, original: Path | None) -> OnnxNetwork:
    """`original` is the original if that is an ONNX file, which may have integers there too."""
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
    arrays = open_data(data, "the data")
    key = name if name in arrays else only_array(arrays)
    return key is not None and is_float(arrays[key].dtype)


def _quantisers(network: OnnxNetwork) -> Iterator[tuple[str, OnnxStep]]:
    """For each input of codes, from a step that reads it."""
    source = moved_from(network)
    for step in filter(takes_scaled_codes, network.steps):
        for position, name in enumerate(step.inputs):
            origin, (scale, zero) = source.get(name, name), _scale_at(step, position + 1)
            if origin not in network.inputs or is_float(network.inputs[origin].dtype):
                continue
            if _scale_applies(network, scale, zero, is_moved=origin != name):
                operands = [origin, scale, zero or f"{origin}/zero_point"]
                yield origin, _added("QuantizeLinear", origin, operands, step)


def _restorers(network: OnnxNetwork) -> Iterator[tuple[str, OnnxStep]]:
    source = moved_from(network)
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
