"""Exponentials, logarithms and trigonometry."""

import math
from functools import partial

from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Tensor
from nnprec.ops import transcendental


def _primitive(name: str, x: Tensor) -> Tensor:
    return x.apply(name)


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan"):
    operator(_name)(partial(_primitive, _name))
for _name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    operator(_name)(getattr(transcendental, _name))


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
def hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b).apply("sqrt")


@operator()
def atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = y.apply("equal", 0).select(0.0, (y / x).apply("atan"))
    return (x < 0).select(angle + (y < 0).select(-math.pi, math.pi), angle)
