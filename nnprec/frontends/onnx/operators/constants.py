"""Operators whose results depend on shapes alone."""

import math

import numpy as np

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import INT64, Constant, is_float
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.ops.positions import positions


@operator(returns=INT64)
def Shape(x: Tensor, *, start: int = 0, end: int | None = None, call: Call) -> Tensor:
    return call.indices(x.shape[start:end])


@operator(returns=INT64)
def Size(x: Tensor, *, call: Call) -> Tensor:
    return call.indices(x.node.size)


@operator()
def ConstantOfShape(shape: Ints, *, value: Constant | None = None, call: Call) -> Tensor:
    number = np.zeros(()) if value is None else value.read().reshape(())
    if not is_float(call.dtype):
        return call.indices(number).broadcast_to(tuple(shape))
    filling = call.builder.parameter("", number, value.extreme if value else 0.0)
    return call.builder.load(filling).broadcast_to(tuple(shape))


@operator()
def Range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1, call: Call) -> Tensor:
    first, step = start.item(), delta.item()
    at = positions(max(math.ceil((limit.item() - first) / step), 0))
    if first % 1 or step % 1:  # ONNX adds the step again and again, and fractions round each time
        return call.builder.literal(np.where(at, step, first)).cumsum()
    return call.builder.literal(first + at * step, integer=not is_float(call.dtype))


@operator()
def EyeLike(x: Tensor, *, dtype: int = 0, k: int = 0, call: Call) -> Tensor:
    rows, columns = x.shape
    return call.indices(positions(columns)).apply("equal", call.indices(positions(rows, 1) + k))
