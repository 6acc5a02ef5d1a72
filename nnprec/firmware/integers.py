"""Fixed-point arithmetic as expressions of C's integers.

Each expression knows its least and its largest value, for any input whatever. Those bounds choose
its C type, so nothing can overflow, and they drop each clamp that could never act.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.numerics.rules import Mode, Order, Rounding


class NoIntegerForm(Exception):
    """A step that integers cannot repeat bit for bit. The cause follows the layer's name."""

    def __init__(self, cause: str, hint: str | None = None) -> None:
        self.cause, self.hint = cause, hint


@dataclass(eq=False)
class Memory:
    """An array in C: the caller's input, constants, or a buffer."""

    purpose: str  # a word for its name
    size: int
    low: int
    high: int
    values: Array | None = None  # of constants
    point: int | None = None  # of constants that stand for fractions


@dataclass(frozen=True, eq=False, kw_only=True)
class Expression:
    args: tuple["Expression", ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Integer(Expression):
    """From `low` to `high`, it stands for itself times 2^-point. If those are equal, a literal."""

    low: int
    high: int
    point: int

    @property
    def bits(self) -> int:
        return signed_bits(self.low, self.high)


@dataclass(frozen=True, eq=False, kw_only=True)
class Formula(Integer):
    """An operator with `{0}` and `{1}` for its operands, or else a helper's name."""

    text: str
    kind: Literal["operator", "test", "call"] = "operator"
    room: int = 0  # bits that it needs on the way, if they are more than its operands have


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Integer):
    memory: Memory
    places: Array  # for each value of the tensor
    offsets: Array | None = None  # inside a `Loop`, what each of its turns adds to the place


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry(Integer):
    """The constant whose index is the only operand."""

    memory: Memory


@dataclass(frozen=True, eq=False, kw_only=True)
class RunningTotal(Integer):
    """A `Loop`'s total so far or, where two runs are merged, the `earlier` run's."""

    earlier: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Integer):
    """Its operands are the first total, the total after one more term and, with an `order`, the
    total of two runs.
    """

    terms: int
    order: Order | None = None
    counted: int = 0  # terms that the first total holds already


@dataclass(frozen=True, eq=False, kw_only=True)
class Quotient(Expression):
    """Of its two operands, the second positive. It becomes an `Integer` when it is rounded."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Either(Expression):
    """A condition and two choices, which must each be rounded since one is a `Quotient`."""


def signed_bits(low: int, high: int) -> int:
    return max(high, -low - 1, 0).bit_length() + 1


def codes_of(format: Format) -> tuple[int, int]:
    return round(format.lowest / format.smallest), round(format.largest / format.smallest)


def literal(value: int, point: int = 0) -> Integer:
    return Integer(low=value, high=value, point=point)


def is_literal(x: Expression) -> bool:
    return type(x) is Integer


def whole(x: Expression) -> Integer:
    if not isinstance(x, Integer):
        hint = "set `compute` to a fixed-point format, or `constants` for a number such as 0.01"
        raise NoIntegerForm("computes with a fraction that is not rounded first", hint)
    return x


def loaded(memory: Memory, places: Array, point: int) -> Load:
    return Load(low=memory.low, high=memory.high, point=point, memory=memory, places=places)


def constants(purpose: str, values: Array, point: int | None = None) -> Memory:
    codes = np.asarray(values, np.int64).ravel()
    return Memory(purpose, codes.size, int(codes.min()), int(codes.max()), codes, point)


def entry(memory: Memory, index: Integer, point: int) -> Integer:
    return Entry(args=(index,), low=memory.low, high=memory.high, point=point, memory=memory)


def parts_of(x: Expression) -> Iterator[Expression]:
    """Itself and all that it is made of, once each."""
    seen, todo = {x}, [x]
    while todo:
        yield (part := todo.pop())
        todo += [arg for arg in dict.fromkeys(reversed(part.args)) if arg not in seen]
        seen.update(part.args)


def loads_of(x: Expression) -> list[Load]:
    return [part for part in parts_of(x) if isinstance(part, Load)]


def moved(x: Expression, move: Callable[[Array], Array]) -> Expression:
    """A movement changes only the places that values are loaded from."""
    done: dict[Expression, Expression] = {}

    def visit(part: Expression) -> Expression:
        if part not in done:
            if isinstance(part, Load):
                done[part] = replace(part, places=move(part.places))
            else:
                done[part] = replace(part, args=tuple(map(visit, part.args))) if part.args else part
        return done[part]

    return visit(x)


def _formula(text: str, args: tuple[Integer, ...], low: int, high: int, point: int) -> Integer:
    if low == high:
        return literal(low, point)
    kind: Literal["operator", "call"] = "call" if text.isidentifier() else "operator"
    return Formula(text=text, kind=kind, args=args, low=low, high=high, point=point)


def _operands(x: Expression, text: str) -> tuple[Integer, ...]:
    """None, unless it is this formula."""
    return tuple(map(whole, x.args)) if isinstance(x, Formula) and x.text == text else ()


def _needing(x: Integer, bits: int) -> Integer:
    return replace(x, room=bits) if isinstance(x, Formula) else x


def within(x: Integer, low: int, high: int) -> Integer:
    """With tighter bounds, for which the caller has a reason."""
    return replace(x, low=max(x.low, low), high=min(x.high, high)) if x.args else x


# Exact arithmetic


def times(a: Integer, b: Integer) -> Integer:
    for one, other in ((a, b), (b, a)):
        if is_literal(one) and one.low == 1:
            return replace(other, point=a.point + b.point)
    if is_literal(b) and (inner := _operands(a, "{0} * {1}")) and is_literal(inner[1]):
        return replace(times(inner[0], literal(inner[1].low * b.low)), point=a.point + b.point)
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return _formula("{0} * {1}", (a, b), min(corners), max(corners), a.point + b.point)


def at_point(x: Integer, point: int) -> Integer:
    """With more fraction bits. C leaves the left shift of a negative number undefined."""
    return x if point == x.point else times(x, literal(1 << point - x.point, point - x.point))


def aligned(*values: Integer) -> list[Integer]:
    """Zero has any point."""
    points = [x.point for x in values if x.low or x.high] or [0]
    return [
        at_point(x, max(points)) if x.low or x.high else literal(0, max(points)) for x in values
    ]


def plus(a: Integer, b: Integer) -> Integer:
    a, b = aligned(a, b)
    if a.low == a.high == 0 or b.low == b.high == 0:
        return a if a.low or a.high else b
    if is_literal(b) and b.low < 0:
        return minus(a, negated(b))
    return _formula("{0} + {1}", (a, b), a.low + b.low, a.high + b.high, a.point)


def minus(a: Integer, b: Integer) -> Integer:
    a, b = aligned(a, b)
    if is_literal(b) and b.low <= 0:
        return plus(a, negated(b))
    return _formula("{0} - {1}", (a, b), a.low - b.high, a.high - b.low, a.point)


def negated(x: Integer) -> Integer:
    if inner := _operands(x, "-{0}"):
        return replace(inner[0], point=x.point)
    return _formula("-{0}", (x,), -x.high, -x.low, x.point)


def magnitude(x: Integer) -> Integer:
    if x.low >= 0:
        return x
    return _formula("magnitude", (x,), max(-x.high, 0), max(x.high, -x.low), x.point)


def larger(a: Integer, b: Integer) -> Integer:
    a, b = aligned(a, b)
    if a.low >= b.high or b.low >= a.high:
        return a if a.low >= b.high else b
    return _formula("larger", (a, b), max(a.low, b.low), max(a.high, b.high), a.point)


def is_less(a: Integer, b: Integer) -> Integer:
    a, b = aligned(a, b)
    if a is b or a.low >= b.high or a.high < b.low:
        return literal(int(a.high < b.low))
    return Formula(text="{0} < {1}", kind="test", args=(a, b), low=0, high=1, point=0)


def is_equal(a: Integer, b: Integer) -> Integer:
    a, b = aligned(a, b)
    if a is b or a.low == a.high == b.low == b.high:
        return literal(1)
    if a.high < b.low or b.high < a.low:
        return literal(0)
    return Formula(text="{0} == {1}", kind="test", args=(a, b), low=0, high=1, point=0)


def chosen(condition: Integer, a: Expression, b: Expression) -> Expression:
    if condition.low > 0 or condition.high < 0 or condition.low == condition.high:
        return a if condition.low or condition.high else b
    if not (isinstance(a, Integer) and isinstance(b, Integer)):
        return Either(args=(condition, a, b))
    if not (isinstance(condition, Formula) and condition.kind == "test"):
        return chosen(is_equal(condition, literal(0)), b, a)
    a, b = aligned(a, b)
    below = _operands(condition, "{0} < {1}")
    if below and below[1].low == below[1].high == 0 and below[:1] == (a,) == _operands(b, "-{0}"):
        return negated(magnitude(a))  # as a sigmoid spells it
    low, high = min(a.low, b.low), max(a.high, b.high)
    return _formula("{0} ? {1} : {2}", (condition, a, b), low, high, a.point)


def divided(a: Integer, b: Integer) -> Expression:
    if b.high < 0:
        a, b = negated(a), negated(b)
    if b.low <= 0:
        raise NoIntegerForm("may divide by zero", "a divisor needs bits enough not to round to 0")
    if is_literal(b) and b.low.bit_count() == 1:
        return replace(a, point=a.point - b.point + b.low.bit_length() - 1)
    return Quotient(args=(a, b))


# Rounding


def rounded(x: Expression, rounding: Rounding) -> Integer:
    """To a fixed-point format."""
    point, (low, high) = rounding.format.fraction_bits, codes_of(rounding.format)
    if isinstance(x, Either):
        a, b = (rounded(each, rounding) for each in x.args[1:])
        return whole(chosen(whole(x.args[0]), a, b))
    y = to_point(x, point, rounding.mode)
    if y.point < point and at_point(y, point).bits > max(signed_bits(low, high) + 1, 32):
        # Far out of range, so that is dealt with before the product could overflow.
        up = min(point - y.point, rounding.format.bits - 1)
        y = _wrapped(y, low >> up, high >> up) if rounding.wrap else y
        y = y if rounding.wrap else clamped(y, low >> up, -(-high >> up))
    y = at_point(y, point)
    return _wrapped(y, low, high) if rounding.wrap else clamped(y, low, high)


def to_point(x: Expression, point: int, mode: Mode) -> Integer:
    """With at most so many fraction bits."""
    if isinstance(x, Quotient):
        x = _long_division(whole(x.args[0]), whole(x.args[1]), point + 1)
    x = whole(x)
    if x.point <= point:
        return x
    shift = min(x.point - point, x.bits + 1)  # any more gives the same
    low, high = x.low >> shift, x.high >> shift if mode == "down" else -(-x.high >> shift)
    return _needing(_formula(f"shift_{mode}", (x, literal(shift)), low, high, point), shift + 2)


def _long_division(a: Integer, b: Integer, point: int) -> Integer:
    """To at least so many fraction bits, and then one more that is set if anything is left."""
    bits = max(point - (a.point - b.point), 0)
    low = min(a.low // b.low, a.low // b.high) << bits + 1
    high = 2 * max((a.high << bits) // b.low, (a.high << bits) // b.high) + 1
    room = max(a.bits, b.bits + 1, signed_bits(low, high))
    at_once = max(room, 32) - b.bits  # the remainder is under b, and must still fit
    args = a, b, literal(bits), literal(at_once)
    return _needing(_formula("divide", args, low, high, a.point - b.point + bits + 1), room)


def clamped(x: Integer, low: int, high: int) -> Integer:
    if x.low >= low and x.high <= high:
        return x
    ends = (min(max(end, low), high) for end in (x.low, x.high))
    return _formula("clamp", (x, literal(low), literal(high)), next(ends), next(ends), x.point)


def _wrapped(x: Integer, low: int, high: int) -> Integer:
    if x.low >= low and x.high <= high:
        return x
    if low == 0:
        return last_bits(x, high.bit_length())
    bits = signed_bits(low, high)
    return _needing(_formula("wrap", (x, literal(bits)), low, high, x.point), bits + 1)


def last_bits(x: Integer, bits: int) -> Integer:
    mask = (1 << bits) - 1
    return _formula("{0} & {1}", (x, literal(mask)), 0, mask, x.point)
