"""Kernels that work on codes.

Products add them up as integers, and scale afterwards. The others restore their operands, compute,
and quantise again.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nnprec.frontends.onnx.operators.attention import packed_attention
from nnprec.frontends.onnx.operators.codes import (
    DequantizeLinear,
    DynamicQuantizeLinear,
    requantised,
    spread,
)
from nnprec.frontends.onnx.operators.contrib import EmbedLayerNormalization
from nnprec.frontends.onnx.operators.elementwise import Softmax
from nnprec.frontends.onnx.operators.linear import AveragePool, Conv
from nnprec.frontends.onnx.operators.recurrent import LSTM
from nnprec.frontends.onnx.operators.registry import MICROSOFT, VersionedCall, operator
from nnprec.frontends.shared.dtypes import FLOAT
from nnprec.frontends.shared.registry import Call
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.activations import leaky_relu, sigmoid
from nnprec.ops.elementwise import plus
from nnprec.ops.linear import matmul

_INT32 = np.dtype(np.int32)


@operator(returns=_INT32)
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """A list of zero points is by row of a, and by column of b."""
    return matmul(*_alike(_centred(a, a_zero, -2), _centred(b, b_zero, -1)))


@operator(returns=_INT32, extends=Conv)
def ConvInteger(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return Conv(*_alike(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0)), **attributes)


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
    return plus(y, bias)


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
    y = plus(total, bias) * (a_scale * b_scale * alpha)
    return y if scale is None else requantised(y, scale, zero, purpose, call)


@operator(returns=7, extends=Conv)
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
    purpose: str = "both",
    call: Call,
    **attributes: Any,
) -> Tensor:
    total = ConvInteger(x, weight, x_zero, weight_zero, **attributes)
    total = total if bias is None else total + spread(bias, total, 1)
    y = total * spread(x_scale * weight_scale, total, 1)
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=2, extends=packed_attention)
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
    **attributes: Any,
) -> list[Tensor]:
    qkv = MatMulIntegerToFloat(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return packed_attention(qkv, mask_index, past, **attributes)


def _along(factors: Tensor, x: Tensor, axis: int) -> Tensor:
    return factors if factors.ndim > 1 else spread(factors, x, axis)


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return codes if zero is None else codes - _along(zero, codes, axis)


def _alike(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Stored codes that meet those of an activation are a product's weights like any others."""
    return (a, b) if a.integer and b.integer else (a.to_float(), b.to_float())


# ONNX Runtime's other kernels


@operator(namespace=MICROSOFT)
def QLinearAdd(*ports: Tensor | None, purpose: str = "both", call: Call) -> Tensor:
    (a, b), scale, zero = _restored(ports, 2)
    return requantised(a + b, scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearMul(*ports: Tensor | None, purpose: str = "both", call: Call) -> Tensor:
    (a, b), scale, zero = _restored(ports, 2)
    return requantised(a * b, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=1)
def QLinearWhere(*ports: Tensor, purpose: str = "both", call: Call) -> Tensor:
    (a, b), scale, zero = _restored(ports[1:], 2)
    return requantised(ports[0].select(a, b), scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=1)
def QLinearConcat(*ports: Tensor, axis: int, purpose: str = "both", call: Call) -> Tensor:
    parts, scale, zero = _restored((*ports[2:], *ports[:2]), len(ports) // 3)
    return requantised(concat(parts, axis), scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearSigmoid(*ports: Tensor | None, purpose: str = "both", call: Call) -> Tensor:
    (x,), scale, zero = _restored(ports)
    return requantised(sigmoid(x), scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearLeakyRelu(
    *ports: Tensor | None, alpha: float = 0.01, purpose: str = "both", call: Call
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    return requantised(leaky_relu(x, alpha), scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearSoftmax(
    *ports: Tensor | None, opset: int, axis: int = -1, purpose: str = "both", call: VersionedCall
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = Softmax(x, axis=axis, call=replace(call, opset=opset))
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearGlobalAveragePool(
    *ports: Tensor, channels_last: int = 0, purpose: str = "both", call: Call
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = x.mean(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, extends=AveragePool)
def QLinearAveragePool(
    *ports: Tensor | None,
    channels_last: int = 0,
    purpose: str = "both",
    call: Call,
    **attributes: Any,
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = AveragePool(x.moveaxis(-1, 1) if channels_last else x, **attributes)
    return requantised(y.moveaxis(1, -1) if channels_last else y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT, returns=FLOAT)
def QEmbedLayerNormalization(
    *ports: Tensor | None, epsilon: float = 1e-12, call: Call
) -> list[Tensor]:
    """Ids, segment ids, five tables of codes, a mask, their five scales and their zero points."""
    ids, segment_ids, *codes, mask = ports[:8]
    words, places, segments, gamma, beta = (
        None if x is None or scale is None else DequantizeLinear(x, scale, zero)
        for x, scale, zero in zip(codes, ports[8:13], ports[13:], strict=True)
    )
    if not (ids and words and places and gamma and beta):
        raise ValueError("an input is missing")
    return EmbedLayerNormalization(
        ids, segment_ids, words, places, segments, gamma, beta, mask, epsilon=epsilon, call=call
    )


@operator(namespace=MICROSOFT, extends=LSTM)
def DynamicQuantizeLSTM(*ports: Tensor | None, call: Call, **attributes: Any) -> list[Tensor]:
    """LSTM's inputs, with codes for its transposed weights; then their scales and zero points."""
    x, w, r, *optional = ports[:8]
    w_scale, w_zero, r_scale, r_zero = ports[8:]
    if not (x and w and r and w_scale and w_zero and r_scale and r_zero):
        raise ValueError("an input is missing")

    def weights(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = (codes.shape[0], 1, -1)
        return ((codes - zero.reshape(*shape)) * scale.reshape(*shape)).mT

    def quantised(value: Tensor) -> Tensor:
        return DequantizeLinear(*DynamicQuantizeLinear(value, purpose="storage", call=call))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return LSTM(x, w, r, *optional, operand=quantised, **attributes)


def _restored(
    ports: tuple[Tensor | None, ...], count: int = 1
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """From (codes, scale, zero point) for each operand, and the result's scale and zero point."""
    *given, scale, zero = (*ports, None)[: 3 * count + 2]
    triples = zip(given[::3], given[1::3], given[2::3], strict=False)
    operands = [DequantizeLinear(x, own, shift) for x, own, shift in triples if x and own]
    if len(operands) != count or scale is None or len(ports) > 3 * count + 2:
        raise ValueError(f"it takes {3 * count + 2} inputs, of which only zero points are optional")
    return operands, scale, zero
