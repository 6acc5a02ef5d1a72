"""Activations, and the softmax family."""

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import VersionedCall, operator
from nnprec.frontends.shared.registry import choose
from nnprec.graph.tensor import Axes, Tensor
from nnprec.ops import activations, softmax


@operator()
def Relu(x: Tensor) -> Tensor:
    return activations.relu(x)


@operator()
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@operator()
def PRelu(x: Tensor, slope: Tensor, *, call: VersionedCall) -> Tensor:
    if call.opset < 7:
        raise ValueError("it is supported from opset 7")
    return activations.leaky_relu(x, slope)


@operator()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).select(x, 0.0)


@operator()
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return (x < -lambd).select(x + bias, (x > lambd).select(x - bias, 0.0))


@operator()
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@operator()
def Selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return activations.elu(x, alpha) * gamma


@operator()
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha, alpha)


@operator()
def Sigmoid(x: Tensor) -> Tensor:
    return activations.sigmoid(x)


@operator()
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, alpha, beta)


@operator()
def HardSwish(x: Tensor) -> Tensor:
    return x * activations.hard_sigmoid(x)


@operator()
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.silu(x) if alpha == 1 else x * activations.sigmoid(x * alpha)


@operator()
def SwiGLU(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Swish(gate, alpha=alpha) * x


@operator()
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    exact = choose("approximate", approximate, "none", "tanh") == "none"
    return activations.gelu(x) if exact else activations.gelu_tanh(x)


@operator()
def GeGLU(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return Gelu(gate, approximate=approximate) * x


@operator()
def Softplus(x: Tensor) -> Tensor:
    return activations.softplus(x)


@operator()
def Softsign(x: Tensor) -> Tensor:
    return x / (1.0 + abs(x))


@operator()
def Mish(x: Tensor) -> Tensor:
    return activations.mish(x)


@operator()
def Softmax(x: Tensor, *, axis: int | None = None, call: VersionedCall) -> Tensor:
    return softmax.softmax(x, _softmax_axes(x, axis, call.opset))


@operator()
def LogSoftmax(x: Tensor, *, axis: int | None = None, call: VersionedCall) -> Tensor:
    return softmax.log_softmax(x, _softmax_axes(x, axis, call.opset))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> Axes:
    if opset >= 13:
        return -1 if axis is None else axis
    return range(normalize_axis_index(1 if axis is None else axis, x.ndim), x.ndim)
