"""Convolutions as windows and one matrix product, on (batch, channels, *space)."""

import math
from collections.abc import Callable, Sequence

from nnprec.graph.tensor import Tensor, dot
from nnprec.ops.windows import Pads, channels_last, overlapped, slide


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
    x = x.builder.operand(channels_last(x, kernel), -1)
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
    x = x.builder.operand(channels_last(x, kernel), -1)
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
