"""Convolutions as windows and one matrix product, on (batch, channels, *space)."""

import math
from collections.abc import Sequence

from nnprec.graph.tensor import Tensor, dot
from nnprec.ops.windows import Pads, channels_last, pad, slide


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
) -> Tensor:
    """The weight is [in, out / groups, *kernel]. The pads are taken off the result.

    This convolves the input, spread out with zeros, with the mirrored kernel. Adding a zero is
    exact, so each output still has one accumulator.
    """
    kernel = weight.shape[2:]
    x = x.builder.operand(channels_last(x, kernel), -1)
    _check_channels(x, weight, groups, weight.shape[0])
    if min(strides) < 1:
        raise ValueError("strides must be at least 1")
    margins = []
    for axis, (size, stride, dilation, (before, after)) in enumerate(
        zip(kernel, strides, dilations, pads, strict=True), 1
    ):
        head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
        spread = pad(x.reshape(*head, 1, *tail), [(0, stride - 1)], first_axis=axis + 1)
        x = spread.reshape(*head[:-1], head[-1] * stride, *tail)
        reach = (size - 1) * dilation
        margins.append((reach - before, reach - after - (stride - 1)))
    mirrored = weight[:, :, *(slice(None, None, -1),) * len(kernel)]
    filters = mirrored.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).moveaxis(1, 2)
    return _correlate(slide(x, kernel, [1] * len(kernel), margins, dilations), filters, bias)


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
