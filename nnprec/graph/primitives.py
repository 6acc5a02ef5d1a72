"""The primitives: steps that could not be split without changing how they round.

Besides the elementwise ones here and those of `movement`, there are:

    input, constant   leaves
    cast, noise       the identity, until a simulation rounds or disturbs it
    sum, max          over the last axis, which stays with length 1
    cumsum            the running totals along the last axis
    dot               a matrix product, with an optional bias added last in the accumulator
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A partial derivative, from (f, result, *operands). `f(name, *operands)` applies a primitive, so
# one rule serves both arrays, to push errors forward, and tensors, to build a backward graph.
Partial = Callable[..., Any]


@dataclass(frozen=True)
class Elementwise:
    partials: tuple[Partial | float | None, ...]  # one per operand; None where there is no slope
    exact: bool = False  # the result fits any format that holds the operands


def _rule(*partials: Partial | float | None, exact: bool = False) -> Elementwise:
    return Elementwise(partials, exact)


ELEMENTWISE = {
    "add": _rule(1.0, 1.0),
    "sub": _rule(1.0, -1.0),
    "mul": _rule(lambda f, y, a, b: b, lambda f, y, a, b: a),
    "div": _rule(lambda f, y, a, b: 1.0 / b, lambda f, y, a, b: -y / b),
    # per(total, 1/n, n): kernels multiply by a rounded 1/n, while the reference divides by n,
    # so that its mean of equal values is exact.
    "per": _rule(lambda f, y, a, inverse, n: inverse, lambda f, y, a, inverse, n: a, None),
    "pow": _rule(
        lambda f, y, a, b: b * f("pow", a, b - 1.0), lambda f, y, a, b: y * f("log", f("abs", a))
    ),
    "sqrt": _rule(lambda f, y, x: 0.5 / y),
    "exp": _rule(lambda f, y, x: y),
    "expm1": _rule(lambda f, y, x: y + 1.0),
    "log": _rule(lambda f, y, x: 1.0 / x),
    "log1p": _rule(lambda f, y, x: 1.0 / (1.0 + x)),
    "tanh": _rule(lambda f, y, x: 1.0 - y * y),
    "erf": _rule(lambda f, y, x: 2 / math.sqrt(math.pi) * f("exp", -(x * x))),
    "sin": _rule(lambda f, y, x: f("cos", x)),
    "cos": _rule(lambda f, y, x: -f("sin", x)),
    "atan": _rule(lambda f, y, x: 1.0 / (1.0 + x * x)),
    "neg": _rule(-1.0, exact=True),
    "abs": _rule(lambda f, y, x: f("less", 0.0, x) - f("less", x, 0.0), exact=True),
    "maximum": _rule(
        lambda f, y, a, b: f("less", b, a), lambda f, y, a, b: 1 - f("less", b, a), exact=True
    ),
    "select": _rule(None, lambda f, y, c, a, b: c, lambda f, y, c, a, b: 1 - c, exact=True),
    "floor": _rule(None, exact=True),
    "rint": _rule(None, exact=True),
    "less": _rule(None, None, exact=True),
    "equal": _rule(None, None, exact=True),
}

COMPARISONS = frozenset({"less", "equal"})
STAIRCASES = frozenset({"floor", "rint"})
IDENTITIES = frozenset({"cast", "noise"})
ACCUMULATIONS = frozenset({"sum", "cumsum", "dot"})
