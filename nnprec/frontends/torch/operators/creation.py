"""Operators whose results depend on shapes and numbers alone."""

from fractions import Fraction
from typing import Any

import numpy as np

from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.integers import converted
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.devices import BOTH, NARROW_STEPS, kernel_has
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.arrays import Array, Shape
from nnprec.ops.positions import positions


@operator("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(*arguments: Operand, shape: Shape, call: Call) -> Tensor:
    """The value is the last argument."""
    value = arguments[-1]
    x = call.builder.load(value) if isinstance(value, Tensor) else _exactly(float(value), call)
    return converted(x, call.dtype).broadcast_to(shape)


@operator("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@operator("empty_strided", "empty_permuted", "new_empty_strided")
def zeros(*_: Any, shape: Shape, call: Call) -> Tensor:
    return full(0, shape=shape, call=call)


@operator("ones", "ones_like", "new_ones")
def ones(*_: Any, shape: Shape, call: Call) -> Tensor:
    return full(1, shape=shape, call=call)


@operator()
def arange(*numbers: float, shape: Shape, call: Call) -> Tensor:
    start, step = numbers[0] * (len(numbers) > 1), numbers[2] if len(numbers) > 2 else 1
    if not is_float(call.dtype):
        start, step = int(start), int(step)
    return _exactly(start + positions(*shape) * step, call)


@operator("prims::iota")
def iota(length: int, *, start: int, step: int, call: Call) -> Tensor:
    return call.indices(start + positions(length) * step)


@operator("linspace.default")
def linspace(start: float, end: float, steps: int, *, call: Call) -> Tensor:
    """Kernels count from the nearer end, in the tensor's own type."""
    if not is_float(call.dtype):
        return converted(call.builder.literal(np.linspace(int(start), int(end), steps)), call.dtype)
    counts, step = positions(steps), (Fraction(end) - Fraction(start)) / max(steps - 1, 1)
    early = counts < max(steps // 2, 1)
    ends = call.indices(early).select(float(start), float(end))
    kernel_has(ends, NARROW_STEPS, *BOTH)
    return ends + call.indices(np.where(early, counts, counts + 1 - steps)) * step


def _exactly(values: Array | float, call: Call) -> Tensor:
    whole = not is_float(call.dtype) and np.array_equal(values, np.trunc(values))
    return call.builder.literal(values, integer=whole)
