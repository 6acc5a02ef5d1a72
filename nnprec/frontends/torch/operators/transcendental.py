"""Exponentials, logarithms and trigonometry."""

import math
from functools import partial

from nnprec.frontends.torch.operators.devices import NARROW_STEPS, kernel_has
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Tensor
from nnprec.ops import transcendental
from nnprec.ops.arithmetic import clip
from nnprec.precision.modes import CPU


def _primitive(name: str, x: Tensor) -> Tensor:
    return x.apply(name)


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan"):
    operator(_name)(partial(_primitive, _name))
for _name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2", "hypot"):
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
def logit(x: Tensor, eps: float | None) -> Tensor:
    kernel_has(x, NARROW_STEPS, CPU)
    x = x.to_float()
    if eps is not None and eps >= 0:
        x = (x < eps).select(eps, clip(x, None, 1.0 - x.builder.scalar(eps)))
    return (x / (1.0 - x)).apply("log")
