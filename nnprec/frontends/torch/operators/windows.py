"""Convolution, pooling, sampling and resizing. Their inputs may lack the batch axis."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CHANNELS_LAST
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    IN_SEQUENCE,
    NARROW_STEPS,
    NARROW_SUMS,
    TF32_PRODUCTS,
    cpu_without_onednn,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import resampling
from nnprec.ops.indexing import Pads, positions
from nnprec.ops.resampling import resample
from nnprec.ops.windows import (
    adaptive_average_pool,
    adaptive_max_pool,
    adaptive_max_pool_positions,
    average_pool,
    conv,
    conv_transpose,
    halves,
    max_pool,
    max_pool_positions,
    overlapped,
    same_padding,
    span_of,
)
from nnprec.precision.modes import CPU, CUDA, WITH_TF32, on

Sizes = Sequence[int] | int

_SMALL_IMAGE = 128  # its height plus its width


@operator("convolution", "_convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *_: Any,
) -> Tensor:
    kernel = weight.shape[2:]
    strides, dilations = (for_each_axis(each, len(kernel)) for each in (stride, dilation))
    x = x.with_rank(weight.ndim)
    if padding == "same":
        pads = [*map(halves, same_padding(x.shape[2:], kernel, strides, dilations))]
    else:
        amounts = for_each_axis(0 if isinstance(padding, str) else padding, len(kernel))  # "valid"
        extras = for_each_axis(output_padding if transposed else 0, len(kernel))
        pads = [(n, n - extra) for n, extra in zip(amounts, extras, strict=True)]
    if in_cudnn(x, transposed, groups):  # which leaves the bias to another kernel
        kernel_has(x, KernelArithmetic(bias_apart=True), CUDA)
        kernel_has(x, TF32_PRODUCTS, *on(WITH_TF32, "float32"))
    function = conv
    if transposed:  # without oneDNN, a CPU stores the patches and adds them in the output
        plain = cpu_without_onednn()
        kernel_has(x, NARROW_SUMS, *plain)
        function = partial(conv_transpose, stores=(stored_on(*plain), stored_on(CUDA)))
    return function(x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


def in_cudnn(x: Tensor, transposed: bool, groups: int) -> bool:
    """It takes all but depthwise convolutions."""
    return transposed or not 1 < groups == x.shape[1]


@operator("conv1d", "conv2d", "conv3d")
def forward(*arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@operator("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed(*arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


@operator()
def col2im(
    x: Tensor, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    """What `fold` runs."""
    x, (kernel, strides, pads) = x.with_rank(3), _geometry(2, kernel, stride, padding)
    dilations, counts, edges = for_each_axis(dilation, 2), [], []
    for length, k, s, (n, _), d in zip(
        for_each_axis(size, 2), kernel, strides, pads, dilations, strict=True
    ):
        steps, uncovered = divmod(length + 2 * n - span_of(k, d), s)
        counts.append(steps + 1)
        edges.append((n, n - uncovered))
    kernel_has(x, NARROW_SUMS, CPU)
    kernel_has(x, IN_SEQUENCE, CUDA)
    patches = x.mT.reshape(x.shape[0], *counts, -1, *kernel)
    return overlapped(patches, strides, edges, dilations).moveaxis(-1, 1)


@operator("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """A CPU finds the points in the tensor's own type, in which 63.3 may be 63.25."""
    kernel_has(x, NARROW_STEPS, CPU)
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return resampling.grid_sample(x, grid, modes[mode], paddings[padding], corners=corners)


def _max_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    *,
    call: Call,
) -> list[Tensor]:
    x, geometry = x.with_rank(rank + 2), _geometry(rank, kernel, stride, padding)
    dilations = for_each_axis(dilation, rank)
    y = max_pool(x, *geometry, dilations=dilations, ceil_mode=ceil_mode)
    if call.outputs == 1:
        return [y]
    return [y, max_pool_positions(x, *geometry, dilations=dilations, ceil_mode=ceil_mode)]


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    x, geometry = x.with_rank(rank + 2), _geometry(rank, kernel, stride, padding)
    kernel_has(x, IN_SEQUENCE, *BOTH)
    return average_pool(
        x, *geometry, ceil_mode=ceil_mode, count_include_pad=count_include_pad, divisor=divisor
    )


def _adaptive_average_pool(rank: int, x: Tensor, _: Sizes, *, shape: Shape) -> Tensor:
    """For a single cell PyTorch takes a mean. Otherwise a CPU sums a volume in its own type."""
    if math.prod(shape[-rank:]) == 1:
        return x.mean(range(-rank, 0))
    kernel_has(x, IN_SEQUENCE, CUDA)
    kernel_has(x, NARROW_SUMS if rank == 3 else IN_SEQUENCE, CPU)
    return adaptive_average_pool(x, shape[-rank:])


def _adaptive_max_pool(rank: int, x: Tensor, _: Sizes, *, shape: Shape) -> list[Tensor]:
    return [adaptive_max_pool(x, shape[-rank:]), adaptive_max_pool_positions(x, shape[-rank:])]


def for_each_axis(values: Sequence[int] | int, count: int) -> tuple[int, ...]:
    """One size may stand for those of all the spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values


def _geometry(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes) -> tuple[Shape, Shape, Pads]:
    pads = [(n, n) for n in for_each_axis(padding, rank)]
    return for_each_axis(kernel, rank), for_each_axis(stride or kernel, rank), pads


for _rank in (1, 2, 3):
    operator(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    operator(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    operator(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(
        partial(_adaptive_average_pool, _rank)
    )
    operator(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))


# Resizing, one axis after another. Kernels place the points in floating point, as here.


def _nearest(kernel: str, x: Tensor, _: Any, *scales: Any, shape: Shape, call: Call) -> Tensor:
    """PyTorch's kernel says which position each new one copies."""
    for axis, scale in _by_axis(x, scales):
        line = torch.arange(x.shape[axis], dtype=torch.float32).reshape(1, 1, -1)
        sources = getattr(torch.ops.aten, kernel)(line, [shape[axis]], scale)
        x = x.take(call.indices(sources.numpy().ravel()), axis)
    return x


def _blended(
    cubic: float | None,
    antialias: bool,
    x: Tensor,
    _: Any,
    align_corners: bool,
    *scales: Any,
    shape: Shape,
    layout: str | None,
    call: Call,
) -> Tensor:
    """With no `layout` the weights are never stored."""
    if x.integer:
        raise ValueError("it is supported only on floating-point values")
    # A CPU has a table of weights in the tensor's type, unless it works on all channels at once.
    small = x.ndim == 4 and sum(shape[2:]) <= _SMALL_IMAGE
    at_once = cubic is None and (small or (layout == CHANNELS_LAST and x.shape[1] > 3))
    store = stored_on() if at_once or not layout else stored_on(CPU)
    for axis, scale in _by_axis(x, scales):
        old, new = x.shape[axis], shape[axis]
        if old == new and (cubic is None or not scale or antialias):
            continue
        if align_corners:
            step = Fraction(old - 1, new - 1) if new > 1 else Fraction(0)
        else:
            step = 1 / Fraction(scale) if scale else Fraction(old, new)
        at, stride = call.builder.literal(positions(new)), call.builder.scalar(step)
        at = at * stride if align_corners and not antialias else (at + 0.5) * stride - 0.5
        shrink = (1 / step, 1.0 / stride) if antialias and step > 1 else None
        x = resample(x, axis, at, cubic, shrink, inside=antialias, store=store)
    return x


def _by_axis(x: Tensor, scales: Sequence[Any]) -> list[tuple[int, float | None]]:
    """The scales come as one list, or as an argument each."""
    if isinstance(scales[0], tuple):
        scales = scales[0]
    return [*enumerate(scales if any(scales) else [None] * (x.ndim - 2), 2)]


for _stem in ("upsample_nearest", "_upsample_nearest_exact"):
    operator(f"{_stem}1d", f"{_stem}2d", f"{_stem}3d")(partial(_nearest, f"{_stem}1d"))
operator("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    partial(_blended, None, False)
)
operator("upsample_bicubic2d")(partial(_blended, -0.75, False))
operator("_upsample_bilinear2d_aa")(partial(_blended, None, True))
operator("_upsample_bicubic2d_aa")(partial(_blended, -0.5, True))
