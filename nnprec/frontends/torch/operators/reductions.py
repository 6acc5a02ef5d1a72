"""Reductions and running totals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from nnprec.frontends.shared.dtypes import converted
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import (
    NARROW_STEPS,
    kernel_has,
    operator,
)
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import reductions
from nnprec.ops.activations import relu
from nnprec.ops.elementwise import is_infinite, is_nonzero, nan_as_largest
from nnprec.ops.linear import matmul
from nnprec.ops.reductions import joined_last, nonempty
from nnprec.precision.modes import CPU, CUDA, on

Axes = Sequence[int] | int | None  # None, like an empty list, means all
_RUN = 64  # factors: each is a step of the graph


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
