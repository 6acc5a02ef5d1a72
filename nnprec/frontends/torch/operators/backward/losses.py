"""Backward kernels of losses and distances."""

import math
from fractions import Fraction

import numpy as np

from nnprec.frontends.torch.operators.losses import MEAN, NONE
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    NARROW_NUMBERS,
    NARROW_STEPS,
    kernel_has,
    operator,
)
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.elementwise import at_least, clip, sign
from nnprec.ops.indexing import gather_elements, indices, on_axis, positions
from nnprec.ops.norms import affine
from nnprec.precision.modes import CPU, CUDA, on

_EPS = float(np.float32(1e-12))


@operator("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    kernel_has(x, NARROW_STEPS, *BOTH)
    x = x.with_rank(2)
    target = target.reshape(x.shape[0], 1, *x.shape[2:])
    skipped = target.apply("equal", ignored)
    if reduction == NONE:
        gradient = gradient.reshape(*target.shape)
    slopes = -(gradient / total_weight if reduction == MEAN else gradient)
    if weight:
        slopes = slopes * weight.take(skipped.select(0, target))
    classes = on_axis(x, 1, indices(x, positions(x.shape[1])))
    return skipped.select(-1, target).apply("equal", classes).select(slopes, 0.0)


@operator()
def mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """2 / n is rounded to the tensor's type, in which it may be subnormal."""
    kernel_has(x, NARROW_STEPS, *BOTH)
    return (x - target) * (2 * _share(x, reduction)) * gradient


@operator()
def smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "float16"))
    kernel_has(x, NARROW_NUMBERS, *on(CPU, "bfloat16"))
    error = x - target
    slope = at_least(abs(error), beta).select(sign(error), error / beta) if beta else sign(error)
    return slope * _share(x, reduction) * gradient


@operator()
def binary_cross_entropy_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """Its eps is 0 in float16."""
    kernel_has(x, NARROW_STEPS, *BOTH)
    variance = ((1.0 - x) * x).apply("maximum", x.builder.scalar(_EPS, "eps"))
    slopes = affine(gradient * (x - target) / variance, weight)
    return slopes / x.builder.literal(x.node.size, integer=True) if reduction == MEAN else slopes


@operator()
def huber_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    kernel_has(x, NARROW_STEPS, *BOTH)
    return clip(x - target, -delta, delta) * _share(x, reduction) * gradient


@operator()
def multi_margin_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    power: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    x, target = x.with_rank(2), target.reshape(-1, 1)
    is_target = target.apply("equal", indices(x, positions(x.shape[1])))
    excess = is_target.select(0.0, margin - gather_elements(x, target, 1) + x)
    slopes = (excess > 0.0).select(1.0 if power == 1 else excess * 2.0, 0.0)
    slopes = affine(slopes, weight and weight.take(target))
    return is_target.select(-slopes.sum(), slopes) * _by_row(gradient, x, reduction)


@operator()
def multilabel_margin_loss_backward(
    gradient: Tensor, x: Tensor, targets: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """A row's targets end at the first -1."""
    x, targets, is_target = (each.with_rank(2) for each in (x, targets, is_target))
    (rows, classes), counted = x.shape, (targets < 0).cumsum().apply("equal", 0)
    named = counted.select(targets, -1).reshape(rows, classes, 1)
    times = named.apply("equal", indices(x, positions(classes))).sum(1).mT
    too_close = 1.0 - x.reshape(rows, classes, 1) + x.reshape(rows, 1, classes) > 0.0
    pairs = too_close * times * is_target.apply("equal", 0).reshape(rows, 1, classes)
    pulls = pairs.sum(1, keepdims=False) - pairs.sum(2, keepdims=False)
    return pulls * _by_row(gradient, x, reduction)


def _by_row(gradient: Tensor, x: Tensor, reduction: int) -> Tensor:
    """A margin loss takes each row's mean over the classes."""
    return gradient.reshape(-1, 1) * Fraction(1, x.node.size if reduction == MEAN else x.shape[1])


@operator("_cdist_backward")
def cdist_backward(
    gradient: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor, *, shape: Shape
) -> Tensor:
    """Of a. Points that coincide pull nothing."""
    if not distances.node.size:
        return a.builder.literal(0.0).broadcast_to(shape)
    gaps = a.reshape(*a.shape[:-1], 1, a.shape[-1]) - b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
    gradient, distances = (x.reshape(*x.shape, 1) for x in (gradient, distances))
    coincide = gaps.apply("equal", 0)
    ratios = coincide.select(1.0, abs(gaps)) / coincide.select(1.0, distances)
    if order in (0, 1, math.inf):
        slopes = abs(gaps).apply("equal", distances) if order > 1 else indices(a, int(order))
    else:
        slopes = ratios if order == 2 else ratios.apply("pow", order - 1)
    if 1 < order < math.inf:
        gradient = distances.apply("equal", 0).select(0.0, gradient)  # even if it is infinite
    return (gradient * sign(gaps) * slopes).sum(-2, keepdims=False)


def _share(x: Tensor, reduction: int) -> Fraction:
    """Of one element in the loss."""
    return Fraction(1, x.node.size if reduction == MEAN else 1)
