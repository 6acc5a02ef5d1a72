"""Operators that rearrange values."""

import math
from itertools import accumulate

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops.indexing import tile
from nnprec.ops.windows import pad, pad_from_inside

_ENDS = (2**31 - 1, 2**63)  # INT_MAX, as float64 holds it, is the end in either direction


@operator()
def Identity(x: Tensor) -> Tensor:
    return x


@operator()
def Dropout(
    x: Tensor,
    ratio: Array | float | None = None,
    training_mode: Ints | None = None,
    *,
    seed: int = 0,
    call: Call,
) -> list[Tensor]:
    if any(training_mode or ()) and (ratio is None or ratio > 0):
        raise ValueError("it is in training mode; export the model for inference")
    return [x, call.indices(1).broadcast_to(x.shape)][: call.outputs]


@operator()
def Reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if min(shape, default=0) < -1:
        raise ValueError(f"{list(shape)} is not a shape")
    return x.reshape(*(n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)))


@operator()
def Flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"the shape {list(x.shape)} has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator()
def Squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.reshape(*np.broadcast_to(False, x.shape).squeeze(tuple(axes) if axes else None).shape)


@operator()
def Unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return x.reshape(*np.expand_dims(np.broadcast_to(False, x.shape), tuple(axes)).shape)


@operator()
def Transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.transpose(*(perm or reversed(range(x.ndim))))


@operator()
def Expand(x: Tensor, shape: Ints) -> Tensor:
    return x.broadcast_to(np.broadcast_shapes(x.shape, tuple(shape)))


@operator()
def Tile(x: Tensor, repeats: Ints) -> Tensor:
    return tile(x, repeats)


@operator()
def Concat(*parts: Tensor, axis: int) -> Tensor:
    return concat([x for x in parts if x.node.size] or parts, axis)


@operator()
def Split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> list[Tensor]:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if split and (sum(split) != length or min(split) < 0):
        raise ValueError(f"cannot split {length} values into {list(split)}")
    sizes = split or [-(-length // call.outputs)] * call.outputs
    stops = accumulate(sizes)
    return [Slice(x, [stop - n], [stop], [axis]) for n, stop in zip(sizes, stops, strict=True)]


@operator()
def Slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = normalize_axis_tuple(axes or range(len(starts)), x.ndim)
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        # Going backwards from before the first value, ONNX still takes that one.
        slices[axis] = slice(max(start, -x.shape[axis]), None if end in _ENDS else end, step)
    return x[tuple(slices)]


@operator()
def Pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    fill = value.reshape() if isinstance(value, Tensor) else value or 0.0
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if choose("mode", mode, "constant", "reflect", "edge", "wrap") == "constant":
            x = pad(x, [(before, after)], fill, first_axis=axis)
        else:
            x = pad(x, [(min(before, 0), min(after, 0))], first_axis=axis)
            x = pad_from_inside(x, axis, max(before, 0), max(after, 0), mode)
    return x


@operator()
def DepthToSpace(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    if choose("mode", mode, "DCR", "CRD") == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, -1, height, width).moveaxis(3, 1)
    else:
        blocks = x.reshape(batch, -1, blocksize, blocksize, height, width)
    spread = blocks.transpose(0, 1, 4, 2, 5, 3)
    return spread.reshape(batch, blocks.shape[1], height * blocksize, width * blocksize)


@operator()
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.transpose(0, 1, 3, 5, 2, 4)
    if choose("mode", mode, "DCR", "CRD") == "DCR":
        blocks = blocks.moveaxis(1, 3)
    return blocks.reshape(batch, channels * blocksize**2, height, width)
