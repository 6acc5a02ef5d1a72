"""Convolution and pooling. Their inputs may lack the batch axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.reductions import argmax
from nnprec.frontends.torch.operators.registry import for_each_axis, operator
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Shape
from nnprec.ops import pooling
from nnprec.ops.convolution import conv, conv_transpose
from nnprec.ops.indexing import along, gather_elements
from nnprec.ops.positions import positions
from nnprec.ops.windows import Pads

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
    function, x = conv_transpose if transposed else conv, x.with_rank(weight.ndim)
    return function(x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


@operator("conv1d", "conv2d", "conv3d")
def forward(*arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@operator("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed(*arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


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
    if divisor is None:
        return pooling.average_pool(
            x, *geometry, ceil_mode=ceil_mode, count_include_pad=count_include_pad
        )
    windows = pooling.pool_windows(x, *geometry, None, ceil_mode, 0.0)
    return windows.sum(range(-rank, 0), keepdims=False).moveaxis(-1, 1) / divisor


def _adaptive_pool(
    rank: int, reduce: Callable[[Tensor, int], Tensor], x: Tensor, _: Sizes, *, shape: Shape
) -> Tensor:
    """Cell i of n covers the positions from floor(i length / n) to ceil((i + 1) length / n)."""
    for axis in range(x.ndim - rank, x.ndim):
        length, cells = x.shape[axis], shape[axis]
        if length % cells == 0:
            x = reduce(x.reshape(*x.shape[:axis], cells, -1, *x.shape[axis + 1 :]), axis + 1)
            x = x.reshape(*np.delete(x.shape, axis + 1))
        else:
            spans = (
                slice(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)
            )
            x = concat([reduce(along(x, axis, span), axis) for span in spans], axis)
    return x


def _geometry(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes) -> tuple[Shape, Shape, Pads]:
    pads = [(n, n) for n in for_each_axis(padding, rank)]
    return for_each_axis(kernel, rank), for_each_axis(stride or kernel, rank), pads


for _rank in (1, 2, 3):
    operator(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    operator(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    operator(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(
        partial(_adaptive_pool, _rank, Tensor.mean)
    )
    operator(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, _rank, Tensor.max))
