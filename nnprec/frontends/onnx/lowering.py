"""Builds the graph of a network for given input shapes, one layer for each node."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.errors import UserError, listed
from nnprec.frontends.onnx.network import (
    TYPE_ATTRIBUTES,
    OnnxNetwork,
    OnnxStep,
    operands_from_shapes,
)
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import VersionedCall
from nnprec.frontends.onnx.quantisation import is_integer_kernel, makes_codes
from nnprec.frontends.onnx.support import check_step, fold
from nnprec.frontends.onnx.tensors import element_type
from nnprec.frontends.onnx.unrolling import Unroller
from nnprec.frontends.shared.dtypes import (
    FLOAT,
    INT64,
    Constant,
    DType,
    declared_format,
    is_float,
    wrapped,
)
from nnprec.frontends.shared.importer import Importer, TypedTensor, blaming
from nnprec.frontends.shared.registry import Operator
from nnprec.graph.nodes import Role
from nnprec.graph.noise import Noise
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import FLOAT32
from nnprec.ops.elementwise import truncate

_WRAPPING = frozenset({"Add", "Sub", "Mul", "Cast", "CastLike"})
_IN_FLOAT32 = dict.fromkeys(("float16", "bfloat16"), FLOAT32)


class OnnxLowering(Importer):
    def __init__(
        self,
        network: OnnxNetwork,
        shapes: Mapping[str, Shape],
        rows: int,
        noise: Mapping[str, Noise],
    ) -> None:
        super().__init__(rows)
        self.network = network
        with blaming(network.mistake):
            for name, constant in network.constants.items():
                self.add_constant(name, constant)
            for name, shape in shapes.items():
                dtype = network.inputs[name].dtype
                if 0 in shape:
                    self.add_constant(name, Constant(np.zeros(shape), dtype))
                else:
                    self.add_input(name, shape, dtype, noise.get(name))
            unroller, steps = Unroller(network, self), []
            for step in unroller.steps():
                with blaming(partial(self._mistake, step)):
                    steps.append(network.adjust(step) if network.adjust else step)
                    self._add_step(steps[-1])
            self.network, self._decisions = replace(network, steps=steps), unroller.decisions
            self.graph, self.levels = self.finish(network.outputs)
        outputs = [self.graph.nodes[index] for index in self.graph.outputs.values()]
        if all(y.integer for y in outputs):
            hint = "digits are measured on floating-point values: export the scores too"
            raise network.mistake("the model has no floating-point output", hint=hint)
        if not any(y.size for y in outputs if not y.integer):
            raise network.mistake("the model's floating-point outputs are empty")

    def shape(self, name: str) -> Shape:
        return self.values[name].tensor.shape

    def from_shapes(self) -> Iterator[tuple[object, Array]]:
        for decision in self._decisions:
            yield "control flow", np.asarray(decision)
        for name in operands_from_shapes(self.network):
            x = self.values[name].tensor
            with blaming(self.network.mistake):
                values = np.empty(0) if x.integer else self.known(x)
            yield name, values

    def _mistake(self, step: OnnxStep, cause: str) -> UserError:
        shapes = [str(list(self.shape(x))) if x else "none" for x in step.inputs]
        hint = f"its inputs' shapes: {listed(shapes, 12)}" if shapes else None
        return self.network.mistake(cause, step, hint)

    def _add_step(self, step: OnnxStep) -> None:
        inputs = [self.values[name] if name else None for name in step.inputs]
        varying = {name for name in step.inputs if name and not self.values[name].tensor.constant}
        check_step(step, varying, self.network)
        if step.operator in OPERATORS:
            self._add_layer(step, OPERATORS[step.operator], inputs)
            return
        constants = [Constant(self.known(x.tensor), x.dtype) if x else None for x in inputs]
        for name, result in zip(step.outputs, fold(step, constants, self.network), strict=True):
            self.add_constant(name, result)

    def _add_layer(
        self, step: OnnxStep, operator: Operator, inputs: list[TypedTensor | None]
    ) -> None:
        given = [x for x in inputs if x]
        dtype = _result_type(step, operator, inputs)
        declared = declared_format(dtype, *(x.dtype for x in given))
        used = max(position for position, name in enumerate(step.outputs, 1) if name)
        count = len(step.outputs) if step.operator == "Split" else used
        call = VersionedCall(self.builder, dtype, count, self.known, self.network.opsets[""])
        formats = _IN_FLOAT32 if is_integer_kernel(step.type) else {}
        with self.builder.layer(
            step.name, step.type, module=step.module, declared=declared, formats=formats
        ):
            tensors = [x.tensor if x else None for x in inputs]
            results = list(operator(call, tensors, step.attributes))
            if len(results) < used:
                raise ValueError(f"its output '{step.outputs[used - 1]}' is not supported")
            results[0] = _as_type(results[0], dtype, step, given)
            # Codes are already rounded, so storing must not round them again.
            codes = makes_codes(step) and (
                not is_float(dtype) or results[0].node.role == Role.CODES
            )
            stored = [self._codes(y) if codes else self.builder.result(y) for y in results]
        for position, (name, y) in enumerate(zip(step.outputs, stored, strict=False)):
            if name:
                alike = position == 0 or y.integer != is_float(dtype)
                self.add_result(name, y, dtype if alike else INT64 if y.integer else FLOAT)

    def _codes(self, y: Tensor) -> Tensor:
        """Records codes as the layer's result, if it has none, with no cast to its format."""
        results = self.builder.layers[self.builder.current].results
        if not (y.integer or results):
            results.append(y.node.index)
        return y


def _result_type(step: OnnxStep, operator: Operator, inputs: list[TypedTensor | None]) -> DType:
    for key in TYPE_ATTRIBUTES:
        if step.attributes.get(key):
            return element_type(step.attributes[key])
    if step.operator == "ConstantOfShape":
        value: Constant | None = step.attributes.get("value")
        return value.dtype if value else FLOAT
    if not isinstance(operator.returns, int):
        return operator.returns
    source = inputs[operator.returns] if operator.returns < len(inputs) else None
    if source is None and step.type in ("QuantizeLinear", "QGemm"):
        return np.dtype(np.uint8) if makes_codes(step) else FLOAT
    if source is None:
        raise ValueError("an input is missing")
    return source.dtype


def _as_type(y: Tensor, dtype: DType, step: OnnxStep, inputs: list[TypedTensor]) -> Tensor:
    if is_float(dtype):
        return y.to_float()
    if inputs[0].tensor.integer and step.operator != "Where" and not is_integer_kernel(step.type):
        y = truncate(y)
    return wrapped(y, dtype) if step.operator in _WRAPPING else y
