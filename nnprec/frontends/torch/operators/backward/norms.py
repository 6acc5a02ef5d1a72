"""Backward kernels of normalisations. Each gives the gradients of x, the weight and the bias."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nnprec.frontends.torch.kernels import STRIDED
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    as_saved,
    in_registers,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import norms
from nnprec.ops.indexing import per_channel
from nnprec.precision.modes import CPU

_Maybe = Tensor | None
_Modes = frozenset[str]


@operator()
def native_layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    last: Shape,
    mean: Tensor,
    inverse: Tensor,
    weight: _Maybe,
    *_: Any,
    mixed: _Modes,
) -> list[Tensor]:
    """On a CPU each thread adds its rows' parts of the weights' gradients in the input's type."""
    shape, rows = x.shape, mean.node.size
    run = -(-rows // torch.get_num_threads())
    kernel_has(x, KernelArithmetic(sums="storage", order=f"blocked:{run}"), CPU)
    gradient, x = (each.reshape(rows, math.prod(last)) for each in (gradient, x))
    mean, inverse = (as_saved(each).reshape(rows, 1) for each in (mean, inverse))
    normalized, scaled = (x - mean) * inverse, norms.affine(gradient, weight and weight.reshape(-1))
    with in_registers(x):
        of_x = norms.through_statistics(scaled, normalized, -1) * inverse
    return [of_x.reshape(*shape), *_of_affine(gradient, normalized, [0], last, mixed)]


@operator()
def native_group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: _Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    *_: Any,
    mixed: _Modes,
) -> list[Tensor]:
    shape = x.shape
    gradient, x = (each.reshape(batch, groups, channels // groups, area) for each in (gradient, x))
    mean, inverse = (as_saved(each).reshape(batch, groups, 1, 1) for each in (mean, inverse))
    normalized = (x - mean) * inverse
    scaled = norms.affine(gradient, weight and weight.reshape(groups, -1, 1))
    of_x = norms.through_statistics(scaled, normalized, (2, 3)) * inverse
    return [of_x.reshape(*shape), *_of_affine(gradient, normalized, (0, 3), (channels,), mixed)]


@operator()
def native_batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: _Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    saved_mean: Tensor,
    saved_inverse: Tensor,
    training: bool,
    eps: float,
    *_: Any,
    layout: str,
    mixed: _Modes,
) -> list[Tensor]:
    """A CPU has no one kernel for a strided gradient, and stores the steps."""
    if training:
        mean, inverse = as_saved(saved_mean), as_saved(saved_inverse)
    else:
        mean, inverse = running_mean, norms.inverse_deviation(running_variance, eps)
    normalized, axes = (x - per_channel(x, mean)) * per_channel(x, inverse), (0, *range(2, x.ndim))
    of_x = norms.through_statistics(gradient, normalized, axes) if training else gradient
    if layout == STRIDED:
        step = stored_on(CPU, skip=mixed)
        of_x = step(of_x) * per_channel(x, inverse)
        of_x = of_x if weight is None else step(of_x) * per_channel(x, weight)
    else:
        of_x = of_x * per_channel(x, norms.affine(inverse, weight))
    return [of_x, *_of_affine(gradient, normalized, axes, x.shape[1:2], mixed)]


@operator("_weight_norm_interface_backward")
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, sizes: Tensor, axis: int
) -> list[Tensor]:
    """Of the direction and of the length."""
    others = [each for each in range(direction.ndim) if each != axis % direction.ndim]
    sizes = as_saved(sizes)
    of_length = (gradient * direction).sum(others) / sizes
    return [(gradient - direction * (of_length / sizes)) * (length / sizes), of_length]


def _of_affine(
    gradient: Tensor, normalized: Tensor, axes: Sequence[int], shape: Shape, mixed: _Modes
) -> list[Tensor]:
    """They have the weights' type."""
    store = stored_on(*BOTH, skip=mixed)
    return [store(terms.sum(axes).reshape(*shape)) for terms in (gradient * normalized, gradient)]
