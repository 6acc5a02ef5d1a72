"""Operators that rearrange values, read or write them by index, or depend on shapes alone."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import INT64, Constant, is_float
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops import indexing
from nnprec.ops.elementwise import truncate
from nnprec.ops.indexing import (
    cropped,
    entry,
    from_start,
    gather_elements,
    overwritten,
    pad,
    pad_from_inside,
    positions,
    stack,
    tile,
    triangle,
)

UNROLLED = "unrolled"  # the domain of the steps that `unrolling` puts round a loop's iterations
GUARDED = "guarded"  # and of the one that `reading.guarded_squeeze` makes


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
    return [x, call.indices(1).broadcast_to(x.shape)] if call.outputs > 1 else [x]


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
    return indexing.split(x, split or [-(-length // call.outputs)] * call.outputs, axis)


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
            x = cropped(x, [(before, after)], first_axis=axis)
            x = pad_from_inside(x, [(before, after)], mode, first_axis=axis)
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


# By index


@operator()
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    return x.take(_checked(truncate(indices), length, call), axis)


@operator()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    return gather_elements(x, _checked(truncate(indices), length, call), axis)


@operator()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0, call: Call) -> Tensor:
    batch, depth = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != batch or depth > x.ndim:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    rows = call.indices(positions(*batch, *(1,) * (indices.ndim - 1 - batch_dims)))
    for column, length in enumerate(x.shape[batch_dims:depth]):
        index = truncate(indices.take(call.indices(column), -1))
        rows = rows * length + from_start(_checked(index, length, call), length)
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]).take(rows)


@operator()
def ScatterND(x: Tensor, indices: Array, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows = positions(*x.shape)[tuple(np.moveaxis(indices.astype(np.intp), -1, 0))]
    targets = np.broadcast_to(rows, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    return _scatter(x, targets, updates, reduction)


@operator()
def ScatterElements(
    x: Tensor, indices: Array, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices.astype(np.intp)
    return _scatter(x, positions(*x.shape)[tuple(index)], updates, reduction)


@operator()
def Trilu(x: Tensor, k: Ints | None = None, *, upper: int = 1) -> Tensor:
    (shift,) = k or [0]
    return triangle(x, shift, upper=bool(upper))


@operator(returns=2)
def OneHot(indices: Tensor, depth: Ints, values: Tensor, *, axis: int = -1, call: Call) -> Tensor:
    (classes,) = depth
    indices = truncate(indices).reshape(*indices.shape, 1)
    hot = (indices + (indices < 0) * classes).apply("equal", call.indices(positions(classes)))
    return hot.select(values.reshape(2)[1:], values[:1]).moveaxis(-1, axis)


def _checked(indices: Tensor, length: int, call: Call) -> Tensor:
    values = call.known(indices) if indices.constant else np.empty(0)
    outside = values[(values < -length) | (values >= length)]
    if outside.size:
        raise ValueError(f"the index {outside[0]:.0f} is out of range for an axis of {length}")
    return indices


def _scatter(x: Tensor, targets: Array, updates: Tensor, reduction: str) -> Tensor:
    """x, with the updates at the given flat positions."""
    choose("reduction", reduction, "none")
    if targets.shape != updates.shape:
        raise ValueError(f"updates of shape {list(updates.shape)} do not fit the indices")
    flat, updates = x.reshape(x.node.size), updates.reshape(updates.node.size)
    return overwritten(flat, targets.ravel(), updates, 0).reshape(*x.shape)


# From shapes alone


@operator(returns=INT64)
def Shape(x: Tensor, *, start: int = 0, end: int | None = None, call: Call) -> Tensor:
    return call.indices(x.shape[start:end])


@operator(returns=INT64)
def Size(x: Tensor, *, call: Call) -> Tensor:
    return call.indices(x.node.size)


@operator()
def ConstantOfShape(shape: Ints, *, value: Constant | None = None, call: Call) -> Tensor:
    number = np.zeros(()) if value is None else value.read().reshape(())
    if not is_float(call.dtype):
        return call.indices(number).broadcast_to(tuple(shape))
    filling = call.builder.parameter("", number, value.extreme if value else 0.0)
    return call.builder.load(filling).broadcast_to(tuple(shape))


@operator()
def Range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1, call: Call) -> Tensor:
    first, step = start.item(), delta.item()
    at = positions(max(math.ceil((limit.item() - first) / step), 0))
    if first % 1 or step % 1:  # ONNX adds the step again and again, and fractions round each time
        return call.builder.literal(np.where(at, step, first)).cumsum()
    return call.builder.literal(first + at * step, integer=not is_float(call.dtype))


@operator()
def EyeLike(x: Tensor, *, dtype: int = 0, k: int = 0, call: Call) -> Tensor:
    rows, columns = x.shape
    return call.indices(positions(columns)).apply("equal", call.indices(positions(rows, 1) + k))


# Our own operators, which stand for control flow


@operator("Squeeze", namespace=GUARDED)
def _squeeze_if(x: Tensor, condition: Ints, *, axes: Ints) -> Tensor:
    return Squeeze(x, axes) if all(condition) else x


@operator("Split", namespace=UNROLLED)
def _unstack(x: Tensor, *, axis: int) -> list[Tensor]:
    """Into single entries, which lose the axis."""
    x = x.moveaxis(axis, 0)
    return [entry(x, i) for i in range(x.shape[0])]


@operator("Concat", namespace=UNROLLED)
def _stack(*parts: Tensor, axis: int) -> Tensor:
    return stack(parts, axis)
