"""The arithmetics of the reference, and the step that runs a node in any of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from nnprec.graph import movement
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics import double_double, float64
from nnprec.numerics.arrays import Array
from nnprec.numerics.multiprecision import Multiprecision


@dataclass(frozen=True, eq=False)
class Arithmetic:
    name: str
    digits: float
    lift: Callable[[Array | float | Fraction], Array]  # into this arithmetic
    lower: Callable[[Array], Array]  # out of it, to float64 or double-double
    functions: Mapping[str, Callable[..., Array]]
    dps: int = 0  # of mpmath
    take: Callable[..., Array] = movement.take

    def __reduce__(self) -> tuple[Any, ...]:
        return _arithmetic_named, (self.name, self.dps)

    def step(self, node: Node, args: list[Array]) -> Array:
        if node.op == "constant":
            # A parameter is lifted by its cast, so only the rows taken from a table ever are.
            return np.asarray(node.value) if node.is_parameter else self.lift(node.value)
        if node.kind is Kind.IDENTITY:
            return self.lift(args[0])
        if node.primitive.indexed:
            args = [args[0], self.lower(args[1]).real]
        if node.op == "take":
            return self.take(node, *args)
        if (move := node.primitive.move) and node.primitive.has(Fact.OVERLAPS):
            return move(node, *args, self.functions["add"])
        if move := node.primitive.move:
            return move(node, *args)
        if node.op == "per":
            return np.asarray(self.functions["div"](args[0], args[2]))
        return np.asarray(self.functions[node.op](*args))


FLOAT64 = Arithmetic("float64", 16.0, float64.lift, np.asarray, float64.FUNCTIONS)
DOUBLE_DOUBLE = Arithmetic(
    "double-double", 32.0, double_double.lift, np.asarray, double_double.FUNCTIONS
)


def multiprecision(dps: int) -> Arithmetic:
    """Its results are compared as double-doubles, so they count for no more digits than those."""
    numbers = Multiprecision(dps)
    digits = min(dps, DOUBLE_DOUBLE.digits)
    return Arithmetic("mpmath", digits, numbers.lift, numbers.lower, numbers.functions, dps)


def _arithmetic_named(name: str, dps: int) -> Arithmetic:
    return {x.name: x for x in (FLOAT64, DOUBLE_DOUBLE)}.get(name) or multiprecision(dps)
