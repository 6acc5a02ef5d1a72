"""The primitives on intervals. Every result is rounded outward, and an exact 0 stays 0.

A NaN at either end means that nothing is known, as where an operand leaves a function's domain.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from nnprec.graph.flow import moved
from nnprec.graph.movement import has_rows
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import PRIMITIVES, Fact, Kind
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS, product

STEP_ERROR = 2.0**-49  # relative: the most by which one step in float64 errs, a library's included
_TERM_ERROR = 2.0**-52  # and a sum, for each of its terms
INFINITY = 1e200  # stands for an infinite constant, such as a pool's padding
LARGEST = 1e150  # that a step may compute with, so that the stand-in is only moved and compared


@dataclass(frozen=True, slots=True)
class Interval:
    low: Array
    high: Array

    @classmethod
    def of(cls, value: Interval | Array | float) -> Interval:
        if isinstance(value, Interval):
            return value
        return cls(point := np.asarray(value, np.float64), point)

    @classmethod
    def within(cls, radius: Array | float) -> Interval:
        return cls(-np.asarray(radius), np.asarray(radius))

    @property
    def size(self) -> Array:
        """The largest magnitude."""
        return np.maximum(-self.low, self.high)

    @property
    def width(self) -> Array:
        return np.asarray(self.high - self.low)

    @property
    def middle(self) -> Array:
        return np.asarray(self.low / 2 + self.high / 2)

    @property
    def is_zero(self) -> Array:
        return np.asarray((self.low == 0) & (self.high == 0))

    @property
    def is_nonzero(self) -> Array:
        return np.asarray((self.low > 0) | (self.high < 0))

    def each(self, function: Callable[[Array], Array]) -> Interval:
        """For a function that never falls."""
        return Interval(function(self.low), function(self.high))

    def outward(self) -> Interval:
        return Interval(
            self.low - np.abs(self.low) * STEP_ERROR, self.high + np.abs(self.high) * STEP_ERROR
        )

    def on_multiples_of(self, step: float) -> Interval:
        """For values that are known to be multiples of a power of two. A 0 is one of infinity."""
        if math.isinf(step):
            return self
        return Interval(np.ceil(self.low / step) * step, np.floor(self.high / step) * step)

    def where(self, condition: Array, otherwise: Interval | float) -> Interval:
        other = Interval.of(otherwise)
        return Interval(
            np.where(condition, self.low, other.low), np.where(condition, self.high, other.high)
        )

    def __and__(self, other: Interval) -> Interval:
        """Of a value that lies in both."""
        return Interval(np.fmax(self.low, other.low), np.fmin(self.high, other.high))

    def __or__(self, other: Interval) -> Interval:
        """Of one that lies in either."""
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __add__(self, value: Interval | Array | float) -> Interval:
        other = Interval.of(value)
        return Interval(self.low + other.low, self.high + other.high).outward()

    def __sub__(self, value: Interval | Array | float) -> Interval:
        return self + -Interval.of(value)

    def __rsub__(self, value: float) -> Interval:
        return -self + value

    def __mul__(self, value: Interval | Array | float) -> Interval:
        if value is self:
            return abs(self).each(np.square).outward()
        other = Interval.of(value)
        return _around([a * b for a in (self.low, self.high) for b in (other.low, other.high)])

    def __truediv__(self, value: Interval | Array | float) -> Interval:
        other = Interval.of(value)
        ends = [a / b for a in (self.low, self.high) for b in (other.low, other.high)]
        return _around(ends).where(other.is_nonzero, math.nan)

    def __rtruediv__(self, value: float) -> Interval:
        return Interval.of(value) / self

    def __abs__(self) -> Interval:
        return Interval(np.maximum(np.maximum(self.low, -self.high), 0.0), self.size)

    __radd__ = __add__
    __rmul__ = __mul__


ZERO = Interval.of(0.0)


def _around(ends: Sequence[Array]) -> Interval:
    return Interval(reduce(np.minimum, ends), reduce(np.maximum, ends)).outward()


def _truth(surely: Array, perhaps: Array) -> Interval:
    return Interval(surely.astype(np.float64), perhaps.astype(np.float64))


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    return a.where(condition.is_nonzero, b.where(condition.is_zero, a | b))


def _pow(x: Interval, exponent: Interval) -> Interval:
    """It is monotonic in each operand, on either side of x = 0."""
    whole = (exponent.low == exponent.high) & (exponent.low == np.rint(exponent.low))
    bases = x.low, x.high, np.clip(0.0, x.low, x.high)
    found = _around([a**b for a in bases for b in (exponent.low, exponent.high)])
    defined = (whole | (x.low >= 0)) & (x.is_nonzero | (exponent.low >= 0))
    return found.where(defined, math.nan)


def _wave(name: str, crest: float, x: Interval) -> Interval:
    """A sine or a cosine, which is 1 at `crest` turns, and -1 half a turn later."""
    turns, ends = x / math.tau - crest, _around([*map(FUNCTIONS[name], (x.low, x.high))])

    def passes(part: float) -> Array:
        shifted = turns - part
        return np.asarray(np.ceil(shifted.low) <= shifted.high)

    return Interval(np.where(passes(0.5), -1.0, ends.low), np.where(passes(0.0), 1.0, ends.high))


def _rising(name: str, *operands: Interval) -> Interval:
    lows, highs = [x.low for x in operands], [x.high for x in operands]
    found = Interval(np.asarray(FUNCTIONS[name](*lows)), np.asarray(FUNCTIONS[name](*highs)))
    return found if PRIMITIVES[name].exact else found.outward()


def _summed(name: str, x: Interval) -> Interval:
    slack = FUNCTIONS[name](x.size) * (x.low.shape[-1] * _TERM_ERROR)
    return x.each(FUNCTIONS[name]) + Interval.within(slack)


def _dot(a: Interval, b: Interval, bias: Interval = ZERO) -> Interval:
    """From middles m and radii r: a b is within |ma| rb + ra |b| of ma mb."""
    slack = (a.low.shape[-1] + 4) * _TERM_ERROR
    radius = product(a.width / 2 + slack * a.size, b.size)
    if b.low is not b.high:
        radius = radius + product(np.abs(a.middle), b.width / 2)
    return Interval.of(product(a.middle, b.middle)) + Interval.within(radius * (1 + slack)) + bias


RULES: dict[str, Callable[..., Interval]] = {
    **{name: partial(_rising, name) for name, x in PRIMITIVES.items() if x.has(Fact.RISING)},
    "add": Interval.__add__,
    "sub": Interval.__sub__,
    "mul": Interval.__mul__,
    "div": Interval.__truediv__,
    "per": lambda total, inverse, count: total * inverse,
    "neg": Interval.__neg__,
    "abs": Interval.__abs__,
    "pow": _pow,
    "sin": partial(_wave, "sin", 0.25),
    "cos": partial(_wave, "cos", 0.0),
    "select": _select,
    "less": lambda a, b: _truth(a.high < b.low, ~(a.low >= b.high)),
    "equal": lambda a, b: _truth((a - b).is_zero, ~(a - b).is_nonzero),
    "sum": partial(_summed, "sum"),
    "cumsum": partial(_summed, "cumsum"),
    "dot": _dot,
}


def apply(node: Node, operands: Sequence[Interval]) -> Interval:
    """A step's exact result."""
    if node.kind is Kind.IDENTITY:
        return operands[0]
    if node.op == "take":
        return _taken(node, *operands)
    if node.kind is Kind.MOVEMENT:
        lows, highs = [x.low for x in operands], [x.high for x in operands]
        return Interval(moved(node, lows, lows[-1]), moved(node, highs, lows[-1]))
    found = RULES[node.op](*operands)
    return found.on_multiples_of(1.0) if is_whole(node) else found


def _taken(node: Node, table: Interval, indices: Interval) -> Interval:
    """An index that is in doubt may pick any row, and one that may be out of range gives NaN."""
    inside = has_rows(table.low, indices.low) & has_rows(table.low, indices.high)
    known = inside & (indices.low == indices.high)
    picked = table.each(lambda ends: moved(node, [ends], np.where(known, indices.low, 0)))
    any_row = Interval(table.low.min(-2, keepdims=True), table.high.max(-2, keepdims=True))
    return picked.where(known[..., None], any_row).where(inside[..., None], math.nan)


def is_whole(node: Node) -> bool:
    """A quotient or a power may be marked as an integer only so that no format rounds it."""
    return node.integer and node.op not in ("div", "pow")


def slope(node: Node, position: int, operands: Sequence[Interval]) -> Interval:
    """Every slope that an elementwise step has in one operand. At a kink, those of both sides."""
    rule = node.primitive.slopes[position]
    if not callable(rule):
        return Interval.of(rule or 0.0)

    def step(name: str, *args: Interval | float) -> Interval:
        return RULES[name](*map(Interval.of, args))

    return Interval.of(rule(step, RULES[node.op](*operands), *operands))


def carried(
    node: Node,
    exact: Sequence[Interval],
    simulated: Sequence[Interval],
    errors: Sequence[Interval],
    changes: bool = True,
) -> Interval:
    """What an elementwise step makes of its operands' errors, by the mean value theorem.

    Nothing is known where an error `changes` a decision.
    """
    between = [x | s for x, s in zip(exact, simulated, strict=True)]
    total = ZERO
    for position, error in enumerate(errors):
        if error.is_zero.all():
            continue
        if not node.primitive.decides and node.primitive.slopes[position] is not None:
            total += (slope(node, position, between) * error).where(~error.is_zero, 0.0)
        elif changes:
            total = total.where(error.is_zero, math.nan)
    return total
