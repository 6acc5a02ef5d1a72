"""The primitives: steps that could not be split without changing how they round.

Each has one record here. Readings and analyses ask the record, so they serve a new primitive too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Any

from nnprec.graph import movement
from nnprec.numerics.arrays import Array


class Kind(Enum):
    """What a primitive does to values."""

    LEAF = auto()
    IDENTITY = auto()  # until a simulation rounds or disturbs the value
    MOVEMENT = auto()
    CHOICE = auto()  # each result is one of the operands' values
    SIGN = auto()  # or that value with another sign
    STAIRCASE = auto()
    COMPARISON = auto()
    ADDITION = auto()
    PRODUCT = auto()
    FUNCTION = auto()


class Reach(Enum):
    """Which of the operands' values one value of the result is made from."""

    PLACE = auto()  # those at its own place, after broadcasting
    ROW = auto()  # all along the last axis, which stays with length 1
    PREFIX = auto()  # those up to its place on the last axis
    MATRIX = auto()  # a row of the first, a column of the second, and its place in any bias
    MOVED = auto()  # those that the record's `move` puts there


class Fact(Flag):
    """What else an analysis must know. The tests hold each to the primitive's arithmetic."""

    NONE = 0
    LINEAR = auto()  # its slopes carry errors of any size exactly
    WHOLE = auto()  # whole numbers give whole numbers
    RISING = auto()  # it never falls as an operand rises
    IEEE = auto()  # processors round it correctly
    OVERFLOWS = auto()  # finite operands can give a result past the range
    UNDERFLOWS = auto()  # and nonzero ones a result below it
    PARTIAL = auto()  # not defined for some finite operands, besides at a pole
    STEEP_AT_ZERO = auto()  # its slope is infinite where the last operand is 0
    LINEAR_AT_ZERO = auto()  # f(x) is about as large as x, for a small x
    CROSSES_ZERO = auto()  # f(x) = 0 for some x that is not
    AMPLIFIES = auto()  # large operands make its condition number, |x f'(x) / f(x)|, large
    EXPONENTIAL = auto()  # it grows as exp(x) on one side, and levels off on the other
    SATURATES = auto()  # it is 1 or -1, in float64, from a moderate |x| on
    VIEW = auto()  # NumPy copies nothing
    REORDERS = auto()  # a view that a reshape must then copy
    OVERLAPS = auto()  # a movement that adds where values meet, with the `add` that it is given


# A partial derivative, from (f, result, *operands). `f(name, *operands)` applies a primitive, so
# one rule serves both arrays, to push errors forward, and tensors, to build a backward graph.
# A constant slope is 1.0 or -1.0, which takes no product. None means that the operand has none.
Slope = Callable[..., Any] | float | None


@dataclass(frozen=True)
class Primitive:
    kind: Kind
    facts: Fact = Fact.NONE
    reach: Reach = Reach.PLACE
    slopes: tuple[Slope, ...] = ()  # of an elementwise one, for each operand
    values: tuple[int, ...] | None = None  # the operands that are no condition, index or count
    pole: float | None = None  # the last operand at which the result is infinite
    library_loss: int = 0  # the bits that libraries' float32 and float64 versions may get wrong
    move: Callable[..., Array] | None = None  # from (node, *operands)
    adjoint: str = ""  # the movement that takes gradients back, with the same attributes

    def has(self, facts: Fact) -> bool:
        """Any of them."""
        return bool(self.facts._value_ & facts._value_)  # `value` is a slow property

    @cached_property
    def elementwise(self) -> bool:
        """It computes each value from those at the same place."""
        return bool(self.slopes)

    @cached_property
    def accumulates(self) -> bool:
        """It adds up many terms, in an accumulator."""
        return self.kind in (Kind.ADDITION, Kind.PRODUCT) and self.reach is not Reach.PLACE

    @cached_property
    def copies(self) -> bool:
        """It computes nothing."""
        return self.kind in (Kind.IDENTITY, Kind.MOVEMENT)

    @cached_property
    def keeps_sizes(self) -> bool:
        """Each result is one of the operands' values, perhaps with another sign."""
        return self.copies or self.kind in (Kind.CHOICE, Kind.SIGN)

    @cached_property
    def decides(self) -> bool:
        """Its result jumps, so an operand's error changes it wholly or not at all."""
        return self.kind in (Kind.STAIRCASE, Kind.COMPARISON)

    @cached_property
    def exact(self) -> bool:
        """The result has no more digits than the operands."""
        return self.keeps_sizes or self.decides

    @cached_property
    def indexed(self) -> bool:
        """A movement whose second operand holds row numbers."""
        return self.kind is Kind.MOVEMENT and self.values is not None


def _each(kind: Kind, facts: Fact, *slopes: Slope, **others: Any) -> Primitive:
    return Primitive(kind, facts, slopes=slopes, **others)


def _function(facts: Fact, *slopes: Slope, library_loss: int = 1, **others: Any) -> Primitive:
    return _each(Kind.FUNCTION, facts, *slopes, library_loss=library_loss, **others)


def _movement(move: Callable[..., Array], facts: Fact = Fact.NONE, **others: Any) -> Primitive:
    return Primitive(Kind.MOVEMENT, facts | Fact.LINEAR, Reach.MOVED, move=move, **others)


_ADDS = Fact.LINEAR | Fact.WHOLE | Fact.OVERFLOWS
_SCALES = Fact.OVERFLOWS | Fact.UNDERFLOWS
_GROWS = Fact.RISING | Fact.EXPONENTIAL | Fact.OVERFLOWS | Fact.AMPLIFIES
_SQUASHES = Fact.RISING | Fact.SATURATES | Fact.LINEAR_AT_ZERO
_OSCILLATES = Fact.CROSSES_ZERO | Fact.AMPLIFIES

PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive(Kind.LEAF),
    "constant": Primitive(Kind.LEAF),
    "cast": Primitive(Kind.IDENTITY, Fact.LINEAR | Fact.VIEW),
    "noise": Primitive(Kind.IDENTITY, Fact.LINEAR | Fact.VIEW),
    # Arithmetic
    "add": _each(Kind.ADDITION, _ADDS | Fact.RISING | Fact.IEEE, 1.0, 1.0),
    "sub": _each(Kind.ADDITION, _ADDS | Fact.IEEE, 1.0, -1.0),
    "sum": Primitive(Kind.ADDITION, _ADDS | Fact.RISING, Reach.ROW),
    "cumsum": Primitive(Kind.ADDITION, _ADDS | Fact.RISING, Reach.PREFIX),
    "mul": _each(
        Kind.PRODUCT, _SCALES | Fact.WHOLE | Fact.IEEE, lambda f, y, a, b: b, lambda f, y, a, b: a
    ),
    "div": _each(
        Kind.PRODUCT,
        _SCALES | Fact.IEEE | Fact.STEEP_AT_ZERO,
        lambda f, y, a, b: 1.0 / b,
        lambda f, y, a, b: -y / b,
        pole=0.0,
    ),
    # per(total, 1/n, n): kernels multiply by a rounded 1/n, while the reference divides by n,
    # so that its mean of equal values is exact.
    "per": _each(
        Kind.PRODUCT,
        Fact.LINEAR | Fact.IEEE,
        lambda f, y, a, inverse, n: inverse,
        lambda f, y, a, inverse, n: a,
        None,
        values=(0, 1),
    ),
    # dot(a, b, bias): the bias is optional, and is added in the accumulator.
    "dot": Primitive(Kind.PRODUCT, Fact.WHOLE | Fact.OVERFLOWS, Reach.MATRIX),
    # Functions
    "pow": _function(
        _SCALES | Fact.WHOLE | Fact.PARTIAL | Fact.AMPLIFIES,
        lambda f, y, a, b: b * f("pow", a, b - 1.0),
        lambda f, y, a, b: y * f("log", f("abs", a)),
    ),
    "sqrt": _function(
        Fact.RISING | Fact.IEEE | Fact.PARTIAL | Fact.STEEP_AT_ZERO,
        lambda f, y, x: 0.5 / y,
        library_loss=0,
    ),
    "exp": _function(_GROWS | Fact.UNDERFLOWS, lambda f, y, x: y),
    "expm1": _function(_GROWS | Fact.LINEAR_AT_ZERO, lambda f, y, x: y + 1.0),
    "log": _function(
        Fact.RISING | Fact.PARTIAL | Fact.STEEP_AT_ZERO | Fact.CROSSES_ZERO,
        lambda f, y, x: 1.0 / x,
        pole=0.0,
    ),
    "log1p": _function(
        Fact.RISING | Fact.PARTIAL | Fact.LINEAR_AT_ZERO, lambda f, y, x: 1.0 / (1.0 + x), pole=-1.0
    ),
    "tanh": _function(_SQUASHES, lambda f, y, x: 1.0 - y * y, library_loss=2),
    "erf": _function(
        _SQUASHES, lambda f, y, x: 2 / math.sqrt(math.pi) * f("exp", -(x * x)), library_loss=3
    ),
    "sin": _function(_OSCILLATES | Fact.LINEAR_AT_ZERO, lambda f, y, x: f("cos", x)),
    "cos": _function(_OSCILLATES, lambda f, y, x: -f("sin", x)),
    "atan": _function(Fact.RISING | Fact.LINEAR_AT_ZERO, lambda f, y, x: 1.0 / (1.0 + x * x)),
    # Exact steps
    "neg": _each(Kind.SIGN, Fact.LINEAR | Fact.WHOLE, -1.0),
    "abs": _each(Kind.SIGN, Fact.WHOLE, lambda f, y, x: f("less", 0.0, x) - f("less", x, 0.0)),
    "maximum": _each(
        Kind.CHOICE,
        Fact.RISING | Fact.WHOLE,
        lambda f, y, a, b: f("less", b, a),
        lambda f, y, a, b: 1 - f("less", b, a),
    ),
    "max": Primitive(Kind.CHOICE, Fact.RISING | Fact.WHOLE, Reach.ROW),
    "select": _each(
        Kind.CHOICE,
        Fact.LINEAR | Fact.WHOLE,
        None,
        lambda f, y, c, a, b: c,
        lambda f, y, c, a, b: 1 - c,
        values=(1, 2),
    ),
    "floor": _each(Kind.STAIRCASE, Fact.RISING | Fact.WHOLE, 1.0),  # the slope on average
    "rint": _each(Kind.STAIRCASE, Fact.RISING | Fact.WHOLE, 1.0),
    "less": _each(Kind.COMPARISON, Fact.WHOLE, None, None),
    "equal": _each(Kind.COMPARISON, Fact.WHOLE, None, None),
    # Movement
    "reshape": _movement(movement.reshape),
    "transpose": _movement(movement.transpose, Fact.VIEW | Fact.REORDERS),
    "broadcast": _movement(movement.broadcast, Fact.VIEW),
    "concat": _movement(movement.concat),
    "slice": _movement(movement.sliced, Fact.VIEW, adjoint="unslice"),
    "unslice": _movement(movement.unslice, adjoint="slice"),
    "take": _movement(movement.take, values=(0,), adjoint="scatter_add"),
    "scatter_add": _movement(movement.scatter_add, Fact.OVERLAPS, values=(0,), adjoint="take"),
    "windows": _movement(movement.windows, Fact.VIEW | Fact.REORDERS, adjoint="overlap_add"),
    "overlap_add": _movement(movement.overlap_add, Fact.OVERLAPS, adjoint="windows"),
}
