"""Builds the graph of a network for given input shapes, one layer for each node."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnprec.frontends.onnx.folding import Folder, pruned
from nnprec.frontends.onnx.network import Network, Step
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import Call, Operator
from nnprec.frontends.onnx.quantisation import from_rounding
from nnprec.frontends.onnx.support import fold
from nnprec.frontends.onnx.types import (
    BOOL,
    FLOAT,
    INT64,
    Constant,
    DType,
    element_type,
    integer_range,
    is_float,
)
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Noise, Role
from nnprec.graph.tensor import Tensor
from nnprec.limits import MAX_TENSOR_VALUES
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import FORMATS, Format
from nnprec.ops.integers import truncate, wrap

_WRAPPING = frozenset({"Add", "Sub", "Mul", "Cast", "CastLike"})
# What operators, and NumPy under them, raise on operands and attributes that make no sense.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)


@dataclass(frozen=True)
class _Value:
    tensor: Tensor
    dtype: DType


class _BoundedBuilder(Builder):
    def emit(self, op: str, args: Sequence[Tensor], shape: Shape, **attrs: Any) -> Tensor:
        if math.prod(filter(None, shape)) > MAX_TENSOR_VALUES:
            raise ValueError(f"a tensor of shape {list(shape)} is past the limit of 2^31 values")
        return super().emit(op, args, shape, **attrs)


class Lowering:
    def __init__(
        self, network: Network, shapes: Mapping[str, Shape], rows: int, noise: Noise | None
    ) -> None:
        self.network = network
        self._builder = _BoundedBuilder(rows)
        self._known = Folder(self._builder).known
        self._values: dict[str, _Value] = {}
        with self._blaming(None):
            for name, constant in network.constants.items():
                self._add_constant(name, constant)
            for name, shape in shapes.items():
                self._add_input(name, shape, noise)
        for step in network.steps:
            with self._blaming(step):
                self._add_step(step)
        with self._blaming(None):
            outputs = {name: self._output(name, value) for name, value in network.outputs.items()}
        if all(y.integer for y in outputs.values()):
            hint = "digits are measured on floating-point values: export the scores too"
            raise network.mistake("the model has no floating-point output", hint=hint)
        self.graph = pruned(self._builder.finish(outputs))

    def levels(self) -> frozenset[str]:
        """The integer outputs that are quantities, such as pixels, and not labels or indices."""
        rounded = from_rounding(self.graph)
        return frozenset(
            name
            for name, value in self.network.outputs.items()
            if self.graph.outputs[name] in rounded and self._values[value].dtype.itemsize <= 2
        )

    def shape(self, name: str) -> Shape:
        return self._values[name].tensor.shape

    def float_constant(self, name: str) -> Array:
        """The constant's values, or none if they are integers."""
        x = self._values[name].tensor
        with self._blaming(None):
            return np.empty(0) if x.integer else self._known(x)

    @contextmanager
    def _blaming(self, step: Step | None) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except _MISFITS as error:
            raise self.network.mistake(str(error) or "it needs too much memory", step) from error

    def _add_input(self, name: str, shape: Shape, noise: Noise | None) -> None:
        dtype = self.network.inputs[name].dtype
        integer, declared = not is_float(dtype), _declared(dtype)
        x = self._builder.input(name, shape, integer=integer, noise=noise, declared=declared)
        self._values[name] = _Value(x, dtype)

    def _add_step(self, step: Step) -> None:
        inputs = [self._values[name] if name else None for name in step.inputs]
        if step.operator in OPERATORS:
            self._add_layer(step, OPERATORS[step.operator], inputs)
            return
        constants = [Constant(self._known(x.tensor), x.dtype) if x else None for x in inputs]
        for name, result in zip(step.outputs, fold(step, constants, self.network), strict=True):
            self._add_constant(name, result)

    def _output(self, name: str, value: str) -> Tensor:
        """A constant that is an output needs a layer to round it."""
        y, dtype = self._values[value].tensor, self._values[value].dtype
        if not (y.integer or is_float(dtype) or self._only_codes):
            return self._as_integers(y)
        if y.integer or y.node.op != "constant":
            return y
        taken = {layer.name for layer in self._builder.layers}
        while name in taken:
            name += "_"
        with self._builder.layer(name, "Constant", declared=_declared(dtype)):
            return self._builder.result(y)

    @property
    def _only_codes(self) -> bool:
        """Digits are measured on floating-point values, so codes must serve if nothing else can."""
        return not any(is_float(self._values[name].dtype) for name in self.network.outputs.values())

    def _as_integers(self, codes: Tensor) -> Tensor:
        """Codes that are dequantised too, so that the graph holds them as floating-point values."""
        self._builder.current = codes.node.layer
        whole = codes.to_integer()
        self._builder.current = 0
        return whole

    def _add_constant(self, name: str, constant: Constant) -> None:
        values = constant.values
        if is_float(constant.dtype):
            x = self._builder.parameter(name, values, constant.extreme)
        else:
            x = self._builder.emit(
                "constant", (), values.shape, integer=True, value=values, name=""
            )
        self._values[name] = _Value(x, constant.dtype)

    def _add_layer(self, step: Step, operator: Operator, inputs: list[_Value | None]) -> None:
        given = [x for x in inputs if x]
        dtype = _result_type(step, operator, inputs)
        declared = _declared(dtype, *(x.dtype for x in given))
        used = max(position for position, name in enumerate(step.outputs, 1) if name)
        count = len(step.outputs) if step.operator == "Split" else used
        call = Call(self._builder, self.network.opsets[""], dtype, count, self._known)
        with self._builder.layer(step.name, step.type, module=step.module, declared=declared):
            tensors = [x.tensor if x else None for x in inputs]
            results = list(operator(call, tensors, step.attributes))
            if len(results) < used:
                raise ValueError(f"its output '{step.outputs[used - 1]}' is not supported")
            results[0] = _as_type(results[0], dtype, step, given)
            # Codes of float8 that vary have been rounded to it already.
            codes = step.operator == "QuantizeLinear" and (
                not is_float(dtype) or results[0].node.role == Role.CODES
            )
            stored = [self._codes(y) if codes else self._builder.result(y) for y in results]
        for position, (name, y) in enumerate(zip(step.outputs, stored, strict=False)):
            if not name:
                continue
            alike = position == 0 or y.integer != is_float(dtype)
            own = dtype if alike else INT64 if y.integer else FLOAT
            if y.integer and y.constant:
                # Models do cast an infinity and then discard it. It becomes what it does on x86.
                values = self._known(y)
                values = np.where(np.isfinite(values), values, -(2.0**63))
                self._add_constant(name, Constant(values, own))
            else:
                self._values[name] = _Value(y, own)

    def _codes(self, y: Tensor) -> Tensor:
        """A result that carries errors, but is stored as codes: no dtype rounds it."""
        if not y.integer:
            self._builder.layers[self._builder.current].results.append(y.node.index)
        return y


def _result_type(step: Step, operator: Operator, inputs: list[_Value | None]) -> DType:
    for key in ("to", "dtype", "output_dtype"):
        if step.attributes.get(key):
            return element_type(step.attributes[key])
    if step.operator == "ConstantOfShape":
        value: Constant | None = step.attributes.get("value")
        return value.dtype if value else FLOAT
    if not isinstance(operator.returns, int):
        return operator.returns
    source = inputs[operator.returns] if operator.returns < len(inputs) else None
    if source is None and step.operator == "QuantizeLinear":
        return np.dtype(np.uint8)
    if source is None:
        raise ValueError("an input is missing")
    return source.dtype


def _as_type(y: Tensor, dtype: DType, step: Step, inputs: list[_Value]) -> Tensor:
    if is_float(dtype):
        return y.to_float()
    if inputs[0].tensor.integer and step.operator != "Where":
        y = truncate(y)
    if y.integer and step.operator in _WRAPPING and dtype != BOOL and dtype.itemsize <= 2:
        return wrap(y, *integer_range(dtype))
    return y


def _declared(*dtypes: DType) -> Format:
    """The format of the first floating-point type."""
    name = next(filter(is_float, dtypes), FLOAT).name
    if name not in FORMATS:
        raise ValueError(f"the type {name} is not supported")
    return FORMATS[name]
