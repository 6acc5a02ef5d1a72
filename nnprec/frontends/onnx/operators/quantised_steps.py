"""ONNX Runtime's other kernels for codes: each restores its operands, computes, and quantises."""

from dataclasses import replace

from nnprec.frontends.onnx.operators import activations, fused, recurrent, windows
from nnprec.frontends.onnx.operators.codes import (
    DequantizeLinear,
    DynamicQuantizeLinear,
    requantised,
)
from nnprec.frontends.onnx.operators.registry import MICROSOFT, VersionedCall, operator
from nnprec.frontends.shared.dtypes import FLOAT
from nnprec.frontends.shared.registry import Call, Ints
from nnprec.graph.tensor import Tensor, concat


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
    return requantised(activations.Sigmoid(x), scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearLeakyRelu(
    *ports: Tensor | None, alpha: float = 0.01, purpose: str = "both", call: Call
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    return requantised(activations.LeakyRelu(x, alpha=alpha), scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearSoftmax(
    *ports: Tensor | None, opset: int, axis: int = -1, purpose: str = "both", call: VersionedCall
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = activations.Softmax(x, axis=axis, call=replace(call, opset=opset))
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearGlobalAveragePool(
    *ports: Tensor, channels_last: int = 0, purpose: str = "both", call: Call
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = x.mean(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return requantised(y, scale, zero, purpose, call)


@operator(namespace=MICROSOFT)
def QLinearAveragePool(
    *ports: Tensor | None,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
    purpose: str = "both",
    call: Call,
) -> Tensor:
    (x,), scale, zero = _restored(ports)
    y = windows.AveragePool(
        x.moveaxis(-1, 1) if channels_last else x,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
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
    return fused.EmbedLayerNormalization(
        ids, segment_ids, words, places, segments, gamma, beta, mask, epsilon=epsilon, call=call
    )


@operator(namespace=MICROSOFT)
def DynamicQuantizeLSTM(
    *ports: Tensor | None,
    activations: recurrent.Names = (),
    activation_alpha: recurrent.Floats = (),
    activation_beta: recurrent.Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    call: Call,
) -> list[Tensor]:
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

    return recurrent.LSTM(
        x,
        weights(w, w_scale, w_zero),
        weights(r, r_scale, r_zero),
        *optional,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
        operand=quantised,
    )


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
