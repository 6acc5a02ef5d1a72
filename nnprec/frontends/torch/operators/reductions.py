"""Reductions and running totals, normalisations, and losses."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nnprec.frontends.shared.dtypes import converted
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CONTIGUOUS, STRIDED
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    NARROW_STEPS,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import norms, reductions
from nnprec.ops.activations import relu
from nnprec.ops.elementwise import is_infinite, is_nonzero, nan_as_largest
from nnprec.ops.indexing import gather_elements, per_channel
from nnprec.ops.linear import matmul
from nnprec.ops.reductions import joined_last, nonempty
from nnprec.precision.modes import CPU, CPU_AUTOCAST, CUDA, on

Axes = Sequence[int] | int | None  # None, like an empty list, means all
_RUN = 64  # factors: each is a step of the graph

_Maybe = Tensor | None

_NONE, _MEAN = 0, 1  # PyTorch's reductions. The third is the sum.


@operator("sum", "prims::sum")
def total(x: Tensor, axes: Axes = None, *_: Any, call: Call) -> Tensor:
    return reductions.total(_terms(converted(x, call.dtype), axes))


@operator()
def mean(x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return nonempty(_terms(x.to_float(), axes), math.nan).mean()


@operator("prod", "prims::prod")
def prod(x: Tensor, axes: Axes = None, *_: Any, call: Call) -> Tensor:
    """A CPU multiplies along the last axis in many lanes at once, and along others in sequence."""
    kernel_has(x, NARROW_STEPS, CPU)
    in_lanes = not isinstance(axes, int) or axes in (-1, x.ndim - 1)
    return reductions.product(_terms(converted(x, call.dtype), axes), 2 if in_lanes else _RUN)


@operator("amax", "max.default")
def amax(x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return _terms(x, axes).max()


@operator("amin", "min.default")
def amin(x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return -amax(-x, axes)


@operator()
def argmax(x: Tensor, axis: int | None, *_: Any) -> Tensor:
    """NaN counts as the largest."""
    return reductions.argmax(nan_as_largest(_terms(x, axis)), -1)


@operator()
def argmin(x: Tensor, axis: int | None, *_: Any) -> Tensor:
    return argmax(-x, axis)


@operator("max.dim")
def max_with_index(x: Tensor, axis: int, _: bool) -> list[Tensor]:
    return [amax(x, axis), argmax(x, axis)]


@operator("min.dim")
def min_with_index(x: Tensor, axis: int, _: bool) -> list[Tensor]:
    return [amin(x, axis), argmin(x, axis)]


@operator("any")
def some(x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    """Here an empty list means no axis."""
    return is_nonzero(x) if axes == () else nonempty(_terms(is_nonzero(x), axes), 0).max()


@operator("all")
def every(x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return 1 - some(x.apply("equal", 0), axes)


@operator()
def logsumexp(x: Tensor, axes: Axes, _: bool) -> Tensor:
    """PyTorch has no kernel for it, and stores each step."""
    x = nonempty(_terms(x.to_float(), axes), -math.inf)
    store = partial(x.builder.cast, role=Role.RESULT)
    largest = x.max()
    largest = is_infinite(largest).select(0.0, largest)
    powers = store(store(x - largest).apply("exp"))
    return store(store(powers.sum()).apply("log")) + largest


@operator("var.correction")
def var(x: Tensor, axes: Axes, *, correction: float | None = None) -> Tensor:
    x = nonempty(_terms(x, axes), math.nan)
    centred = x - x.mean()
    freedom = x.shape[-1] - (1 if correction is None else correction)
    return (centred * centred).sum() / float(max(freedom, 0))


@operator("std.correction")
def std(x: Tensor, axes: Axes, *, correction: float | None = None) -> Tensor:
    return var(x, axes, correction=correction).apply("sqrt")


@operator("var_mean.correction")
def var_mean(x: Tensor, axes: Axes, *, correction: float | None = None) -> list[Tensor]:
    return [var(x, axes, correction=correction), mean(x, axes)]


@operator("std_mean.correction")
def std_mean(x: Tensor, axes: Axes, *, correction: float | None = None) -> list[Tensor]:
    return [std(x, axes, correction=correction), mean(x, axes)]


@operator("linalg_vector_norm", "norm")
def vector_norm(x: Tensor, order: float | None, axes: Axes = None, *_: Any) -> Tensor:
    return reductions.vector_norm(nonempty(_terms(x, axes), 0), 2 if order is None else order)


@operator("_cdist_forward")
def cdist(a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    """Past 25 rows PyTorch expands |a - b|^2 into one matrix product, which cancels."""
    by_product = mode == 1 or (not mode and max(a.shape[-2], b.shape[-2]) > 25)
    if order == 2 and by_product:
        ones = (x.builder.literal(1.0).broadcast_to((*x.shape[:-1], 1)) for x in (a, b))
        left = concat([a * -2, (a * a).sum(), next(ones)], -1)
        right = concat([b, next(ones), (b * b).sum()], -1)
        return relu(matmul(left, right.mT)).apply("sqrt")
    a, b = a.reshape(*a.shape[:-1], 1, a.shape[-1]), b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
    return vector_norm(a - b, order, -1)


@operator()
def cumsum(x: Tensor, axis: int, *, call: Call) -> Tensor:
    """CUDA keeps the totals in the tensor's own type, and scans the last axis as a tree."""
    x = converted(x, call.dtype).with_rank(1)
    order = "pairwise" if axis % x.ndim == x.ndim - 1 else "sequential"
    kernel_has(x, KernelArithmetic(sums="storage", order=order), CUDA)
    kernel_has(x, KernelArithmetic(sums="float64"), *on(CPU, "float32"))
    return x.moveaxis(axis, -1).cumsum().moveaxis(-1, axis)


@operator()
def cumprod(x: Tensor, axis: int, *, call: Call) -> Tensor:
    x = converted(x, call.dtype).with_rank(1).moveaxis(axis, -1)
    kernel_has(x, NARROW_STEPS, CUDA)
    kernel_has(x, KernelArithmetic(steps="float64"), *on(CPU, "float32"))
    return reductions.running_products(x).moveaxis(-1, axis)


def _terms(x: Tensor, axes: Axes) -> Tensor:
    x = x.with_rank(1)
    return joined_last(x, [axes] if isinstance(axes, int) else axes or range(x.ndim))


# Normalisations


@operator("layer_norm", "native_layer_norm")
def layer_norm(x: Tensor, last: Shape, weight: _Maybe, bias: _Maybe, eps: float, *_: Any) -> Tensor:
    return norms.affine(norms.layer_norm(x, eps, range(-len(last), 0)), weight, bias)


@operator()
def rms_norm(x: Tensor, last: Shape, weight: _Maybe, eps: float | None, *, call: Call) -> Tensor:
    """The default eps is that of the type which the kernel computes in."""
    usual = float(np.finfo(np.float64 if call.dtype == np.float64 else np.float32).eps)
    return norms.affine(
        norms.rms_norm(x, usual if eps is None else eps, range(-len(last), 0)), weight
    )


@operator("batch_norm", "_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    mean: _Maybe,
    variance: _Maybe,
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
def own_batch_norm(x: Tensor, weight: _Maybe, bias: _Maybe, *arguments: Any) -> Tensor:
    return batch_norm(x, weight, bias, None, None, *arguments)


@operator()
def instance_norm(x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, _, _, from_input, _, eps, _ = arguments
    if not from_input:
        return batch_norm(x, *arguments)
    return _by_own_statistics(x, eps, range(2, x.ndim), *_by_channel(x, weight, bias))


@operator()
def group_norm(x: Tensor, groups: int, weight: _Maybe, bias: _Maybe, eps: float, _: bool) -> Tensor:
    y = norms.layer_norm(x.reshape(x.shape[0], groups, -1), eps).reshape(*x.shape)
    return norms.affine(y, *_by_channel(x, weight, bias))


@operator("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, axis: int) -> Tensor:
    """Here the axis -1 means one norm for the whole tensor."""
    kept = None if axis == -1 else axis % direction.ndim
    others = [each for each in range(direction.ndim) if each != kept]
    return direction * (length / reductions.vector_norm(direction, 2, others))


def _by_own_statistics(
    x: Tensor, eps: float, axes: Sequence[int], weight: _Maybe, bias: _Maybe
) -> Tensor:
    """A CPU stores them in the weight's type, which autocast leaves in float32, or else in x's."""
    store = stored_on(CPU, skip=CPU_AUTOCAST if weight else ())
    return norms.affine(norms.normalized_in_two_kernels(x, eps, axes, store), weight, bias)


def _by_channel(x: Tensor, *tensors: _Maybe) -> list[_Maybe]:
    return [None if each is None else per_channel(x, each) for each in tensors]


# Losses whose kernels round otherwise than their decompositions do


@operator()
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    kernel_has(x, NARROW_STEPS, *BOTH)
    error = x - target
    return _reduced(error * error, reduction)


@operator()
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "float16"))
    size = abs(x - target)
    losses = (size < beta).select(0.5 * size * size / beta, size - beta / 2) if beta else size
    return _reduced(losses, reduction)


@operator()
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "bfloat16"))
    size = abs(x - target)
    return _reduced((size < delta).select(0.5 * size * size, delta * (size - delta / 2)), reduction)


@operator("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    """A CPU adds the losses in a tree, in their own type."""
    kernel_has(x, KernelArithmetic(sums="storage", order="pairwise"), CPU)
    x = x.with_rank(2)
    target = target.reshape(x.shape[0], 1, *x.shape[2:])
    skipped = target.apply("equal", ignored)
    labels = skipped.select(0, target)
    weights = weight.take(labels) if weight else x.builder.literal(1, integer=True)
    losses = -gather_elements(x, labels, 1)
    losses = skipped.select(0.0, losses * weights if weight else losses)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    return _total(losses) / _total(skipped.select(0, weights))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    if reduction != _MEAN:
        return _total(losses)
    count = losses.builder.literal(losses.node.size, integer=True)  # too large for float16, often
    return _total(losses) / count


def _total(x: Tensor) -> Tensor:
    return reductions.total(x.reshape(x.node.size))
