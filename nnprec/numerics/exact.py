"""Error-free transformations: a float64 operation's result, and what it rounded away."""

import math

from nnprec.numerics.jit import fma, inline


@inline
def two_sum(a: float, b: float) -> tuple[float, float]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@inline
def two_product(a: float, b: float) -> tuple[float, float]:
    product = a * b
    return product, fma(a, b, -product)


@inline
def normalized(high: float, low: float) -> tuple[float, float]:
    """The double-double high + low, for a `low` that is no larger. An infinite `high` stands."""
    low = low if abs(low) < math.inf else 0.0
    total = high + low if low != 0 else high
    return total, low - (total - high) if abs(total) < math.inf else 0.0
