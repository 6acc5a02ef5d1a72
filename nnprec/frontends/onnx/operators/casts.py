"""Conversions between types.

Rounding to a floating-point type is what nnprec measures, so it is not in the graph: the layer
only declares the type. Rounding to an integer type is part of the function, and so is saturation.
But codes that are only dequantised again are a way of storing a value: their rounding is an error.
"""

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import integer_range, is_float
from nnprec.frontends.shared.integers import converted
from nnprec.frontends.shared.registry import Call
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.formats import FORMATS, Format, fixed_point
from nnprec.ops.arithmetic import clip
from nnprec.ops.positions import positions


@operator()
def Cast(
    x: Tensor, *, to: int = 0, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    if not is_float(call.dtype):
        return converted(x, call.dtype)
    return _saturated(_uncast(x), call) if saturate and call.dtype.itemsize == 1 else x


@operator(returns=1)
def CastLike(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    return Cast(x, saturate=saturate, call=call)


@operator(returns=2)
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
    purpose: str = "both",  # ours, from `with_purposes`
    call: Call,
) -> Tensor:
    """Codes that are dequantised stay a floating-point tensor, so that errors pass through them."""
    stored = purpose == "storage" and not x.constant
    zero = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    if is_float(call.dtype):
        y = _uncast(x) / _spread(_uncast(scale), x, axis, block_size)
        y = y if zero is None else y + zero
        y = _saturated(y, call) if saturate else y
        return call.builder.cast(y, Role.CODES, format=FORMATS[call.dtype.name]) if stored else y
    y = x / _spread(_own(scale), x, axis, block_size)
    low, high = map(call.indices, integer_range(call.dtype))
    if zero is not None:
        low, high = low - zero, high - zero
    y = clip(y, low, high)  # part of the function, since quantisers fold a ReLU into it
    if stored:
        y = call.builder.cast(y, Role.CODES, format=_whole_numbers(low, high, call))
    else:
        y = call.builder.emit("rint", (y,), y.shape, integer=purpose == "result")
    return y if zero is None else y + zero


@operator(returns=1)
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    codes = _uncast(x) if x.builder.layers[x.node.layer].type == "QuantizeLinear" else x
    if zero_point is not None:
        codes = codes - _spread(zero_point, x, axis, block_size)
    return codes * _spread(_own(scale), x, axis, block_size)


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


def _uncast(x: Tensor) -> Tensor:
    """x with no cast on entry, which `--dtype declared` would round to this layer's 8 bits."""
    return x.builder.emit("reshape", (x,), x.shape, integer=x.integer, rank=x.ndim)


def _saturated(x: Tensor, call: Call) -> Tensor:
    largest = call.builder.literal(FORMATS[call.dtype.name].largest)
    return clip(x, -largest, largest)


def _spread(factors: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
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
