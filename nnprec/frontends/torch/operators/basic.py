"""The commonest operators."""

from collections.abc import Sequence
from typing import Any

from nnprec.frontends.shared.dtypes import BOOL, is_float
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops import activations, linear, norms, softmax
from nnprec.ops.integers import truncate


@operator()
def to(x: Tensor, *, call: Call) -> Tensor:
    """To or from an integer type. A cast between floating-point types is no kernel of ours."""
    if call.dtype == BOOL:
        return 1 - x.apply("equal", 0)
    return x if is_float(call.dtype) else truncate(x)


@operator("view", "reshape", "_unsafe_view", "flatten", "unsqueeze", "squeeze")
def reshaped(x: Tensor, *_: Any, shape: Shape) -> Tensor:
    return x.reshape(*shape)


@operator()
def t(x: Tensor) -> Tensor:
    return x.mT if x.ndim == 2 else x


@operator()
def add(a: Tensor, b: Operand, *, alpha: float = 1) -> Tensor:
    return a + (b if alpha == 1 else b * alpha)


@operator()
def mul(a: Tensor, b: Operand) -> Tensor:
    return a * b


@operator("pow.Tensor_Scalar")
def power(x: Tensor, exponent: float) -> Tensor:
    return x * x if exponent == 2 else x.apply("pow", exponent)


@operator()
def rsqrt(x: Tensor) -> Tensor:
    return 1.0 / x.apply("sqrt")


@operator("mean.dim")
def mean(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return x.mean(axes, keepdims=keepdim)


@operator()
def relu(x: Tensor) -> Tensor:
    return activations.relu(x)


@operator()
def tanh(x: Tensor) -> Tensor:
    return activations.tanh(x)


@operator("clamp")
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else (x < low).select(low, x)
    return x if high is None else (x > high).select(high, x)


@operator("linear")
def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear.dense(x, weight, bias)


@operator("matmul", "mm", "bmm")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear.matmul(a, b)


@operator("softmax.int", "_softmax")
def stable_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return softmax.softmax(x, axis)


@operator()
def layer_norm(
    x: Tensor, last: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    return norms.affine(norms.layer_norm(x, eps, range(-len(last), 0)), weight, bias)
