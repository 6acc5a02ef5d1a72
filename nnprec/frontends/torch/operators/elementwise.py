"""Elementwise arithmetic, functions, comparisons and activations, and the softmax family."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from nnprec.frontends.shared.dtypes import BOOL, converted, is_float
from nnprec.frontends.shared.registry import Call, primitive
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    NARROW_NUMBERS,
    NARROW_STEPS,
    as_tensor,
    kernel_has,
    operator,
    total_stored_on,
)
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import activations, elementwise
from nnprec.ops.elementwise import (
    at_least,
    at_most,
    clip,
    floor_divide,
    is_infinite,
    is_nan,
    is_nonzero,
    maximum,
    truncate,
    truncated_divide,
)
from nnprec.ops.indexing import along, on_axis
from nnprec.precision.modes import CPU, CUDA, on

# fmod is exact, as a - n b is in float64 for narrower operands.
_REMAINDER = KernelArithmetic(numbers="storage", steps="float64")

_Binary = Callable[[Tensor, Tensor], Tensor]

_BITS = 53  # float64 holds no more of an integer
_COMPARISONS: dict[str, _Binary] = {
    "eq": lambda a, b: a.apply("equal", b),
    "ne": lambda a, b: 1 - a.apply("equal", b),
    "lt": Tensor.__lt__,
    "gt": Tensor.__gt__,
    "le": at_most,
    "ge": at_least,
}
_GATES: dict[str, _Binary] = {
    "and": Tensor.__mul__,
    "or": maximum,
    "xor": _COMPARISONS["ne"],
}


@operator()
def to(x: Tensor, *, call: Call) -> Tensor:
    """To or from an integer type. A cast between floating-point types is no kernel of ours."""
    return converted(x, call.dtype)


@operator("add", "prims::add")
def add(a: Operand, b: Operand, alpha: float = 1, *, call: Call) -> Tensor:
    a, b = _terms(call, a, b, alpha)
    return a + b


@operator("sub", "prims::sub")
def sub(a: Operand, b: Operand, alpha: float = 1, *, call: Call) -> Tensor:
    a, b = _terms(call, a, b, alpha)
    return a - b


@operator()
def rsub(a: Tensor, b: Operand, alpha: float = 1, *, call: Call) -> Tensor:
    return sub(b, a, alpha, call=call)


@operator("mul", "prims::mul")
def mul(a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = _promoted(call, a, b)
    return a * b


@operator()
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None, call: Call) -> Tensor:
    by_tensor, (a, b) = isinstance(b, Tensor), _promoted(call, a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc" and by_tensor and is_float(call.dtype):
        kernel_has(a, NARROW_STEPS, *BOTH)
        return trunc(a / b)
    return (floor_divide if rounding_mode == "floor" else truncated_divide)(a, b)


@operator("floor_divide")
def floored(a: Operand, b: Operand, *, call: Call) -> Tensor:
    return floor_divide(*_promoted(call, a, b))


@operator()
def remainder(a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = _promoted(call, a, b)
    kernel_has(a, _REMAINDER, *BOTH)
    return elementwise.remainder(a, b)


@operator()
def fmod(a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = _promoted(call, a, b)
    kernel_has(a, _REMAINDER, *BOTH)
    return elementwise.truncated_remainder(a, b)


@operator("pow")
def power(x: Operand, exponent: Operand, *, call: Call) -> Tensor:
    x, to_the = _promoted(call, x, exponent)
    if not isinstance(exponent, Tensor) and exponent in elementwise.POWERS:
        if exponent in (3, -2):  # these take two steps
            kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "bfloat16"))
        return elementwise.POWERS[float(exponent)](x)
    if is_float(call.dtype):
        kernel_has(x, NARROW_NUMBERS, *BOTH)
        return x.apply("pow", to_the)
    is_fraction = (to_the < 0) > abs(x).apply("equal", 1)  # a negative power, and not of 1 or -1
    return is_fraction.select(0, x.apply("pow", abs(to_the)))


@operator()
def square(x: Tensor) -> Tensor:
    return x * x


@operator()
def reciprocal(x: Tensor) -> Tensor:
    return 1.0 / x


@operator()
def rsqrt(x: Tensor) -> Tensor:
    return 1.0 / x.apply("sqrt")


@operator()
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return x + a * value * b


@operator()
def lerp(start: Tensor, end: Tensor, weight: Operand, *, call: Call) -> Tensor:
    """From the nearer end, which is then exact."""
    weight, span = as_tensor(weight, call), end - start
    return (abs(weight) < 0.5).select(start + weight * span, end - span * (1.0 - weight))


@operator("prims::fmax")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a < b, is_nan(a)).select(b, a)


@operator("prims::fmin")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return -fmax(-a, -b)


@operator("clamp", "clip", "hardtanh")
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    return clip(x, low, high)


@operator()
def clamp_min(x: Tensor, low: Operand) -> Tensor:
    return clip(x, low, None)


@operator()
def clamp_max(x: Tensor, high: Operand) -> Tensor:
    return clip(x, None, high)


@operator("round")
def nearest(x: Tensor, *, decimals: int = 0) -> Tensor:
    unit = Fraction(10) ** abs(decimals)
    if decimals > 0:
        return (x * unit).apply("rint") / unit
    return (x / unit).apply("rint") * unit if decimals else x.apply("rint")


@operator()
def trunc(x: Tensor) -> Tensor:
    return truncate(x) if x.integer else (x < 0).select(elementwise.ceil(x), x.apply("floor"))


for _name in ("neg", "abs", "floor"):
    operator(_name, f"prims::{_name}")(primitive(_name))
operator("maximum", "max.other")(maximum)
operator("minimum", "min.other")(elementwise.minimum)
operator("sign", "sgn")(elementwise.sign)
operator()(elementwise.ceil)


def _terms(call: Call, a: Operand, b: Operand, alpha: float) -> tuple[Tensor, Tensor]:
    """a and alpha b. A CPU rounds each number to the tensor's type: 273.15 to 273.25 in float16."""
    a, b = _promoted(call, a, b)
    kernel_has(a, NARROW_NUMBERS, CPU)
    return a, b if alpha == 1 else b * alpha


def _promoted(call: Call, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Integers are first rounded to the result's type, if that is a floating-point one."""
    a, b = (call.builder.load(as_tensor(x, call)) for x in (a, b))
    return (a.to_float(), b.to_float()) if is_float(call.dtype) else (a, b)


# Exponentials, logarithms and trigonometry

for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan"):
    operator(_name)(primitive(_name))
for _name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2", "hypot"):
    operator(_name)(getattr(elementwise, _name))


@operator()
def exp2(x: Tensor) -> Tensor:
    return x.builder.elementwise("pow", 2.0, x)


@operator()
def log2(x: Tensor) -> Tensor:
    return x.apply("log") / math.log(2)


@operator()
def log10(x: Tensor) -> Tensor:
    return x.apply("log") / math.log(10)


@operator()
def logit(x: Tensor, eps: float | None) -> Tensor:
    kernel_has(x, NARROW_STEPS, CPU)
    x = x.to_float()
    if eps is not None and eps >= 0:
        x = (x < eps).select(eps, clip(x, None, 1.0 - x.builder.scalar(eps)))
    return (x / (1.0 - x)).apply("log")


# Comparisons and selection. Booleans are the integers 0 and 1.


def _compare(compare: _Binary, a: Tensor, b: Operand, *, call: Call) -> Tensor:
    """A number is first rounded to the tensor's type, so that x == 0.1 can hold."""
    if not isinstance(b, Tensor) and not a.integer:
        b = call.builder.cast(call.builder.literal(float(b)), Role.READ)
    return compare(a, as_tensor(b, call))


def _logical(gate: _Binary, a: Tensor, b: Tensor) -> Tensor:
    return gate(is_nonzero(a), is_nonzero(b))


def _bitwise(gate: _Binary, a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = as_tensor(a, call), as_tensor(b, call)
    if call.dtype == BOOL:
        return gate(a, b)
    units = 2.0 ** np.arange(min(8 * call.dtype.itemsize + 1, _BITS))
    shifted = (floor_divide(x.reshape(*x.shape, 1), call.indices(units)) for x in (a, b))
    bits = gate(*(x - floor_divide(x, call.indices(2)) * 2 for x in shifted))
    return (bits * call.indices(np.append(units[:-1], -units[-1]))).sum()  # two's complement


for _name, _function in _COMPARISONS.items():
    operator(_name)(partial(_compare, _function))
for _name, _function in _GATES.items():
    operator(f"logical_{_name}")(partial(_logical, _function))
    operator(f"bitwise_{_name}", f"__{_name}__")(partial(_bitwise, _function))
operator("isnan")(is_nan)
operator("isinf")(is_infinite)


@operator("isfinite", "prims::isfinite")
def isfinite(x: Tensor) -> Tensor:
    return 1 - is_nan(x) - is_infinite(x)


@operator("signbit", "prims::signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0).apply("maximum", 1.0 / x < 0)  # 1 / -0 is negative


@operator()
def logical_not(x: Tensor) -> Tensor:
    return x.apply("equal", 0)


@operator()
def bitwise_not(x: Tensor, *, call: Call) -> Tensor:
    return (1 if call.dtype == BOOL else -1) - x


@operator("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "prims::where")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return condition.select(a, b)


@operator()
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return mask.select(value, x)


# Activations

operator()(activations.relu)
operator()(activations.leaky_relu)
operator()(activations.sigmoid)
operator()(activations.silu)
operator()(activations.mish)
operator("hardsigmoid")(activations.hard_sigmoid)
operator("hardswish")(activations.hard_swish)


@operator()
def relu6(x: Tensor) -> Tensor:
    return clip(x, 0, 6)


@operator()
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return activations.leaky_relu(x, on_axis(x, 1, slopes))


operator("_prelu_kernel")(activations.leaky_relu)


@operator()
def rrelu(x: Tensor, lower: float, upper: float, training: bool, _: Any) -> Tensor:
    if training:
        raise ValueError("it is random even in eval()")
    return activations.leaky_relu(x, (lower + upper) / 2)


@operator()
def threshold(x: Tensor, limit: Operand, value: Operand) -> Tensor:
    return at_most(x, limit).select(value, x)


@operator()
def softshrink(x: Tensor, limit: float) -> Tensor:
    kernel_has(x, NARROW_NUMBERS, CUDA)
    return x - clip(x, -limit, limit)


@operator()
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    y = activations.elu(x, alpha, 1 / input_scale)
    return y if scale == 1 else y * scale


@operator()
def celu(x: Tensor, alpha: float) -> Tensor:
    return activations.elu(x, alpha, alpha)


@operator()
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gelu(x) if approximate == "none" else activations.gelu_tanh(x)


@operator()
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    y = activations.softplus(scaled)
    return (scaled > threshold).select(x, y if beta == 1 else y / beta)


@operator("log_sigmoid", "log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> list[Tensor]:
    """A CPU saves the exponential."""
    return [-activations.softplus(-x), (-abs(x)).apply("exp")]


@operator()
def glu(x: Tensor, axis: int) -> Tensor:
    half = x.shape[axis] // 2
    return along(x, axis, slice(half)) * activations.sigmoid(along(x, axis, slice(half, None)))


@operator("softmax", "_softmax")
def stable_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return activations.softmax(x.with_rank(1).to_float(), axis)


@operator("_safe_softmax")
def safe_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    return activations.softmax_or_zeros(x.with_rank(1).moveaxis(axis, -1)).moveaxis(-1, axis)


@operator("log_softmax", "_log_softmax")
def log_softmax(x: Tensor, axis: int, _: Any) -> Tensor:
    """Along the last axis, a CPU stores each row's sum and its logarithm."""
    x = x.with_rank(1).to_float()
    if axis % x.ndim < x.ndim - 1:
        return activations.log_softmax(x, axis)
    shifted, store = x - x.max(), total_stored_on(CPU)
    return shifted - store(store(shifted.apply("exp").sum()).apply("log"))
