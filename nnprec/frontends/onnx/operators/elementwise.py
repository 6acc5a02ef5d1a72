"""Elementwise arithmetic, comparisons, casts and activations, and the softmax family."""

import inspect
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import OPERATORS, VersionedCall, operator
from nnprec.frontends.shared.dtypes import BOOL, converted, is_float
from nnprec.frontends.shared.registry import Call, choose, primitive
from nnprec.graph.tensor import Axes, Tensor
from nnprec.numerics.formats import FORMATS
from nnprec.ops import activations, elementwise
from nnprec.ops.elementwise import (
    POWERS,
    at_most,
    clip,
    is_infinite,
    is_nan,
    maximum,
    remainder,
    sign,
    truncate,
    truncated_divide,
    truncated_remainder,
)

_PRIMITIVES = "Neg Abs Sqrt Floor Exp Expm1 Log Log1p Erf Sin Cos Atan Tanh"

for _name in _PRIMITIVES.split():
    operator(_name)(primitive(_name.lower()))
for _name in ("Ceil", "Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    operator(_name)(getattr(elementwise, _name.lower()))
operator("Round")(primitive("rint"))
operator("Or")(maximum)
operator("IsNaN", returns=BOOL)(is_nan)
operator("Relu")(activations.relu)
operator("Sigmoid")(activations.sigmoid)
operator("HardSwish")(activations.hard_swish)
operator("Mish")(activations.mish)


@operator()
def Add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@operator()
def Sub(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@operator()
def Mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operator()
def Div(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    return a / b if is_float(call.dtype) else truncated_divide(truncate(a), truncate(b))


@operator()
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not (a.integer and b.integer):
        raise ValueError("it is supported only on integers")
    return truncated_remainder(a, b) if fmod else remainder(a, b)


@operator()
def Pow(x: Tensor, exponent: Tensor, *, call: Call) -> Tensor:
    if exponent.constant and exponent.node.size == 1:
        power = POWERS.get(call.known(exponent).item())
        if power:
            return power(x.with_rank(exponent.ndim))
    return x.apply("pow", exponent)


@operator()
def Sign(x: Tensor) -> Tensor:
    return x.apply("equal", x).select(sign(x), x)


@operator()
def Reciprocal(x: Tensor) -> Tensor:
    return 1.0 / x


@operator()
def Max(*terms: Tensor) -> Tensor:
    return reduce(maximum, terms)


@operator()
def Min(*terms: Tensor) -> Tensor:
    return -Max(*(-x for x in terms))


@operator()
def Sum(*terms: Tensor) -> Tensor:
    return reduce(Add, terms)


@operator()
def Mean(*terms: Tensor) -> Tensor:
    return Sum(*terms) / Fraction(len(terms))


@operator()
def Clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return clip(x, min, max)


# Comparisons and selection. Booleans are the integers 0 and 1.


@operator(returns=BOOL)
def Equal(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("equal", b)


@operator(returns=BOOL)
def Less(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@operator(returns=BOOL)
def Greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator(returns=BOOL)
def LessOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return at_most(a, b)


@operator(returns=BOOL)
def GreaterOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return LessOrEqual(b, a)


@operator(returns=BOOL)
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = (x > 0).select(int(bool(detect_positive)), int(bool(detect_negative)))
    return And(wanted, is_infinite(x))


@operator()
def Not(x: Tensor) -> Tensor:
    return 1 - x


@operator()
def And(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operator()
def Xor(a: Tensor, b: Tensor) -> Tensor:
    return Not(Equal(a, b))


@operator(returns=1)
def Where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return condition.select(a, b)


# Casts. Rounding to a floating-point type is what nnprec measures, so it is not in the graph: the
# layer only declares the type. Rounding to an integer type is part of the function, and so is
# saturation.


@operator()
def Cast(
    x: Tensor, *, to: int = 0, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    if not is_float(call.dtype):
        return converted(x, call.dtype)
    return saturated(uncast(x), call) if saturate and call.dtype.itemsize == 1 else x


@operator(returns=1)
def CastLike(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", call: Call
) -> Tensor:
    return Cast(x, saturate=saturate, call=call)


def uncast(x: Tensor) -> Tensor:
    """x with no cast on entry, which `--dtype declared` would round to this layer's 8 bits."""
    return x.builder.emit("reshape", (x,), x.shape, integer=x.integer, rank=x.ndim)


def saturated(x: Tensor, call: Call) -> Tensor:
    largest = call.builder.literal(FORMATS[call.dtype.name].largest)
    return clip(x, -largest, largest)


# Activations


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
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, alpha, beta)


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
def Softmax(x: Tensor, *, axis: int | None = None, call: VersionedCall) -> Tensor:
    return activations.softmax(x, _softmax_axes(x, axis, call.opset))


@operator()
def LogSoftmax(x: Tensor, *, axis: int | None = None, call: VersionedCall) -> Tensor:
    return activations.log_softmax(x, _softmax_axes(x, axis, call.opset))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> Axes:
    if opset >= 13:
        return -1 if axis is None else axis
    return range(normalize_axis_index(1 if axis is None else axis, x.ndim), x.ndim)


# Activations that another operator's attributes name, as those of FusedConv and LSTM do


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _clip(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return clip(x, alpha, beta)


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return activations.tanh(x * beta) * alpha


_STANDARD = "Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh"
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{name.lower(): OPERATORS[name].function for name in _STANDARD.split()},
    "thresholdedrelu": ThresholdedRelu,
    "affine": _affine,
    "clip": _clip,
    "scaledtanh": _scaled_tanh,
}


def activation_named(name: str, constants: Mapping[str, list[float]]) -> Callable[[Tensor], Tensor]:
    """It removes the constants that it takes, such as the first "alpha", from their lists."""
    function = _BY_NAME[choose("the activation", name.lower(), *sorted(_BY_NAME))]
    keys = [key for key in inspect.signature(function).parameters if constants.get(key)]
    return partial(function, **{key: constants[key].pop(0) for key in keys})
