"""Elementwise arithmetic."""

from fractions import Fraction

from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.integers import converted
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.devices import BOTH, NARROW_NUMBERS, NARROW_STEPS, kernel_has
from nnprec.frontends.torch.operators.registry import as_tensor, operator
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops import arithmetic
from nnprec.ops.integers import floor_divide, truncate, truncated_divide
from nnprec.precision.modes import CPU, CUDA, on

# fmod is exact, as a - n b is in float64 for narrower operands.
_REMAINDER = KernelArithmetic(numbers="storage", steps="float64")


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
    return a - floor_divide(a, b) * b


@operator()
def fmod(a: Operand, b: Operand, *, call: Call) -> Tensor:
    a, b = _promoted(call, a, b)
    kernel_has(a, _REMAINDER, *BOTH)
    return a - truncated_divide(a, b) * b


@operator("pow")
def power(x: Operand, exponent: Operand, *, call: Call) -> Tensor:
    x, to_the = _promoted(call, x, exponent)
    if not isinstance(exponent, Tensor) and exponent in arithmetic.POWERS:
        if exponent in (3, -2):  # these take two steps
            kernel_has(x, NARROW_STEPS, CUDA, *on(CPU, "bfloat16"))
        return arithmetic.POWERS[float(exponent)](x)
    if is_float(call.dtype):
        kernel_has(x, NARROW_NUMBERS, *BOTH)
        return x.apply("pow", to_the)
    return ((to_the < 0) > abs(x).apply("equal", 1)).select(0, x.apply("pow", abs(to_the)))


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


@operator("maximum", "max.other")
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("maximum", b)


@operator("prims::fmax")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a < b, arithmetic.is_nan(a)).select(b, a)


@operator("prims::fmin")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return -fmax(-a, -b)


@operator("clamp", "clip", "hardtanh")
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    return arithmetic.clip(x, low, high)


@operator()
def clamp_min(x: Tensor, low: Operand) -> Tensor:
    return arithmetic.clip(x, low, None)


@operator()
def clamp_max(x: Tensor, high: Operand) -> Tensor:
    return arithmetic.clip(x, None, high)


@operator("round")
def nearest(x: Tensor, *, decimals: int = 0) -> Tensor:
    unit = Fraction(10) ** abs(decimals)
    if decimals > 0:
        return (x * unit).apply("rint") / unit
    return (x / unit).apply("rint") * unit if decimals else x.apply("rint")


@operator()
def floor(x: Tensor) -> Tensor:
    return x.apply("floor")


@operator()
def trunc(x: Tensor) -> Tensor:
    return truncate(x) if x.integer else (x < 0).select(arithmetic.ceil(x), floor(x))


operator("neg")(Tensor.__neg__)
operator("abs")(Tensor.__abs__)
operator("minimum", "min.other")(arithmetic.minimum)
operator("sign", "sgn")(arithmetic.sign)
operator()(arithmetic.ceil)


def _terms(call: Call, a: Operand, b: Operand, alpha: float) -> tuple[Tensor, Tensor]:
    """a and alpha b. A CPU rounds each number to the tensor's type: 273.15 to 273.25 in float16."""
    a, b = _promoted(call, a, b)
    kernel_has(a, NARROW_NUMBERS, CPU)
    return a, b if alpha == 1 else b * alpha


def _promoted(call: Call, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Integers are first rounded to the result's type, if that is a floating-point one."""
    a, b = (call.builder.load(as_tensor(x, call)) for x in (a, b))
    return (a.to_float(), b.to_float()) if is_float(call.dtype) else (a, b)
