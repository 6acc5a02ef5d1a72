"""Convolution, pooling and sampling. Their inputs may lack the batch axis."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.devices import (
    BOTH,
    IN_SEQUENCE,
    NARROW_STEPS,
    NARROW_SUMS,
    TF32_PRODUCTS,
    cpu_without_onednn,
    kernel_has,
    stored_on,
)
from nnprec.frontends.torch.operators.reductions import argmax
from nnprec.frontends.torch.operators.registry import for_each_axis, operator
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import grids, pooling
from nnprec.ops.convolution import conv, conv_transpose
from nnprec.ops.indexing import along, gather_elements
from nnprec.ops.positions import positions
from nnprec.ops.windows import Pads, gathered_sums, overlapped
from nnprec.precision.modes import CPU, CUDA, WITH_TF32, on

Sizes = Sequence[int] | int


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
    if isinstance(padding, str):
        spans = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilations, strict=True)]
        pads = [(span // 2, span - span // 2) for span in spans]
    else:
        amounts = (for_each_axis(each, len(kernel)) for each in (padding, output_padding))
        pads = [(n, n - extra * transposed) for n, extra in zip(*amounts, strict=True)]
    x = x.with_rank(weight.ndim)
    # cuDNN takes all but depthwise convolutions, and leaves the bias to another kernel.
    if transposed or not 1 < groups == x.shape[1]:
        kernel_has(x, KernelArithmetic(bias_apart=True), CUDA)
        kernel_has(x, TF32_PRODUCTS, *on(WITH_TF32, "float32"))
    function = conv
    if transposed:  # without oneDNN, a CPU stores the patches and adds them in the output
        plain = cpu_without_onednn()
        kernel_has(x, NARROW_SUMS, *plain)
        function = partial(conv_transpose, stores=(stored_on(*plain), stored_on(CUDA)))
    return function(x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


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
        steps, uncovered = divmod(length + 2 * n - (k - 1) * d - 1, s)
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
    return grids.grid_sample(x, grid, modes[mode], paddings[padding], corners=corners)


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
    y = pooling.max_pool(x, *geometry, dilations=dilations, ceil_mode=ceil_mode)
    if call.outputs == 1:
        return [y]
    values, places = (
        pooling.pool_windows(each, *geometry, dilations, ceil_mode, -math.inf)
        for each in (x, call.indices(positions(*x.shape[2:])).broadcast_to(x.shape))
    )
    values, places = (each.reshape(*each.shape[:-rank], -1) for each in (values, places))
    index = gather_elements(places, argmax(values, -1), -1)
    return [y, index.moveaxis(-2, 1)]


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
    if divisor is None:
        return pooling.average_pool(
            x, *geometry, ceil_mode=ceil_mode, count_include_pad=count_include_pad
        )
    windows = pooling.pool_windows(x, *geometry, None, ceil_mode, 0.0)
    return windows.sum(range(-rank, 0), keepdims=False).moveaxis(-1, 1) / divisor


def _adaptive_average_pool(rank: int, x: Tensor, _: Sizes, *, shape: Shape) -> Tensor:
    """For a single cell PyTorch takes a mean. Otherwise a CPU sums a volume in its own type."""
    if math.prod(shape[-rank:]) == 1:
        return x.mean(range(-rank, 0))
    kernel_has(x, IN_SEQUENCE, CUDA)
    kernel_has(x, NARROW_SUMS if rank == 3 else IN_SEQUENCE, CPU)
    sources, counts = [], []
    for length, cells in zip(x.shape[-rank:], shape[-rank:], strict=True):
        starts, stops = np.array([(part.start, part.stop) for part in _cells(length, cells)]).T
        rows = starts[:, None] + positions(max(stops - starts))
        sources.append(np.where(rows < stops[:, None], rows, -1))
        counts.append(stops - starts)
    return pooling.divided(gathered_sums(x, sources), reduce(np.multiply.outer, counts))


def _adaptive_max_pool(rank: int, x: Tensor, _: Sizes, *, shape: Shape) -> Tensor:
    for axis in range(x.ndim - rank, x.ndim):
        length, cells = x.shape[axis], shape[axis]
        if length % cells == 0:
            x = x.reshape(*x.shape[:axis], cells, -1, *x.shape[axis + 1 :])
            x = x.max(axis + 1, keepdims=False)
        else:
            x = concat([along(x, axis, span).max(axis) for span in _cells(length, cells)], axis)
    return x


def _cells(length: int, cells: int) -> list[slice]:
    """Cell i of n covers the positions from floor(i length / n) to ceil((i + 1) length / n)."""
    return [slice(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]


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
