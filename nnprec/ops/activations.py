"""Activations and the softmax family, in the forms that careful kernels use unless marked naive."""

import math
from fractions import Fraction

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Axes, Operand, Tensor
from nnprec.ops.elementwise import SQRT_2_OVER_PI, SQRT_HALF, clip

GELU_CUBIC = Fraction("0.044715")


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


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


def tanh(x: Tensor) -> Tensor:
    return x.apply("tanh")


def gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1.0 + (x * SQRT_HALF).apply("erf"))


def gelu_tanh(x: Tensor) -> Tensor:
    inner = (x + x * x * x * GELU_CUBIC) * SQRT_2_OVER_PI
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


def softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    """The stable form first subtracts the largest value, as do those below."""
    powers = (x if naive else x - x.max(axes)).apply("exp")
    traits = Trait.PROBABILITY | (Trait.NAIVE if naive else Trait.NONE)
    return x.builder.mark(powers / powers.sum(axes), traits)


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """A query that may see no key gets zeros.

    One maximum serves both the test and the shift, so masked scores lead only to the exponential.
    """
    largest = scores.max()
    blind = largest.apply("equal", scores.builder.literal(-math.inf))
    powers = (scores - blind.select(0.0, largest)).apply("exp")
    return scores.builder.mark(powers / blind.select(1.0, powers.sum()), Trait.PROBABILITY)


def log_softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    if naive:
        return softmax(x, axes, naive=True).apply("log")
    shifted = x - x.max(axes)
    return shifted - _log_of_sum(shifted, axes)


def logsumexp(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    """The reduced axes stay, with length 1."""
    if naive:
        return x.builder.mark(_log_of_sum(x, axes), Trait.NAIVE)
    largest = x.max(axes)
    return largest + _log_of_sum(x - largest, axes)


def _log_of_sum(x: Tensor, axes: Axes) -> Tensor:
    return x.apply("exp").sum(axes).apply("log")
