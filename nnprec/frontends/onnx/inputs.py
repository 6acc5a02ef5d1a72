"""What a file's nodes show about its inputs: which are indices or pixels, and the batch axis."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnx import TensorProto

from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.shared.dtypes import BOOL, is_float
from nnprec.frontends.shared.integers import is_narrow
from nnprec.numerics.arrays import Shape

_KEEP_INDICES = frozenset(
    {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
)
# The positions of a table, and of the indices into it, among an operator's inputs.
_LOOKUPS = {
    "Gather": [(0, 1)],
    "com.microsoft.EmbedLayerNormalization": [(2, 0), (4, 1), (3, 8)],
}
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def input_types(network: OnnxNetwork) -> dict[str, InputType]:
    """The inputs. One that indexes stored tables is limited to the rows of the smallest."""
    origins = {name: name for name in network.inputs}
    sizes: dict[str, int] = {}
    for step in network.steps:
        if step.operator in _KEEP_INDICES and step.inputs and step.inputs[0] in origins:
            origins[step.outputs[0]] = origins[step.inputs[0]]
        for pair in _LOOKUPS.get(step.operator, ()):
            if max(pair) >= len(step.inputs):
                continue
            table = network.constants.get(step.inputs[pair[0]])
            origin = origins.get(step.inputs[pair[1]])
            axis = step.attributes.get("axis", 0)
            shape = table.values.shape if table else ()
            if origin and all(shape) and -len(shape) <= axis < len(shape):
                sizes[origin] = min(sizes.get(origin, shape[axis]), shape[axis])
    return {
        name: replace(x, limit=sizes.get(name), quantity=_is_quantity(network, name))
        for name, x in network.inputs.items()
    }


def _is_quantity(network: OnnxNetwork, name: str) -> bool:
    """Narrow integers that the model does nothing with but move, and cast to floating point."""
    dtype = network.inputs[name].dtype
    if is_float(dtype) or dtype == BOOL or not is_narrow(dtype):
        return False
    whole = {name}
    for step in network.steps:
        if whole.isdisjoint(step.inputs) or step.operator in ("Shape", "Size"):
            continue
        if step.operator not in _KEEP_INDICES or not whole.isdisjoint(step.inputs[1:]):
            return False
        if step.operator != "Cast":
            whole.update(step.outputs)
        elif step.attributes.get("to") not in _FLOAT_TYPES:
            return False
    return whole.isdisjoint(network.outputs.values())


def keeping_batch(network: OnnxNetwork, shape_in_trial: Callable[[str], Shape]) -> OnnxNetwork:
    """A Squeeze that names no axes would drop a batch axis of 1, so it is given the trial's."""

    def explicit(step: OnnxStep) -> OnnxStep:
        if step.operator != "Squeeze" or step.attributes or any(step.inputs[1:]):
            return step
        axes = [axis for axis, length in enumerate(shape_in_trial(step.inputs[0])) if length == 1]
        step = replace(step, inputs=step.inputs[:1])
        if not axes:
            return replace(step, operator="Identity")
        return replace(step, attributes={"axes": axes})

    return replace(network, adjust=explicit)


def operands_from_shapes(network: OnnxNetwork) -> Iterator[str]:
    """The constants that are computed from shapes and then meet the samples."""
    varying, from_shapes = network.varying(), set[str]()
    for step in network.steps:
        if not varying.isdisjoint(step.outputs):
            static = OPERATORS[step.operator].static if step.operator in OPERATORS else {}
            yield from (
                x for i, x in enumerate(step.inputs) if x in from_shapes and i not in static
            )
        elif step.operator in ("Shape", "Size") or not from_shapes.isdisjoint(step.inputs):
            from_shapes.update(filter(None, step.outputs))
