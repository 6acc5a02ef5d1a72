"""Normalisations."""

from typing import Any

import numpy as np

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CONTIGUOUS, STRIDED
from nnprec.frontends.torch.operators.devices import stored_on
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Axes, Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops import norms
from nnprec.precision.modes import CPU, CPU_AUTOCAST

Maybe = Tensor | None


@operator("layer_norm", "native_layer_norm")
def layer_norm(x: Tensor, last: Shape, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> Tensor:
    return norms.affine(norms.layer_norm(x, eps, range(-len(last), 0)), weight, bias)


@operator()
def rms_norm(x: Tensor, last: Shape, weight: Maybe, eps: float | None, *, call: Call) -> Tensor:
    """The default eps is that of the type which the kernel computes in."""
    usual = float(np.finfo(np.float64 if call.dtype == np.float64 else np.float32).eps)
    return norms.affine(
        norms.rms_norm(x, usual if eps is None else eps, range(-len(last), 0)), weight
    )


@operator("batch_norm", "_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    from_input: bool,
    _: float,
    eps: float,
    *__: Any,
    layout: str = CONTIGUOUS,
) -> Tensor:
    weight, bias, mean, variance = _by_channel(x, weight, bias, mean, variance)
    if from_input or mean is None or variance is None:
        return _by_own_statistics(x, eps, (0, *range(2, x.ndim)), weight, bias)
    if layout != STRIDED:
        return norms.batch_norm(x, eps, mean, variance, weight, bias)
    store = stored_on(CPU, skip=CPU_AUTOCAST)  # a CPU has no one kernel for such a tensor
    deviation = store(store(variance + x.builder.scalar(eps, "eps")).apply("sqrt"))
    return norms.affine((x - mean) * store(1.0 / deviation), weight, bias)


@operator("_native_batch_norm_legit_no_training")
def stored_batch_norm(x: Tensor, *arguments: Any, layout: str) -> Tensor:
    weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, layout=layout)


@operator("_native_batch_norm_legit.no_stats")
def own_batch_norm(x: Tensor, weight: Maybe, bias: Maybe, *arguments: Any) -> Tensor:
    return batch_norm(x, weight, bias, None, None, *arguments)


@operator()
def instance_norm(x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, _, _, from_input, _, eps, _ = arguments
    if not from_input:
        return batch_norm(x, *arguments)
    return _by_own_statistics(x, eps, range(2, x.ndim), *_by_channel(x, weight, bias))


@operator()
def group_norm(x: Tensor, groups: int, weight: Maybe, bias: Maybe, eps: float, _: bool) -> Tensor:
    y = norms.layer_norm(x.reshape(x.shape[0], groups, -1), eps).reshape(*x.shape)
    return norms.affine(y, *_by_channel(x, weight, bias))


@operator("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, axis: int) -> Tensor:
    """Here the axis -1 means one norm for the whole tensor."""
    kept = None if axis == -1 else axis % direction.ndim
    others = [each for each in range(direction.ndim) if each != kept]
    return direction * (length / (direction * direction).sum(others).apply("sqrt"))


def _by_own_statistics(x: Tensor, eps: float, axes: Axes, weight: Maybe, bias: Maybe) -> Tensor:
    """A CPU stores them in the weight's type, which autocast leaves in float32, or else in x's."""
    store = stored_on(CPU, skip=CPU_AUTOCAST if weight else ())
    return norms.affine(norms.normalized_in_two_kernels(x, eps, axes, store), weight, bias)


def _by_channel(x: Tensor, *tensors: Maybe) -> list[Maybe]:
    return [each and each.reshape(-1, *(1,) * (x.ndim - 2)) for each in tensors]
