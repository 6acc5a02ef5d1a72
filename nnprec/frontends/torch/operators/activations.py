"""Activations, and the softmax family."""

from typing import Any

from nnprec.frontends.torch.operators.devices import NARROW_NUMBERS, kernel_has
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Operand, Tensor
from nnprec.ops import activations, softmax
from nnprec.ops.arithmetic import at_most, clip
from nnprec.ops.indexing import along
from nnprec.precision.modes import CUDA

operator()(activations.relu)
operator()(activations.leaky_relu)
operator()(activations.sigmoid)
operator()(activations.silu)
operator()(activations.mish)
operator("hardsigmoid")(activations.hard_sigmoid)


@operator()
def relu6(x: Tensor) -> Tensor:
    return clip(x, 0, 6)


@operator()
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return activations.leaky_relu(x, slopes.reshape(-1, *(1,) * (x.ndim - 2)))


@operator()
def rrelu(x: Tensor, lower: float, upper: float, training: bool, _: Any) -> Tensor:
    if training:
        raise ValueError("it is random even in eval()")
    return activations.leaky_relu(x, (lower + upper) / 2)


@operator()
def threshold(x: Tensor, limit: Operand, value: Operand) -> Tensor:
    return at_most(x, limit).select(value, x)


@operator()
def softshrink(x: Tensor, limit: float) -> Tensor:
    kernel_has(x, NARROW_NUMBERS, CUDA)
    return x - clip(x, -limit, limit)


@operator()
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    y = activations.elu(x, alpha, 1 / input_scale)
    return y if scale == 1 else y * scale


@operator()
def celu(x: Tensor, alpha: float) -> Tensor:
    return activations.elu(x, alpha, alpha)


@operator()
def hardswish(x: Tensor) -> Tensor:
    return x * activations.hard_sigmoid(x)


@operator()
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gelu(x) if approximate == "none" else activations.gelu_tanh(x)


@operator()
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    y = activations.softplus(scaled)
    return (scaled > threshold).select(x, y if beta == 1 else y / beta)


@operator("log_sigmoid", "log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> Tensor:
    return -activations.softplus(-x)


@operator()
def glu(x: Tensor, axis: int) -> Tensor:
    half = x.shape[axis] // 2
    return along(x, axis, slice(half)) * activations.sigmoid(along(x, axis, slice(half, None)))


@operator("softmax", "_softmax")
def stable_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return softmax.softmax(x.with_rank(1).to_float(), axis)


@operator("_safe_softmax")
def safe_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return softmax.softmax_or_zeros(x.with_rank(1).moveaxis(axis, -1)).moveaxis(-1, axis)


@operator("log_softmax", "_log_softmax")
def log_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return softmax.log_softmax(x.with_rank(1).to_float(), axis)
