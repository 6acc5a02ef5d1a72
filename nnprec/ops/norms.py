"""Normalisations. `affine` adds the learned scale and shift to those that lack them."""

from collections.abc import Callable

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Axes, Tensor


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def layer_norm(x: Tensor, eps: float, axes: Axes = -1, *, one_pass: bool = False) -> Tensor:
    mean = x.mean(axes)
    centred = x - mean
    if one_pass:
        variance = x.builder.mark((x * x).mean(axes) - mean * mean, Trait.ONE_PASS)
    else:
        variance = (centred * centred).mean(axes)
    return centred / _deviation(variance, eps)


def normalized_in_two_kernels(
    x: Tensor, eps: float, axes: Axes, store: Callable[[Tensor], Tensor]
) -> Tensor:
    """As `layer_norm`, where one kernel stores the statistics for another."""
    mean = x.mean(axes)
    centred = x - mean
    inverse = 1.0 / _deviation((centred * centred).mean(axes), eps)
    return (x - store(mean)) * store(inverse)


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
    gain = affine(1.0 / _deviation(variance, eps), weight)
    return x * gain + affine(-mean, gain, bias)


def standardize(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Subtracts and then divides, as scikit-learn and torchvision do."""
    return (x - mean) / std


def l2_normalize(x: Tensor, eps: float, axes: Axes = -1) -> Tensor:
    norm = (x * x).sum(axes).apply("sqrt")
    return x / norm.apply("maximum", x.builder.scalar(eps, "eps"))


def _deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + variance.builder.scalar(eps, "eps")).apply("sqrt")
