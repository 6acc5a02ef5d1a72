"""Exponentials, logarithms and trigonometry."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.graph.tensor import Tensor
from nnprec.ops import transcendental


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
    return transcendental.tan(x)


@operator()
def Asin(x: Tensor) -> Tensor:
    return transcendental.asin(x)


@operator()
def Acos(x: Tensor) -> Tensor:
    return transcendental.acos(x)


@operator()
def Atan(x: Tensor) -> Tensor:
    return x.apply("atan")


@operator()
def Sinh(x: Tensor) -> Tensor:
    return transcendental.sinh(x)


@operator()
def Cosh(x: Tensor) -> Tensor:
    return transcendental.cosh(x)


@operator()
def Tanh(x: Tensor) -> Tensor:
    return x.apply("tanh")


@operator()
def Asinh(x: Tensor) -> Tensor:
    return transcendental.asinh(x)


@operator()
def Acosh(x: Tensor) -> Tensor:
    return transcendental.acosh(x)


@operator()
def Atanh(x: Tensor) -> Tensor:
    return transcendental.atanh(x)
