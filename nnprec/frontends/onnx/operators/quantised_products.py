"""Products of codes, which kernels add up as integers and scale afterwards."""

from typing import Any

import numpy as np

from nnprec.frontends.onnx.operators.codes import DynamicQuantizeLinear, requantised, spread
from nnprec.frontends.onnx.operators.fused_attention import MASK_FILTER_VALUE, packed_attention
from nnprec.frontends.onnx.operators.registry import MICROSOFT, operator
from nnprec.frontends.onnx.operators.windows import Conv
from nnprec.frontends.shared.dtypes import FLOAT
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor
from nnprec.ops.linear import matmul

INT32 = np.dtype(np.int32)


@operator(returns=INT32)
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """A list of zero points is by row of a, and by column of b."""
    return matmul(*_alike(_centred(a, a_zero, -2), _centred(b, b_zero, -1)))


@operator(returns=INT32)
def ConvInteger(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    return Conv(
        *_alike(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@operator(namespace=MICROSOFT, returns=FLOAT)
def MatMulIntegerToFloat(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = MatMulInteger(a, b, a_zero, b_zero) * (_along(a_scale, a, -2) * _along(b_scale, b, -1))
    return y if bias is None else y + bias


@operator(namespace=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    call: Call,
) -> Tensor:
    codes, scale, zero = DynamicQuantizeLinear(a, purpose="storage", call=call)
    return MatMulIntegerToFloat(codes, b, scale, b_scale, zero, b_zero, bias)


@operator(returns=7)
def QLinearMatMul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    purpose: str = "both",
    call: Call,
) -> Tensor:
    y = MatMulIntegerToFloat(a, b, a_scale, b_scale, a_zero, b_zero)
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=8)
def QGemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    purpose: str = "both",
    call: Call,
) -> Tensor:
    """The bias is in the product's own scale. With no scale of its own, the result is no code."""
    total = MatMulInteger(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    y = (total if bias is None else total + bias) * (a_scale * b_scale * alpha)
    return y if scale is None else requantised(y, scale, zero, purpose, call)


@operator(returns=7)
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    purpose: str = "both",
    call: Call,
) -> Tensor:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "group": group}
    geometry |= {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    total = ConvInteger(x, weight, x_zero, weight_zero, **geometry)
    total = total if bias is None else total + spread(bias, total, 1)
    y = total * spread(x_scale * weight_scale, total, 1)
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=2)
def QAttention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    return packed_attention(
        MatMulIntegerToFloat(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias),
        mask_index,
        past,
        num_heads=num_heads,
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _along(factors: Tensor, x: Tensor, axis: int) -> Tensor:
    return factors if factors.ndim > 1 else spread(factors, x, axis)


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return codes if zero is None else codes - _along(zero, codes, axis)


def _alike(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Stored codes that meet those of an activation are a product's weights like any others."""
    return (a, b) if a.integer and b.integer else (a.to_float(), b.to_float())
