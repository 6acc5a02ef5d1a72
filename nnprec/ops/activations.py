"""Elementwise activations, in the forms that careful kernels use unless marked naive."""

from fractions import Fraction

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Operand, Tensor
from nnprec.ops.arithmetic import clip
from nnprec.ops.constants import SQRT_2_OVER_PI, SQRT_HALF


def relu(x: Tensor) -> Tensor:
    return x.apply("maximum", 0.0)


def leaky_relu(x: Tensor, slope: Operand = 0.01) -> Tensor:
    return (x > 0.0).select(x, x * slope)


def elu(x: Tensor, alpha: float = 1.0, width: float = 1.0) -> Tensor:
    """alpha (exp(x / width) - 1) below 0. CELU's width is its alpha."""
    positive = x > 0.0
    below = positive.select(0.0, x)  # the branch that is not taken must not overflow
    y = positive.select(x, (below if width == 1 else below / width).apply("expm1") * alpha)
    return x.builder.mark(y, Trait.VIA_ONE)


def sigmoid(x: Tensor) -> Tensor:
    negative = x < 0.0
    decay = negative.select(x, -x).apply("exp")
    y = negative.select(decay, 1.0) / (1.0 + decay)
    return x.builder.mark(y, Trait.PROBABILITY | Trait.VIA_ONE)


def hard_sigmoid(x: Tensor, slope: Operand = Fraction(1, 6), offset: float = 0.5) -> Tensor:
    return clip(x * slope + offset, 0.0, 1.0)


def tanh(x: Tensor) -> Tensor:
    return x.apply("tanh")


def gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1.0 + (x * SQRT_HALF).apply("erf"))


def gelu_tanh(x: Tensor) -> Tensor:
    inner = (x + x * x * x * Fraction("0.044715")) * SQRT_2_OVER_PI
    return x * 0.5 * (1.0 + tanh(inner))


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Tensor, *, naive: bool = False) -> Tensor:
    if naive:
        return x.builder.mark((1.0 + x.apply("exp")).apply("log"), Trait.NAIVE | Trait.VIA_ONE)
    positive = x > 0.0
    y = positive.select(x, 0.0) + positive.select(-x, x).apply("exp").apply("log1p")
    return x.builder.mark(y, Trait.VIA_ONE)


def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))
