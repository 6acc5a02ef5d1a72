"""Elementwise arithmetic and tests that are no primitives. Booleans are the integers 0 and 1."""

import math
from collections.abc import Callable

from nnprec.graph.tensor import Operand, Tensor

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


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else (x < low).select(low, x)
    return x if high is None else (x > high).select(high, x)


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


def at_most(a: Tensor, b: Operand) -> Tensor:
    return (a < b).apply("maximum", a.apply("equal", b))


def at_least(a: Tensor, b: Operand) -> Tensor:
    return (a > b).apply("maximum", a.apply("equal", b))
