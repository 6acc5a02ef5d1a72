"""Values as codes, and back: code = round(x / scale) + zero point.

Codes that are only dequantised again are a way of storing a value, so their rounding is an error.
They stay a floating-point tensor, through which errors pass. Codes that are results are integers,
and their rounding is part of the function. `quantisation.with_purposes` tells the two apart.
"""

from dataclasses import replace

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.elementwise import saturated, uncast
from nnprec.frontends.onnx.operators.movement import Gather
from nnprec.frontends.onnx.operators.registry import MICROSOFT, operator
from nnprec.frontends.shared.dtypes import integer_range, is_float
from nnprec.frontends.shared.registry import Call
from nnprec.graph.nodes import Role, Trait
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.formats import FORMATS, Format, fixed_point
from nnprec.ops.elementwise import clip
from nnprec.ops.indexing import along, positions, with_length
from nnprec.ops.linear import dense

_UINT8 = np.dtype(np.uint8)

_INT8_ACTIVATIONS = 4  # an `accuracy_level`


@operator(returns=2)
@operator(namespace=MICROSOFT, returns=2)
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    purpose: str = "both",
    call: Call,
) -> Tensor:
    if purpose == "kernels":
        return requantised(x, scale, zero_point, "storage", call)
    stored = purpose == "storage" and not x.constant
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    if is_float(call.dtype):
        y = uncast(x) / spread(uncast(scale), x, axis, block_size)
        y = y if zero is None else y + zero
        y = saturated(y, call) if saturate else y
        return _rounded(y, FORMATS[call.dtype.name], scale, call) if stored else y
    y = x / spread(_own(scale), x, axis, block_size)
    low, high = map(call.indices, integer_range(call.dtype))
    if zero is not None:
        low, high = low - zero, high - zero
    y = clip(y, low, high)  # part of the function, since quantisers fold a ReLU into it
    if stored:
        y = _rounded(y, _whole_numbers(low, high, call), scale, call)
    else:
        y = call.builder.emit("rint", (y,), y.shape, integer=purpose == "result")
    return y if zero is None else y + zero


@operator(returns=1)
@operator(namespace=MICROSOFT, returns=1)
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    codes = uncast(x) if x.builder.layers[x.node.layer].type == "QuantizeLinear" else x
    if zero_point is not None:
        codes = codes - spread(zero_point, x, axis, block_size)
    return x.builder.mark(codes * spread(_own(scale), x, axis, block_size), Trait.RESTORED)


@operator(returns=_UINT8)
def DynamicQuantizeLinear(x: Tensor, *, purpose: str = "both", call: Call) -> list[Tensor]:
    """The codes, their scale and their zero point, which span all the values in hand and 0."""
    below, above = (y.max(range(x.ndim), keepdims=False).apply("maximum", 0.0) for y in (-x, x))
    span = above + below
    scale = (span > 0.0).select(span / 255.0, 1.0)
    if purpose == "storage":
        zero = _rounded(below / scale, fixed_point(9, 0), scale, call)
    else:
        zero = call.builder.emit("rint", (below / scale,), (), integer=purpose == "result")
    codes = QuantizeLinear(x, scale, zero, purpose=purpose, call=replace(call, dtype=_UINT8))
    return [codes, scale, zero]


def requantised(y: Tensor, scale: Tensor, zero: Tensor | None, purpose: str, call: Call) -> Tensor:
    """A quantised kernel's codes. Its layer's result is the value that they stand for."""
    codes = QuantizeLinear(y, scale, zero, purpose=purpose, call=call)
    if purpose != "storage" or y.constant:
        return codes
    centred = call.builder.result(DequantizeLinear(codes, scale, zero)) / spread(_own(scale), y, 1)
    return centred if zero is None else centred + spread(zero, y, 1)


def spread(factors: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A tensor's, an axis's or a block's scales or zero points, shaped to broadcast against x."""
    if factors.node.size == 1:
        return factors.reshape()
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        return factors.reshape(x.shape[axis], *(1,) * (x.ndim - 1 - axis))
    if block_size < 0 or factors.shape[axis] != -(-x.shape[axis] // block_size):
        raise ValueError(f"scales of shape {list(factors.shape)} do not fit blocks of {block_size}")
    blocks = x.builder.literal(positions(x.shape[axis]) // block_size, integer=True)
    return factors.take(blocks, axis).broadcast_to(x.shape)


def _rounded(y: Tensor, format: Format, scale: Tensor, call: Call) -> Tensor:
    """The step keeps a stored scale's name and largest value, by which a finding can name it."""
    if not scale.node.is_parameter:
        return call.builder.cast(y, Role.CODES, format=format)
    stored = scale.node.attrs["name"], float(np.max(scale.node.value))
    return call.builder.cast(y, Role.CODES, format=format, scale=stored)


def _whole_numbers(low: Tensor, high: Tensor, call: Call) -> Format:
    """The narrowest fixed-point format that holds all from low to high."""
    if low.constant:
        reach = max(-call.known(low).min(), call.known(high).max() + 1)
    else:  # the zero point is computed, and may be anything of its type
        lowest, highest = integer_range(call.dtype)
        reach = highest - lowest + 1
    return fixed_point(int(reach - 1).bit_length() + 1, 0)


def _own(scale: Tensor) -> Tensor:
    """A stored scale defines the codes, so it is a constant of the layer and not a weight."""
    return scale.builder.cast(scale, Role.CONSTANT) if scale.node.op == "constant" else scale


# Weights of a few bits each, packed into bytes, with a scale for each block of them


@operator(namespace=MICROSOFT)
def MatMulNBits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`groups` gives each input feature's block, where they are not in order."""
    if weight_prepacked:
        raise ValueError("weights that are prepacked for one device are not supported")
    blocks = -(-K // block_size)
    codes = along(_unpacked(packed.reshape(N, -1), bits), 1, slice(K))
    scales, zero = scales.reshape(N, blocks), _zero_points(zero_points, (N, blocks), bits, x)
    if groups is not None:
        scales, zero, block_size = scales.take(groups, 1), zero.take(groups, 1), 1
    elif accuracy_level == _INT8_ACTIVATIONS and _has_int8_kernel(bits, block_size, zero_points):
        x = _in_int8_blocks(x, block_size)
    return dense(x, DequantizeLinear(codes, scales, zero, axis=1, block_size=block_size), bias)


@operator(namespace=MICROSOFT, returns=2)
def GatherBlockQuantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    packed: int = 0,  # ours: the table is of bytes, and not of a 4-bit type
    call: Call,
) -> Tensor:
    if packed:
        table = _unpacked(table, bits)
        zero_points = _zero_points(zero_points, scales.shape, bits, table)
    values = DequantizeLinear(table, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return Gather(values, indices, axis=gather_axis, call=call)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Along the last axis, with each byte's lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"{bits} bits are not supported, only 2, 4 and 8")
    rest, parts = packed.reshape(*packed.shape, 1), list[Tensor]()
    for _ in range(8 // bits - 1):
        shifted = rest.builder.emit(
            "mul", (rest, rest.builder.literal(0.5**bits)), rest.shape, integer=True
        )
        higher = shifted.apply("floor")
        rest, parts = higher, [*parts, rest - higher * 2**bits]
    return concat([*parts, rest], -1).reshape(*packed.shape[:-1], -1)


def _zero_points(given: Tensor | None, shape: tuple[int, ...], bits: int, like: Tensor) -> Tensor:
    """Whole ones are packed as the codes are. The default is the middle code."""
    if given is None:
        return like.builder.literal(2 ** (bits - 1), integer=True).broadcast_to(shape)
    rows = given.reshape(*shape[:-1], -1)
    return along(_unpacked(rows, bits), -1, slice(shape[-1])) if given.integer else rows


def _has_int8_kernel(bits: int, block_size: int, zero_points: Tensor | None) -> bool:
    """Where ONNX Runtime has none, it restores the weights and leaves the activations alone."""
    whole = zero_points is None or zero_points.integer
    return whole and (bits != 2 or 32 <= block_size <= 128)


def _in_int8_blocks(x: Tensor, size: int) -> Tensor:
    """As ONNX Runtime's CPU kernel takes it: each block's largest magnitude becomes 127."""
    length = x.shape[-1]
    blocks = with_length(x, length + -length % size).reshape(*x.shape[:-1], -1, size)
    peaks = abs(blocks).max()
    scale = (peaks > 0.0).select(peaks / 127.0, 1.0)
    codes = x.builder.cast(blocks / scale, Role.CODES, format=fixed_point(8, 0))
    return along((codes * scale).reshape(*x.shape[:-1], -1), -1, slice(length))
