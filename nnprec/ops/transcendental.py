"""The trigonometric and hyperbolic functions that are no primitives, without cancellation."""

import math

from nnprec.graph.tensor import Tensor


def tan(x: Tensor) -> Tensor:
    return x.apply("sin") / x.apply("cos")


def asin(x: Tensor) -> Tensor:
    return (x / (1.0 + ((1.0 - x) * (1.0 + x)).apply("sqrt"))).apply("atan") * 2.0


def acos(x: Tensor) -> Tensor:
    return ((1.0 - x) / (1.0 + x)).apply("sqrt").apply("atan") * 2.0


def sinh(x: Tensor) -> Tensor:
    return (x.apply("expm1") - (-x).apply("expm1")) * 0.5


def cosh(x: Tensor) -> Tensor:
    return (x.apply("exp") + (-x).apply("exp")) * 0.5


def asinh(x: Tensor) -> Tensor:
    negative = x < 0.0
    size = negative.select(-x, x)
    large = size > 1.0
    # Each branch squares a number that is at most 1, so neither overflows.
    near, far = large.select(0.0, size), large.select(size, 1.0)
    inverse = 1.0 / far
    result = large.select(
        far.apply("log") + (1.0 + inverse * inverse).apply("sqrt").apply("log1p"),
        (near + near * near / (1.0 + (1.0 + near * near).apply("sqrt"))).apply("log1p"),
    )
    return negative.select(-result, result)


def acosh(x: Tensor) -> Tensor:
    excess = x - 1.0
    return (excess + excess.apply("sqrt") * (x + 1.0).apply("sqrt")).apply("log1p")


def atanh(x: Tensor) -> Tensor:
    return (x.apply("log1p") - (-x).apply("log1p")) * 0.5


def hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b).apply("sqrt")


def atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = y.apply("equal", 0).select(0.0, (y / x).apply("atan"))
    return (x < 0).select(angle + (y < 0).select(-math.pi, math.pi), angle)
