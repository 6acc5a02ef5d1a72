"""An ONNX file's graph as plain data, and what its steps show about its inputs and its batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import TensorProto

from nnprec.errors import UserError
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.shared.dtypes import BOOL, Constant, is_float, is_narrow
from nnprec.numerics.arrays import Shape

SHAPE_READERS = ("Shape", "Size")
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")  # each names the type of a node's result


# How many of these operators' inputs matter for their values, and not just their shapes or types.
_VALUE_INPUTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}

_KEEP_INDICES = frozenset(
    {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
)
# The positions of a table, and of the indices into it, among an operator's inputs.
_LOOKUPS = {
    "Gather": [(0, 1)],
    "com.microsoft.EmbedLayerNormalization": [(2, 0), (4, 1), (3, 8)],
}
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True, eq=False)
class OnnxStep:
    """One node. An omitted input, or an output that nothing uses, has the name ""."""

    name: str
    module: str
    operator: str  # with its domain, unless that is the default one
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    serialized: bytes = b""  # the node itself, kept only if we lack the operator
    captured: Sequence[str] = ()  # what its bodies call the last of its inputs

    @property
    def own_inputs(self) -> Sequence[str]:
        """Without those that its bodies capture."""
        return self.inputs[: len(self.inputs) - len(self.captured)]

    @property
    def bodies(self) -> list["Body"]:
        return [each for each in self.attributes.values() if isinstance(each, Body)]

    @property
    def type(self) -> str:
        return self.operator.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Body:
    """The graph inside a Loop or a Scan, or one branch of an If."""

    inputs: Sequence[str]
    constants: Mapping[str, Constant]
    steps: Sequence[OnnxStep]
    outputs: Sequence[str]


def nested_steps(steps: Iterable[OnnxStep]) -> Iterator[OnnxStep]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from nested_steps(body.steps)


@dataclass(frozen=True, eq=False)
class OnnxNetwork:
    files: list[Path]  # the model's own, then its external data
    opsets: Mapping[str, int]
    inputs: Mapping[str, InputType]
    constants: Mapping[str, Constant]
    steps: Sequence[OnnxStep]  # those that reach an output, in order
    outputs: Mapping[str, str]  # each output's value
    assumptions: Sequence[str]
    adjust: Callable[[OnnxStep], OnnxStep] | None = None  # for each step, once it is unrolled

    def varying(self, *, surely: bool = False) -> set[str]:
        """The values that depend on the inputs' own values, and not only on their shapes.

        Whether the results of control flow do shows only once it is unrolled: `surely` omits them.
        """
        names = set(self.inputs)
        for step in self.steps:
            if surely and step.bodies:
                continue
            if not names.isdisjoint(step.inputs[: _VALUE_INPUTS.get(step.operator)]):
                names.update(filter(None, step.outputs))
        return names

    def mistake(
        self, cause: str, step: OnnxStep | None = None, hint: str | None = None
    ) -> UserError:
        node = f": node '{step.name}' ({step.type})" if step else ""
        return UserError(cause, place=f"{self.files[0]}{node}", hint=hint)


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
        if whole.isdisjoint(step.inputs) or step.operator in SHAPE_READERS:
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
        elif step.operator in SHAPE_READERS or not from_shapes.isdisjoint(step.inputs):
            from_shapes.update(filter(None, step.outputs))
