"""Padding and sliding windows, which convolution and pooling share."""

from collections.abc import Sequence

import numpy as np

from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops.positions import check_foldable, indices, positions

Pads = Sequence[tuple[int, int]]  # (before, after) for each axis


def pad(x: Tensor, pads: Pads, fill: Tensor | float = 0.0, *, first_axis: int = 0) -> Tensor:
    """Pads the axes from `first_axis` on. A negative amount crops."""
    if not isinstance(fill, Tensor):
        fill = x.builder.literal(fill, integer=x.integer)
    for axis, (before, after) in enumerate(pads, first_axis):
        head, tail = x.shape[:axis], x.shape[axis + 1 :]
        left = [fill.broadcast_to((*head, before, *tail))] if before > 0 else []
        right = [fill.broadcast_to((*head, after, *tail))] if after > 0 else []
        x = concat([*left, x, *right], axis)
        if min(before, after) < 0:
            x = x[*(slice(None),) * axis, slice(max(-before, 0), after if after < 0 else None)]
    return x


def pad_from_inside(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """With x's own values, by NumPy's `reflect`, `edge` or `wrap`."""
    if not (before or after):
        return x
    check_foldable(max(before, after))
    sources = np.pad(positions(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
    return x.take(indices(x, sources), axis)


def channels_last(x: Tensor, kernel: Sequence[int]) -> Tensor:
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
        length = (count - 1) * stride + (size - 1) * dilation + 1 - before - after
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
    return gathered_sums(joined, sources).moveaxis(1, -1)


def gathered_sums(x: Tensor, sources: Sequence[Array]) -> Tensor:
    """Sums over boxes of the last axes. Each axis has a row of positions for each new position.

    Rows that are too short are filled with -1.
    """
    first = x.ndim - len(sources)
    for axis, rows in reversed([*enumerate(sources, first)]):
        x = pad(x, [(0, 1)], first_axis=axis) if (rows < 0).any() else x
        x = x.take(indices(x, rows), axis)
    return x.sum(range(first + 1, x.ndim, 2), keepdims=False)
