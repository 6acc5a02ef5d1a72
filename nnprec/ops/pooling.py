"""Pooling, on (batch, channels, *space)."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.ops.windows import Pads, channels_last, slide


def max_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    *,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    windows = pool_windows(x, kernel, strides, pads, dilations, ceil_mode, -math.inf)
    return windows.max(range(-len(kernel), 0), keepdims=False).moveaxis(-1, 1)


def average_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    *,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    windows = pool_windows(x, kernel, strides, pads, dilations, ceil_mode, 0.0)
    axes = range(-len(kernel), 0)
    counted = []
    for axis, (before, after) in enumerate(pads):
        starts = np.arange(windows.shape[axis + 1])[:, None] * strides[axis] - before
        taps = starts + np.arange(kernel[axis]) * (dilations[axis] if dilations else 1)
        low, high = (-before, after) if count_include_pad else (0, 0)
        counted.append(((taps >= low) & (taps < x.shape[axis + 2] + high)).sum(-1))
    counts = reduce(np.multiply.outer, counted)[..., None]
    if (counts == math.prod(kernel)).all():
        return windows.mean(axes, keepdims=False).moveaxis(-1, 1)
    if not counts.all():
        raise ValueError("a window holds nothing but padding")
    return divided(windows.sum(axes, keepdims=False), counts).moveaxis(-1, 1)


def divided(sums: Tensor, counts: Array) -> Tensor:
    """Means of unequal numbers of terms."""
    inverses = sums.builder.cast(sums.builder.literal(1 / counts), Role.CONSTANT)
    return sums.apply("per", inverses, sums.builder.literal(counts))


def pool_windows(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int] | None,
    ceil_mode: bool,
    fill: float,
) -> Tensor:
    x = channels_last(x, kernel)
    dilations = dilations or [1] * len(kernel)
    if ceil_mode and min(strides) > 0:
        geometry = zip(x.shape[1:-1], kernel, strides, dilations, pads, strict=True)
        pads = [_with_overhang(*axis) for axis in geometry]
    return slide(x, kernel, strides, pads, dilations, fill)


def _with_overhang(
    length: int, size: int, stride: int, dilation: int, pads: tuple[int, int]
) -> tuple[int, int]:
    """Padding that lets a last, partial window in, unless it would start past the values."""
    before, after = pads
    span = (size - 1) * dilation + 1
    start = -(-(before + length + after - span) // stride) * stride
    if start >= before + length:
        start -= stride
    return before, start + span - before - length
