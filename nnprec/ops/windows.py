"""Sliding windows, and the convolutions and poolings made of them, on (batch, channels, *space)."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.numerics.arrays import Array
from nnprec.ops.elementwise import nan_as_largest
from nnprec.ops.indexing import (
    Pads,
    along,
    check_foldable,
    gather_elements,
    indices,
    pad,
    positions,
)
from nnprec.ops.reductions import argmax


def span_of(size: int, dilation: int) -> int:
    """From a window's first tap to its last."""
    return (size - 1) * dilation + 1


def same_padding(
    space: Sequence[int], kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[int]:
    """For each axis, the least in all that gives ceil(length / stride) windows."""
    return [
        max((length - 1) // stride * stride + span_of(size, dilation) - length, 0)
        for length, size, stride, dilation in zip(space, kernel, strides, dilations, strict=True)
    ]


def halves(total: int) -> tuple[int, int]:
    """Padding before and after. An odd place goes after."""
    return total // 2, total - total // 2


def _channels_last(x: Tensor, kernel: Sequence[int]) -> Tensor:
    if x.ndim != len(kernel) + 2 or not kernel:
        raise ValueError(
            f"a window of {list(kernel)} needs channels and {len(kernel)} spatial axes, "
            f"but a sample has the shape {list(x.shape[1:])}"
        )
    return x.moveaxis(1, -1)


def slide(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    fill: float = 0.0,
) -> Tensor:
    """(batch, *space, channels) to (batch, *positions, channels, *kernel)."""
    if not len(kernel) == len(strides) == len(pads) == len(dilations):
        raise ValueError(f"strides, pads and dilations must cover {len(kernel)} spatial axes")
    if min(*kernel, *strides, *dilations) < 1:
        raise ValueError("kernel sizes, strides and dilations must be at least 1")
    padded = pad(x, pads, fill, first_axis=1)
    return padded.windows(tuple(kernel), tuple(strides), tuple(dilations))


def overlapped(
    patches: Tensor, strides: Sequence[int], pads: Pads, dilations: Sequence[int]
) -> Tensor:
    """The reverse of `slide`, which adds where windows overlap, in the order of their taps.

    It takes (batch, *positions, channels, *kernel) to (batch, *space, channels).
    """
    rank = len(strides)
    batch, *counts, channels = patches.shape[: rank + 2]
    kernel, sources = patches.shape[rank + 2 :], []
    for count, size, stride, (before, after), dilation in zip(
        counts, kernel, strides, pads, dilations, strict=True
    ):
        length = (count - 1) * stride + span_of(size, dilation) - before - after
        if length < 1:
            raise ValueError("the padding leaves no output")
        check_foldable(length, size)
        window, rest = np.divmod(positions(length, 1) + before - positions(size) * dilation, stride)
        hits = (rest == 0) & (window >= 0) & (window < count)
        first = np.argsort(~hits, stable=True)[:, : max(hits.sum(-1).max(), 1)]
        sources.append(
            np.take_along_axis(np.where(hits, window * size + positions(size), -1), first, -1)
        )
    pairs = (axis for i in range(rank) for axis in (1 + i, rank + 2 + i))
    joined = patches.transpose(0, rank + 1, *pairs)
    joined = joined.reshape(batch, channels, *np.multiply(counts, kernel).tolist())
    return _gathered_sums(joined, sources).moveaxis(1, -1)


def _gathered_sums(x: Tensor, sources: Sequence[Array]) -> Tensor:
    """Sums over boxes of the last axes. Each axis has a row of positions for each new position.

    Rows that are too short are filled with -1.
    """
    first = x.ndim - len(sources)
    for axis, rows in reversed([*enumerate(sources, first)]):
        x = pad(x, [(0, 1)], first_axis=axis) if (rows < 0).any() else x
        x = x.take(indices(x, rows), axis)
    return x.sum(range(first + 1, x.ndim, 2), keepdims=False)


# Convolution, as windows and one matrix product


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """The weight is [out, in / groups, *kernel], as in PyTorch."""
    kernel = weight.shape[2:]
    # Rounding before the windows overlap rounds each value once.
    x = x.builder.operand(_channels_last(x, kernel), -1)
    _check_channels(x, weight, groups, weight.shape[1] * groups)
    filters = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    return _correlate(slide(x, kernel, strides, pads, dilations), filters, bias)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int = 1,
    stores: Sequence[Callable[[Tensor], Tensor]] = (lambda x: x,) * 2,
) -> Tensor:
    """The weight is [in, out / groups, *kernel]. The pads are taken off the result.

    One product gives each pixel's patch of the output, and the patches are added where they
    overlap. The patches, and their sum before the bias, pass through the two `stores`.
    """
    kernel, outs = weight.shape[2:], weight.shape[1]
    x = x.builder.operand(_channels_last(x, kernel), -1)
    _check_channels(x, weight, groups, weight.shape[0])
    if min(strides) < 1:
        raise ValueError("strides must be at least 1")
    batch, *space, _ = x.shape
    # Each output channel's weights are rounded together, so that they can share a scale.
    matrix = weight.reshape(groups, -1, outs, math.prod(kernel)).transpose(0, 3, 1, 2)
    matrix = x.builder.operand(matrix.reshape(groups, -1, outs), -2).reshape(*matrix.shape)
    matrix = matrix.transpose(0, 2, 3, 1).reshape(groups, matrix.shape[2], -1)
    rows = x.reshape(batch * math.prod(space), groups, -1).moveaxis(1, 0)
    patches = stores[0](dot(rows, matrix)).moveaxis(0, 1)
    patches = patches.reshape(batch, *space, groups * outs, *kernel)
    y = overlapped(patches, strides, pads, dilations)
    return (y if bias is None else stores[1](y) + bias).moveaxis(-1, 1)


def _check_channels(x: Tensor, weight: Tensor, groups: int, expected: int) -> None:
    if groups < 1 or x.shape[-1] != expected or weight.shape[0] % groups:
        raise ValueError(
            f"a weight of shape {list(weight.shape)} in {groups} group(s) "
            f"does not fit {x.shape[-1]} input channels"
        )


def _correlate(windows: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """(batch, *positions, channels, *kernel) with (groups, out, in, *kernel).

    The summed axis runs over the kernel and then the channels, which keeps copies contiguous.
    """
    groups, outs, ins, *kernel = filters.shape
    places = windows.shape[: len(kernel) + 1]
    terms = ins * math.prod(kernel)
    patches = windows.reshape(*places, groups, ins, *kernel).moveaxis(len(places) + 1, -1)
    patches = patches.moveaxis(len(places), 0).reshape(groups, math.prod(places), terms)
    matrix = filters.transpose(0, *range(3, filters.ndim), 2, 1).reshape(groups, terms, outs)
    if bias is not None:
        bias = bias.reshape(groups, 1, outs)
    y = dot(patches, patches.builder.operand(matrix, -2), bias)
    return y.moveaxis(0, 1).reshape(*places, groups * outs).moveaxis(-1, 1)


# Pooling


def max_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    *,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _pool_windows(x, kernel, strides, pads, dilations, ceil_mode, -math.inf)
    return windows.max(range(-len(kernel), 0), keepdims=False).moveaxis(-1, 1)


def max_pool_positions(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    *,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Where each window's largest value is, counted through one channel's values."""
    values, places = (
        _pool_windows(each, kernel, strides, pads, dilations, ceil_mode, -math.inf)
        for each in (x, indices(x, positions(*x.shape[2:])).broadcast_to(x.shape))
    )
    values, places = (each.reshape(*each.shape[: -len(kernel)], -1) for each in (values, places))
    values = nan_as_largest(values)
    # The padding ties with values of -inf, and must not win.
    winners = argmax(values.apply("equal", values.max()) * (places > -1), -1)
    return gather_elements(places, winners, -1).moveaxis(-2, 1)


def average_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    *,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows = _pool_windows(x, kernel, strides, pads, dilations, ceil_mode, 0.0)
    axes = range(-len(kernel), 0)
    if divisor is not None:
        return windows.sum(axes, keepdims=False).moveaxis(-1, 1) / divisor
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
    return _divided(windows.sum(axes, keepdims=False), counts).moveaxis(-1, 1)


def adaptive_average_pool(x: Tensor, cells: Sequence[int]) -> Tensor:
    """Each of the last axes is split into so many cells."""
    sources, counts = [], []
    for length, count in zip(x.shape[-len(cells) :], cells, strict=True):
        starts, stops = np.array([(part.start, part.stop) for part in _cells(length, count)]).T
        rows = starts[:, None] + positions(max(stops - starts))
        sources.append(np.where(rows < stops[:, None], rows, -1))
        counts.append(stops - starts)
    return _divided(_gathered_sums(x, sources), reduce(np.multiply.outer, counts))


def adaptive_max_pool(x: Tensor, cells: Sequence[int]) -> Tensor:
    for axis, count in enumerate(cells, x.ndim - len(cells)):
        length = x.shape[axis]
        if length % count == 0:
            x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])
            x = x.max(axis + 1, keepdims=False)
        else:
            x = concat([along(x, axis, span).max(axis) for span in _cells(length, count)], axis)
    return x


def adaptive_max_pool_positions(x: Tensor, cells: Sequence[int]) -> Tensor:
    """Where each cell's largest value is, counted through one channel's values."""
    rank = len(cells)
    places = positions(*x.shape[-rank:])
    for axis, count in reversed([*enumerate(cells)]):
        spans = _cells(places.shape[axis], count)
        starts, stops = np.array([(part.start, part.stop) for part in spans]).T
        # A short cell repeats its last position.
        rows = np.minimum(starts[:, None] + positions(max(stops - starts)), stops[:, None] - 1)
        places = places.take(rows, axis)
    places = places.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    table = indices(x, places.reshape(math.prod(cells), -1))
    values = x.reshape(-1, math.prod(x.shape[-rank:])).take(table, 1)
    winners = argmax(nan_as_largest(values), -1)
    found = gather_elements(table.broadcast_to(values.shape), winners, -1)
    return found.reshape(*x.shape[:-rank], *cells)


def _cells(length: int, cells: int) -> list[slice]:
    """Cell i of n covers the positions from floor(i length / n) to ceil((i + 1) length / n)."""
    return [slice(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]


def _divided(sums: Tensor, counts: Array) -> Tensor:
    """Means of unequal numbers of terms."""
    inverses = sums.builder.cast(sums.builder.literal(1 / counts), Role.CONSTANT)
    return sums.apply("per", inverses, sums.builder.literal(counts))


def _pool_windows(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int] | None,
    ceil_mode: bool,
    fill: float,
) -> Tensor:
    x = _channels_last(x, kernel)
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
    span = span_of(size, dilation)
    start = -(-(before + length + after - span) // stride) * stride
    if start >= before + length:
        start -= stride
    return before, start + span - before - length
