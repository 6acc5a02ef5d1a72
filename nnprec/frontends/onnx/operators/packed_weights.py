"""Weights of a few bits each, packed into bytes, with a scale for each block of them."""

from nnprec.frontends.onnx.operators.codes import DequantizeLinear
from nnprec.frontends.onnx.operators.indexing import Gather
from nnprec.frontends.onnx.operators.registry import MICROSOFT, operator
from nnprec.frontends.shared.registry import Call
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.formats import fixed_point
from nnprec.ops.indexing import along
from nnprec.ops.linear import dense
from nnprec.ops.windows import pad

_INT8_ACTIVATIONS = 4  # an `accuracy_level`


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
        table, zero_points = (
            _unpacked(table, bits),
            _zero_points(zero_points, scales.shape, bits, table),
        )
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
    blocks = pad(x, [(0, -length % size)], first_axis=x.ndim - 1).reshape(*x.shape[:-1], -1, size)
    peaks = abs(blocks).max()
    scale = (peaks > 0.0).select(peaks / 127.0, 1.0)
    codes = x.builder.cast(blocks / scale, Role.CODES, format=fixed_point(8, 0))
    return along((codes * scale).reshape(*x.shape[:-1], -1), -1, slice(length))
