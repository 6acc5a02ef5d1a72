"""Backward kernels of activations, and of the softmax family."""

import math
from typing import Any

import numpy as np

from nnprec.frontends.torch.operators.registry import NARROW_STEPS, kernel_has, operator, stored_on
from nnprec.graph.tensor import Operand, Tensor, concat
from nnprec.ops import activations
from nnprec.ops.elementwise import SQRT_2_OVER_PI, SQRT_HALF, at_least, at_most, maximum
from nnprec.ops.indexing import split
from nnprec.precision.modes import CPU, CUDA, on


@operator()
def threshold_backward(gradient: Tensor, x: Tensor, limit: Operand) -> Tensor:
    """A ReLU's, which is given its result."""
    return at_most(x, limit).select(0.0, gradient)


@operator()
def hardtanh_backward(gradient: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return maximum(at_most(x, low), at_least(x, high)).select(0.0, gradient)


@operator("hardshrink_backward", "softshrink_backward")
def shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return at_most(abs(x), limit).select(0.0, gradient)


@operator()
def leaky_relu_backward(gradient: Tensor, x: Tensor, slope: Operand, *_: Any) -> Tensor:
    return (x > 0.0).select(gradient, gradient * slope)


@operator("_prelu_kernel_backward")
def prelu_backward(gradient: Tensor, x: Tensor, slopes: Tensor) -> list[Tensor]:
    """Another kernel sums the slopes' gradients."""
    return [leaky_relu_backward(gradient, x, slopes), (x > 0.0).select(0.0, x * gradient)]


@operator()
def elu_backward(
    gradient: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    positive, depth = x > 0.0, alpha * scale
    below = positive.select(0.0, x)  # the branch that is not taken must not overflow
    slope = below + depth if is_result else (below * input_scale).apply("exp") * depth
    return gradient * positive.select(scale, slope * input_scale)


@operator()
def hardsigmoid_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """Its sixth is a float32, even in float64."""
    return (abs(x) < 3.0).select(gradient * float(np.float32(1 / 6)), 0.0)


@operator()
def hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return at_most(x, -3.0).select(0.0, (x < 3.0).select(gradient * (x / 3.0 + 0.5), gradient))


@operator()
def sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    kernel_has(y, NARROW_STEPS, CUDA, *on(CPU, "float16"))
    return gradient * (1.0 - y) * y


@operator()
def logit_backward(gradient: Tensor, x: Tensor, eps: float | None) -> Tensor:
    kernel_has(x, NARROW_STEPS, CPU)
    low, otherwise = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return maximum(x < low, x > 1 - low).select(otherwise, gradient / (x * (1.0 - x)))


@operator()
def tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    kernel_has(y, NARROW_STEPS, CUDA)
    return gradient * (1.0 - y * y)


@operator()
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = activations.sigmoid(x)
    return gradient * gate * (1.0 + x * (1.0 - gate))


@operator()
def mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = activations.tanh(activations.softplus(x))
    return gradient * (gate + x * activations.sigmoid(x) * (1.0 - gate * gate))


@operator()
def gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        density = (square * -0.5).apply("exp") * (SQRT_2_OVER_PI / 2)
        return gradient * ((1.0 + (x * SQRT_HALF).apply("erf")) * 0.5 + x * density)
    cubic = activations.GELU_CUBIC
    gate = activations.tanh((x + square * x * cubic) * SQRT_2_OVER_PI)
    slope = (1.0 - gate * gate) * (1.0 + square * (3 * cubic)) * SQRT_2_OVER_PI
    return gradient * ((1.0 + gate + x * slope) * 0.5)


@operator()
def softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    return (scaled > threshold).select(gradient, gradient * activations.sigmoid(scaled))


@operator()
def log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    return gradient * activations.sigmoid(-x)


@operator()
def glu_backward(gradient: Tensor, x: Tensor, axis: int) -> Tensor:
    value, gate = split(x, [x.shape[axis] // 2] * 2, axis)
    gate = stored_on(CPU)(activations.sigmoid(gate))
    return concat([gradient * gate, (1.0 - gate) * gate * gradient * value], axis)


@operator("_softmax_backward_data")
def softmax_backward(gradient: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    """On CUDA another kernel makes the products."""
    products = stored_on(CUDA)(gradient * y).with_rank(1)
    return products - y * products.sum(axis)


@operator("_log_softmax_backward_data")
def log_softmax_backward(gradient: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    return gradient - y.apply("exp") * gradient.with_rank(1).sum(axis)
