"""Operators that rearrange values."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from nnprec.frontends.shared.integers import converted
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Operand, Tensor, concat
from nnprec.numerics.arrays import Shape
from nnprec.ops.indexing import along, picked, tile
from nnprec.ops.positions import positions
from nnprec.ops.windows import pad, pad_from_inside

_PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # NumPy's names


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
    for axis in axes if x.ndim else ():
        x = along(x, axis, slice(None, None, -1))
    return x


@operator("split", "split_with_sizes", "unsafe_split")
def split(x: Tensor, sizes: Sequence[int] | int, axis: int, *, call: Call) -> list[Tensor]:
    sizes = [sizes] * call.outputs if isinstance(sizes, int) else sizes
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [along(x, axis, slice(end - size, end)) for size, end in ends]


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
    return concat([x.reshape(1, *x.shape) for x in parts], 0).moveaxis(0, axis)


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
    cropped = [min(n, 0) for n in amounts]
    if mode == "circular":  # the others reflect or repeat what they then crop
        x, cropped = constant_pad_nd(x, cropped, 0), []
    for axis, (before, after) in enumerate(_pairs(amounts), x.ndim - len(amounts) // 2):
        x = pad_from_inside(x, axis, max(before, 0), max(after, 0), _PADDINGS[mode])
    return constant_pad_nd(x, cropped, 0)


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
