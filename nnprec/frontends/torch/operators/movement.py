"""Operators that rearrange values, and those that make them from shapes and numbers alone."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nnprec.frontends.shared.dtypes import converted, is_float
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import BOTH, NARROW_STEPS, kernel_has, operator
from nnprec.graph.tensor import Operand, Tensor, concat
from nnprec.numerics.arrays import Array, Shape
from nnprec.ops import indexing
from nnprec.ops.indexing import along, cropped, pad, pad_from_inside, picked, positions, tile


@operator("view.default", "view_as", "reshape", "reshape_as", "_unsafe_view", "flatten")
@operator("unflatten", "squeeze", "unsqueeze", "prims::squeeze", "prims::view_of")
@operator("prims::split_dim", "prims::collapse_view")
def reshaped(x: Tensor, *_: Any, shape: Shape) -> Tensor:
    return x.reshape(*shape)


@operator("expand", "expand_as", "broadcast_to")
def expand(x: Tensor, *_: Any, shape: Shape) -> Tensor:
    return x.broadcast_to(shape)


@operator("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    lengths = dict(zip(axes, x.shape, strict=True))
    return x.reshape(*(lengths.get(axis, 1) for axis in range(len(shape)))).broadcast_to(shape)


@operator()
def copy(_: Tensor, source: Operand, __: bool, *, shape: Shape, call: Call) -> Tensor:
    x = source if isinstance(source, Tensor) else call.builder.literal(float(source))
    return converted(x, call.dtype).reshape(*x.shape[-len(shape) :]).broadcast_to(shape)


@operator("permute", "prims::transpose")
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose(*axes) if x.ndim else x


@operator("transpose", "swapaxes", "swapdims", "mT")
def transpose(x: Tensor, first: int = -1, second: int = -2) -> Tensor:
    axes = [*range(x.ndim)]
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


@operator("t", "numpy_T")
def reversed_axes(x: Tensor) -> Tensor:
    return permute(x, range(x.ndim)[::-1])


@operator("slice")
def sliced(x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return along(x, axis, slice(start, end, step))


@operator()
def select(x: Tensor, axis: int, index: int) -> Tensor:
    return along(x, axis, slice(index, index + 1 or None))


@operator("flip", "prims::rev")
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not x.ndim:
        return x
    for axis in axes:
        x = along(x, axis, slice(None, None, -1))
    return x


@operator("split", "split_with_sizes", "unsafe_split")
def split(x: Tensor, sizes: Sequence[int] | int, axis: int, *, call: Call) -> list[Tensor]:
    sizes = [sizes] * call.outputs if isinstance(sizes, int) else sizes
    return indexing.split(x, sizes, axis)


@operator("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, axis: int, *, call: Call) -> list[Tensor]:
    return split(x, -(-x.shape[axis] // chunks), axis, call=call)


@operator("tensor_split.indices")
def tensor_split(x: Tensor, ends: Sequence[int], axis: int) -> list[Tensor]:
    return [along(x, axis, slice(*span)) for span in pairwise([0, *ends, None])]


@operator()
def unbind(x: Tensor, axis: int, *, call: Call) -> list[Tensor]:
    return split(x, 1, axis, call=call)


@operator("cat", "concat", "concatenate")
def cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([x for x in parts if x.node.size], axis)


@operator()
def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return indexing.stack(parts).moveaxis(0, axis)


@operator()
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    return tile(x.with_rank(len(repeats)), repeats)


@operator()
def slice_scatter(
    x: Tensor, part: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    """What a write to a slice becomes."""
    if step != 1:
        return _by_position("slice_scatter", x, part, axis, start, end, step)
    start = slice(start, end).indices(x.shape[axis])[0]
    rest = slice(start + part.shape[axis], None)
    return cat([along(x, axis, slice(start)), part, along(x, axis, rest)], axis)


@operator()
def select_scatter(x: Tensor, part: Tensor, axis: int, index: int) -> Tensor:
    return slice_scatter(x, stack([part], axis), axis, index, None, 1)


@operator()
def constant_pad_nd(x: Tensor, amounts: Sequence[int], value: Operand | None) -> Tensor:
    pairs = _pairs(amounts)
    fill = value if isinstance(value, Tensor) else float(value or 0)
    return pad(x, pairs, fill, first_axis=x.ndim - len(pairs))


@operator("pad")
def padded(x: Tensor, amounts: Sequence[int], mode: str, value: Operand | None) -> Tensor:
    if mode == "constant":
        return constant_pad_nd(x, amounts, value)
    pairs, first = _pairs(amounts), x.ndim - len(amounts) // 2
    if mode == "circular":
        return pad_from_inside(cropped(x, pairs, first_axis=first), pairs, "wrap", first_axis=first)
    # These reflect or repeat values that they then crop, where ONNX crops first.
    x = pad_from_inside(x, pairs, "edge" if mode == "replicate" else mode, first_axis=first)
    return cropped(x, pairs, first_axis=first)


def _padded_as(mode: str, x: Tensor, amounts: Sequence[int]) -> Tensor:
    return padded(x, amounts, mode, None)


for _rank in (1, 2, 3):
    operator(f"reflection_pad{_rank}d")(partial(_padded_as, "reflect"))
    operator(f"replication_pad{_rank}d")(partial(_padded_as, "replicate"))


def _pairs(amounts: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    return [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]


def _by_position(name: str, *arguments: Any) -> Tensor:
    """Runs PyTorch's operator on the values' positions, to see where each one goes."""
    parts, given = list[Tensor](), []
    for x in arguments:
        if isinstance(x, Tensor):
            start = sum(part.node.size for part in parts)
            parts.append(x)
            x = torch.as_tensor(start + positions(*x.shape))
        given.append(x)
    try:
        return picked(parts, getattr(torch.ops.aten, name)(*given).numpy())
    except RuntimeError as error:
        raise ValueError(str(error)) from None


for _name in (
    *("as_strided", "as_strided_scatter", "diagonal", "diagonal_scatter", "unfold", "roll"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
):
    operator(_name)(partial(_by_position, _name))


# From shapes and numbers alone


@operator("full", "full_like", "new_full", "fill", "scalar_tensor", "prims::scalar_tensor")
def full(*arguments: Operand, shape: Shape, call: Call) -> Tensor:
    """The value is the last argument."""
    value = arguments[-1]
    x = call.builder.load(value) if isinstance(value, Tensor) else _exactly(float(value), call)
    return converted(x, call.dtype).broadcast_to(shape)


@operator("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@operator("empty_strided", "empty_permuted", "new_empty_strided", "_efficientzerotensor")
def zeros(*_: Any, shape: Shape, call: Call) -> Tensor:
    return full(0, shape=shape, call=call)


@operator("ones", "ones_like", "new_ones")
def ones(*_: Any, shape: Shape, call: Call) -> Tensor:
    return full(1, shape=shape, call=call)


@operator()
def arange(*numbers: float, shape: Shape, call: Call) -> Tensor:
    """From (end), (start, end) or (start, end, step)."""
    start = numbers[0] if len(numbers) > 1 else 0
    step = numbers[2] if len(numbers) > 2 else 1
    if not is_float(call.dtype):
        start, step = int(start), int(step)
    return _exactly(start + positions(*shape) * step, call)


@operator("prims::iota")
def iota(length: int, *, start: int, step: int, call: Call) -> Tensor:
    return call.indices(start + positions(length) * step)


@operator("linspace.default")
def linspace(start: float, end: float, steps: int, *, call: Call) -> Tensor:
    """Kernels count from the nearer end, in the tensor's own type."""
    if not is_float(call.dtype):
        return converted(call.builder.literal(np.linspace(int(start), int(end), steps)), call.dtype)
    counts, step = positions(steps), (Fraction(end) - Fraction(start)) / max(steps - 1, 1)
    early = counts < max(steps // 2, 1)
    ends = call.indices(early).select(float(start), float(end))
    kernel_has(ends, NARROW_STEPS, *BOTH)
    return ends + call.indices(np.where(early, counts, counts + 1 - steps)) * step


def _exactly(values: Array | float, call: Call) -> Tensor:
    whole = not is_float(call.dtype) and np.array_equal(values, np.trunc(values))
    return call.builder.literal(values, integer=whole)
