"""Elementwise arithmetic."""

from fractions import Fraction
from functools import reduce

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.shared.registry import Call
from nnprec.graph.tensor import Tensor
from nnprec.ops.arithmetic import POWERS, ceil, clip, sign
from nnprec.ops.integers import floor_divide, truncate, truncated_divide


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
    return a - (truncated_divide(a, b) if fmod else floor_divide(a, b)) * b


@operator()
def Pow(x: Tensor, exponent: Tensor, *, call: Call) -> Tensor:
    if exponent.constant and exponent.node.size == 1:
        power = POWERS.get(call.known(exponent).item())
        if power:
            return power(x.with_rank(exponent.ndim))
    return x.apply("pow", exponent)


@operator()
def Neg(x: Tensor) -> Tensor:
    return -x


@operator()
def Abs(x: Tensor) -> Tensor:
    return abs(x)


@operator()
def Sign(x: Tensor) -> Tensor:
    return x.apply("equal", x).select(sign(x), x)


@operator()
def Reciprocal(x: Tensor) -> Tensor:
    return 1.0 / x


@operator()
def Sqrt(x: Tensor) -> Tensor:
    return x.apply("sqrt")


@operator()
def Floor(x: Tensor) -> Tensor:
    return x.apply("floor")


@operator()
def Ceil(x: Tensor) -> Tensor:
    return ceil(x)


@operator()
def Round(x: Tensor) -> Tensor:
    return x.apply("rint")


@operator()
def Max(*terms: Tensor) -> Tensor:
    return reduce(lambda a, b: a.apply("maximum", b), terms)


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
