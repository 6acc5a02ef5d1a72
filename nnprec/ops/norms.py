"""Normalisations. `affine` adds the learned scale and shift to those that lack them."""

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Axes, Tensor
from nnprec.ops.elementwise import plus
from nnprec.ops.reductions import vector_norm


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    return plus(x if weight is None else x * weight, bias)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x less the mean, and the variance."""
    mean = x.mean(axes)
    centred = x - mean
    return mean, centred, (centred * centred).mean(axes)


def inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return 1.0 / _deviation(variance, eps)


def layer_norm(x: Tensor, eps: float, axes: Axes = -1, *, one_pass: bool = False) -> Tensor:
    if one_pass:
        mean = x.mean(axes)
        centred = x - mean
        variance = x.builder.mark((x * x).mean(axes) - mean * mean, Trait.ONE_PASS)
    else:
        _, centred, variance = moments(x, axes)
    return centred / _deviation(variance, eps)


def through_statistics(gradient: Tensor, normalized: Tensor, axes: Axes) -> Tensor:
    """The gradient of x times its deviation, given that of the normalised x."""
    return gradient - gradient.mean(axes) - normalized * (gradient * normalized).mean(axes)


def rms_norm(x: Tensor, eps: float, axes: Axes = -1) -> Tensor:
    return x / _deviation((x * x).mean(axes), eps)


def batch_norm(
    x: Tensor,
    eps: float,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """At inference, with stored tensors that are shaped to broadcast against x.

    CPU kernels compute x a + b, which loses to a large mean what (x - mean) a + bias would keep.
    """
    gain = affine(inverse_deviation(variance, eps), weight)
    return x * gain + affine(-mean, gain, bias)


def standardize(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Subtracts and then divides, as scikit-learn and torchvision do."""
    return (x - mean) / std


def l2_normalize(x: Tensor, eps: float, axes: Axes = -1) -> Tensor:
    return x / vector_norm(x, 2, axes).apply("maximum", x.builder.scalar(eps, "eps"))


def _deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + variance.builder.scalar(eps, "eps")).apply("sqrt")
