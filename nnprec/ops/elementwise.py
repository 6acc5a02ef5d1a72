"""Elementwise functions that are no primitives. Booleans are the integers 0 and 1."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from nnprec.graph.tensor import Operand, Tensor

# To more digits than any reference needs.
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")

# Kernels compute these powers without calling pow.
POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1.0 / x.apply("sqrt"),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


def square_root(value: Fraction | int) -> Fraction:
    return Fraction(math.isqrt(int(value * 4**256)), 2**256)


SQRT_HALF = square_root(Fraction(1, 2))
SQRT_2_OVER_PI = square_root(2 / PI)


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else (x < low).select(low, x)
    return x if high is None else (x > high).select(high, x)


def plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def maximum(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("maximum", b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return -(-a).apply("maximum", -b)


def ceil(x: Tensor) -> Tensor:
    return -(-x).apply("floor")


def sign(x: Tensor) -> Tensor:
    """0 for NaN."""
    return (x > 0) - (x < 0)


def is_nonzero(x: Tensor) -> Tensor:
    return 1 - x.apply("equal", 0)


def is_nan(x: Tensor) -> Tensor:
    return 1 - x.apply("equal", x)


def is_infinite(x: Tensor) -> Tensor:
    return abs(x).apply("equal", x.builder.literal(math.inf))


def nan_as_largest(x: Tensor) -> Tensor:
    return x if x.integer else is_nan(x).select(math.inf, x)


def at_most(a: Tensor, b: Operand) -> Tensor:
    return (a < b).apply("maximum", a.apply("equal", b))


def at_least(a: Tensor, b: Operand) -> Tensor:
    return (a > b).apply("maximum", a.apply("equal", b))


# Exact arithmetic on integers, and the ways into them


def truncate(x: Tensor) -> Tensor:
    if x.integer:
        return x
    size = abs(x).to_integer()
    return (x < 0.0).select(-size, size)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    shape = np.broadcast_shapes(a.shape, b.shape)
    operands = a.with_rank(len(shape)), b.with_rank(len(shape))
    # Marked as an integer, the quotient escapes rounding.
    return a.builder.emit("div", operands, shape, integer=True).apply("floor")


def truncated_divide(a: Tensor, b: Tensor) -> Tensor:
    size = floor_divide(abs(a), abs(b))
    return (a * b < 0).select(-size, size)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of b, as Python's."""
    return a - floor_divide(a, b) * b


def truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of a, as C's."""
    return a - truncated_divide(a, b) * b


def wrap(x: Tensor, lowest: int, highest: int) -> Tensor:
    """x as a two's complement type of that range holds it."""
    period = x.builder.literal(highest - lowest + 1, integer=True)
    return x - floor_divide(x - lowest, period) * period


# Trigonometric and hyperbolic functions, in forms that do not cancel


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
