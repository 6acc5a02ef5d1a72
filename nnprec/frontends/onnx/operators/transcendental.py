"""Exponentials, logarithms and trigonometry. Those that are not primitives avoid cancellation."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.graph.tensor import Tensor


@operator()
def Exp(x: Tensor) -> Tensor:
    return x.apply("exp")


@operator()
def Expm1(x: Tensor) -> Tensor:
    return x.apply("expm1")


@operator()
def Log(x: Tensor) -> Tensor:
    return x.apply("log")


@operator()
def Log1p(x: Tensor) -> Tensor:
    return x.apply("log1p")


@operator()
def Erf(x: Tensor) -> Tensor:
    return x.apply("erf")


@operator()
def Sin(x: Tensor) -> Tensor:
    return x.apply("sin")


@operator()
def Cos(x: Tensor) -> Tensor:
    return x.apply("cos")


@operator()
def Tan(x: Tensor) -> Tensor:
    return Sin(x) / Cos(x)


@operator()
def Asin(x: Tensor) -> Tensor:
    return Atan(x / (1.0 + ((1.0 - x) * (1.0 + x)).apply("sqrt"))) * 2.0


@operator()
def Acos(x: Tensor) -> Tensor:
    return Atan(((1.0 - x) / (1.0 + x)).apply("sqrt")) * 2.0


@operator()
def Atan(x: Tensor) -> Tensor:
    return x.apply("atan")


@operator()
def Sinh(x: Tensor) -> Tensor:
    return (Expm1(x) - Expm1(-x)) * 0.5


@operator()
def Cosh(x: Tensor) -> Tensor:
    return (Exp(x) + Exp(-x)) * 0.5


@operator()
def Tanh(x: Tensor) -> Tensor:
    return x.apply("tanh")


@operator()
def Asinh(x: Tensor) -> Tensor:
    negative = x < 0.0
    size = negative.select(-x, x)
    large = size > 1.0
    # Each branch squares a number that is at most 1, so neither overflows.
    near, far = large.select(0.0, size), large.select(size, 1.0)
    inverse = 1.0 / far
    result = large.select(
        Log(far) + Log1p((1.0 + inverse * inverse).apply("sqrt")),
        Log1p(near + near * near / (1.0 + (1.0 + near * near).apply("sqrt"))),
    )
    return negative.select(-result, result)


@operator()
def Acosh(x: Tensor) -> Tensor:
    excess = x - 1.0
    return Log1p(excess + excess.apply("sqrt") * (x + 1.0).apply("sqrt"))


@operator()
def Atanh(x: Tensor) -> Tensor:
    return (Log1p(x) - Log1p(-x)) * 0.5
