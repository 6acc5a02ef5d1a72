"""How far rounding can move each single value: the yardstick of its own place.

One rounding moves a value y by at most u |y|. Every step passes on its operands' bounds, and adds
its own, as a root of the sum of squares. So a small value has a small bound, unless it is small
through cancellation, and an exact step on exact operands has the bound 0.

This takes all errors as independent. Where they cancel, as in a recurrent cell, the bounds would
grow without end, so one simulated implementation goes along and holds them down. Where they add up,
the other draws show it, since they are measured in the same units as the runtime.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from nnprec.engine.evaluate import Walk
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation, Step
from nnprec.engine.variants import lost_bits
from nnprec.graph.flow import moved
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.float64 import FUNCTIONS, lift
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.norms import all_finite, peak
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import Accumulate, Quantize, Round, Rule
from nnprec.questions.verify.slabs import Part, goes_by_slabs, in_slabs, joined

REACH = 4.0  # bounds: a kink or a jump that is further away than this is never crossed
_WIDEST = 2.0  # the most that a stored value's bound may be, over the draw's largest error there
_FLUSHED = FLOAT32.smallest_normal  # libraries' functions give 0 for anything less
_LOST_OF_ONE = 3  # bits, as by the polynomials with which libraries compute erf or a sigmoid
_UNCHANGING = ("cast", "reshape", "broadcast")

Square = Array | None  # of each value's bound. None where all are exact, and NaN where unknown.
Bounded = tuple[Array, Square]  # with the draw's values


class Bounds:
    """For one batch, whose reference `values` gives.

    Inside a layer, even a careful kernel may round a reduction to the storage type, or a product
    before it scales or shifts it, as in a norm. With `every_step`, it may so round any step.

    A backward pass has many formulas. In each some product is rounded to the dtype, or has a saved
    factor that was, and this holds even where the model itself computes in float32.
    """

    def __init__(self, draw: Simulation, every_step: bool, values: Callable[[int], Array]) -> None:
        self._draw, self._table = draw, draw.table
        self._every_step, self._values = every_step, values
        live, graph = draw.program.live, draw.table.graph
        self._unfused = _unfused_steps(graph, live, every_step)
        self._chained = _chained_additions(graph, live)
        self._transforms = {x.layer for x in graph.nodes if x.op == "sin" and x.constant}

    def walk(self, feed: Mapping[int, Array], first: int) -> Walk[Bounded]:
        inputs: dict[int, Bounded] = {i: (x, None) for i, x in exact_inputs(feed).items()}
        step = in_slabs(self._draw.step_from(first), self._table)
        return Walk(partial(self._step, step), inputs, self._stored)

    def _stored(self, index: int) -> Bounded:
        value = self._draw.constants(index)
        return value, self._of_constant(index, value)

    def _step(self, step: Step, node: Node, operands: list[Bounded]) -> Bounded:
        value = step(node, [x for x, _ in operands])
        square = self._square(node, [x for _, x in operands])
        if square is not None and _is_stored(node) and not node.constant:
            exact, storage = self._values(node.index), self._narrowest(node).storage
            least = max(peak(exact) * 2.0**-storage.precision, storage.smallest)
            square = np.fmin(square, np.square(_WIDEST * max(peak(deviation(value, exact)), least)))
        return value, square

    def _narrowest(self, node: Node) -> Resolved:
        """Its layer's keys or, in a backward pass that the model has widened, the inputs'."""
        own, first = self._table.layers[node.layer], self._table.layers[0]
        is_widened = own.storage.bits > first.storage.bits
        return first if is_widened and self._table.graph.layers[node.layer].backward else own

    def _of_constant(self, index: int, value: Array) -> Square:
        """A stored tensor's error is known. A typical error is about half of its bound."""
        if not self._table.graph.nodes[index].args:
            return None
        exact = self._values(index).real
        bound = 2 * np.abs(value.real - exact)
        if not bound.any():
            return None
        # A mask's constant that the format cannot hold is still far below every score.
        return np.asarray(np.square(np.fmin(bound, np.abs(exact) / (2 * REACH))))

    def _square(self, node: Node, squares: list[Square]) -> Square:
        if node.index not in self._table.rules and all(x is None for x in squares):
            return None
        exact, xs = self._values(node.index), [self._values(arg).real for arg in node.args]
        if not goes_by_slabs(node, self._table):
            return self._square_at(node, exact, xs, squares)

        def in_slab(part: Part) -> Square:
            own = [None if x is None else part(x) for x in squares]
            return self._square_at(node, part(exact), [*map(part, xs)], own)

        return joined(exact.shape, in_slab)

    def _square_at(
        self, node: Node, exact: Array, xs: list[Array], squares: list[Square]
    ) -> Square:
        y, erring = exact.real, any(x is not None for x in squares)
        square = _carried(node, y, xs, squares) if erring else None
        if rule := self._table.rules.get(node.index):
            square = _total([square, self._own(node, rule, exact, xs, square)])
        if Trait.VIA_ONE in node.traits or node.primitive.has(Fact.SATURATES):
            square = _total([square, self._of_one(node)])
        if square is None or not square.any():
            return None
        if node.op == "dot" and node.layer in self._transforms:
            square = square.mean(-1, keepdims=True)  # an FFT spreads its errors over all bins
        if not all_finite(y):  # an infinity is one in every implementation
            square = np.where(np.isinf(y), 0.0, square)
        return np.broadcast_to(square, y.shape)

    def _own(self, node: Node, rule: Rule, exact: Array, xs: list[Array], carried: Square) -> Array:
        y = exact.real
        if isinstance(rule, Quantize):
            scales = np.abs(rule.scales(node, y))
            bound = np.fmax(_rounding(y / scales, rule.rounding) * scales, 0.0)
            return np.asarray(np.square(bound))
        if isinstance(rule, Round) and rule.instead is not None:
            return np.asarray(np.square(rule.instead - y))
        keys, size = self._table.layers[node.layer], y
        if _adds_two(node):  # in another order, the terms meet other partial sums
            size = np.maximum(np.maximum(np.abs(xs[0]), np.abs(xs[1])), np.abs(y))
        if _adds_many(node):
            own = _summed(node, rule, y, xs)
        else:
            bound = _rounding(size, rule.rounding, lost_bits(node, rule))
            own = np.square(bound if node.op == "cast" else np.maximum(bound, _FLUSHED))
        storing = keys.storing(keys.storage)
        if node.op == "dot" and len(xs) == 3:  # before its bias
            own = own + np.square(_rounding(y - xs[2], storing))
        elif node.index in self._chained:
            own = own + np.square(_rounding(size, storing))
        elif node.index in self._unfused:
            own = own + np.square(_rounding(y, storing))
        if node.kind is Kind.PRODUCT and (narrow := self._narrowest(node)) is not keys:
            terms = np.sqrt(_squared_terms(node, xs)) if node.op == "dot" else y
            own = own + np.square(_rounding(terms, narrow.storing(narrow.storage)))
        if carried is not None and carried.all():
            return own
        rounds = ~self._is_exact(node, rule, exact, xs)
        return np.where(rounds if carried is None else rounds | (carried != 0), own, 0.0)

    def _is_exact(self, node: Node, rule: Rule, exact: Array, xs: list[Array]) -> Array:
        """Where no implementation rounds, if the operands are exact, as where a mask applies."""
        if _adds_many(node):
            return np.array(False)
        y = exact.real
        fits = round_array(y, Rounding(rule.rounding.format)) == exact
        if node.op == "cast":
            return np.asarray(fits)
        if _adds_two(node):
            return np.asarray(fits & ((xs[0] == 0) | (xs[1] == 0)))
        if node.op == "mul":
            factors = zip(node.args, xs, strict=True)
            ones = [x == 1 for arg, x in factors if self._is_whole(arg)]
            return np.asarray(fits & reduce(np.logical_or, ones, y == 0))
        return np.asarray(y == 0)

    def _is_whole(self, index: int) -> bool:
        """A boolean mask, unlike a computed 1, which another formula may never form."""
        steps = self._table.graph.lineage(index, lambda node: node.op in _UNCHANGING)
        return any(node.integer for node in steps)

    def _of_one(self, node: Node) -> Square:
        """What a kernel gets by adding or subtracting 1 is no finer than 1 is.

        A tanh is got so only by approximate kernels, which a narrow `compute` declares.
        """
        keys = self._table.layers[node.layer]
        wide = keys.compute.holds(FLOAT32)
        if node.op == "tanh" and wide and not self._every_step:
            return None
        bound = _rounding(np.ones(()), Rounding(keys.compute if wide else FLOAT32), _LOST_OF_ONE)
        if self._every_step:
            bound = np.maximum(bound, _rounding(np.ones(()), Rounding(keys.storage)))
        return np.square(bound)


def _is_stored(node: Node) -> bool:
    """In every kernel, which a total inside a layer is not."""
    is_written = node.op == "cast" and node.role not in (Role.READ, Role.OPERANDS)
    return is_written and Trait.STORED_TOTAL not in node.traits


def _unfused_steps(graph: Graph, live: Sequence[Node], every_step: bool) -> set[int]:
    """Those that may be rounded to the storage type, besides a layer's results."""
    stored = {node.args[0] for node in live if node.role == Role.RESULT and _is_stored(node)}
    if every_step:
        return {node.index for node in live if node.op != "cast"} - stored
    scaling = (node for node in live if _adds_two(node) or node.op in ("mul", "div"))
    products = {i for node in scaling for i in node.args if graph.nodes[i].kind is Kind.PRODUCT}
    return products | ({node.index for node in live if node.op == "sum"} - stored)


def _chained_additions(graph: Graph, live: Sequence[Node]) -> set[int]:
    """Those whose stored result another layer adds to: a + b + c may be a + (b + c)."""
    chained = set()
    for node in filter(_adds_two, live):
        for arg in node.args:
            *_, term = graph.lineage(arg, lambda step: step.op == "cast")
            if _adds_two(term) and term.layer != node.layer:
                chained.add(term.index)
    return chained


def _adds_two(node: Node) -> bool:
    return node.kind is Kind.ADDITION and node.primitive.elementwise


def _adds_many(node: Node) -> bool:
    return node.primitive.accumulates or node.primitive.has(Fact.OVERLAPS)


def _rounding(y: Array, rounding: Rounding, lost: int = 0) -> Array:
    """The most that one rounding costs, if it lacks so many bits of a correct one."""
    format = rounding.format
    unit = 2.0 ** (lost - format.precision)
    if not rounding.mode.startswith("nearest"):
        unit *= 2
    least = format.smallest_normal if rounding.flush else format.smallest
    return np.asarray(np.maximum(np.abs(y, dtype=np.float64) * unit, least))


def _summed(node: Node, rule: Rule, y: Array, xs: Sequence[Array]) -> Array:
    """Each of n additions rounds a partial sum. Those wander as far as the terms' norm, and drift
    toward the total: their mean square is sum(term^2) / 2 + total^2 / 3.
    """
    if move := node.primitive.move:
        terms = move(node, np.square(lift(xs[0])), *xs[1:])
        count = move(node, np.ones(xs[0].shape), *xs[1:])
    else:
        terms, length = _squared_terms(node, xs), xs[0].shape[-1]
        count = np.arange(1, length + 1) if node.op == "cumsum" else np.array(length + 1)
    unit = rule.accumulator.unit if isinstance(rule, Accumulate) else None
    sizes = np.sqrt(terms / 2 + np.square(lift(y)) / 3)
    each = _rounding(sizes, unit.result if unit else rule.rounding)
    return np.asarray(np.square(each) * count * (sizes != 0))


def _squared_terms(node: Node, xs: Sequence[Array]) -> Array:
    return FUNCTIONS[node.op](np.square(lift(xs[0])), *map(np.square, xs[1:2]))


def _carried(node: Node, y: Array, xs: Sequence[Array], squares: Sequence[Square]) -> Square:
    """The part of a result's squared bound that comes from its operands."""
    if node.kind in (Kind.IDENTITY, Kind.SIGN) or _adds_two(node):
        return _total(squares)
    if node.kind is Kind.ADDITION:
        return FUNCTIONS[node.op](squares[0])
    if node.kind is Kind.PRODUCT:
        return _of_product(node, y, xs, squares)
    if node.kind is Kind.MOVEMENT:
        return _moved(node, xs, squares)
    reaches = [None if x is None else REACH * np.sqrt(x) for x in squares]
    if node.kind is Kind.COMPARISON:
        reach = _total(reaches)
        assert reach is not None
        return np.asarray((reach != 0) & ~(np.abs(xs[0] - xs[1]) > reach), np.float64)
    if node.op == "select":
        return _selected(xs, squares)
    changes = [_change(node, y, xs, i, x) for i, x in enumerate(reaches) if x is not None]
    whole = node.kind is Kind.STAIRCASE  # a jump is no smaller for being less likely
    return _total([np.square(x if whole else x / REACH) for x in changes])


def _change(node: Node, y: Array, xs: Sequence[Array], position: int, reach: Array) -> Array:
    """The most that a result changes, as one operand moves so far to either side."""
    function, operands = FUNCTIONS[node.op], [*map(lift, xs)]
    before, x, after = operands[:position], operands[position], operands[position + 1 :]
    low, high = (np.abs(function(*before, end, *after) - y) for end in (x - reach, x + reach))
    return np.asarray(np.fmax(low, high))  # one side may be outside the function's domain


def _of_product(node: Node, y: Array, xs: Sequence[Array], squares: Sequence[Square]) -> Square:
    multiply = FUNCTIONS["dot" if node.op == "dot" else "mul"]
    (a, b), (of_a, of_b) = xs[:2], squares[:2]
    if node.op == "div":  # a / b is a times 1 / b, whose error is that of b over b^2
        a, b = y / b, 1 / b
    parts = [squares[2] if node.op == "dot" and len(xs) == 3 else None]
    if of_a is not None:
        parts.append(multiply(of_a, np.square(b)))
    if of_b is not None:
        both = of_a if node.op == "mul" else None  # two factors of 0 may both be in doubt
        parts.append(multiply(_total([np.square(lift(a)), both]), of_b))
    return _total(parts)


def _moved(node: Node, xs: Sequence[Array], squares: Sequence[Square]) -> Array:
    """A value that is picked by an index in doubt has no known bound."""
    filled = [np.zeros(x.shape) if s is None else s for x, s in zip(xs, squares, strict=True)]
    if not node.primitive.indexed:
        return moved(node, filled, None)
    square, doubtful = moved(node, filled, xs[1]), filled[1] != 0
    if node.op == "take":
        return np.where(doubtful[..., None], np.nan, square)
    return np.full_like(square, np.nan) if doubtful.any() else square


def _selected(xs: Sequence[Array], squares: Sequence[Square]) -> Array:
    """If the condition is in doubt, either branch may be taken. At a mere kink the two meet."""
    first, second = (np.zeros(()) if x is None else x for x in squares[1:])
    chosen = np.where(xs[0] != 0, first, second)
    if squares[0] is None:
        return chosen
    gap = np.abs(xs[1] - xs[2]) - REACH * (np.sqrt(first) + np.sqrt(second))
    either = np.maximum(first, second) + np.square(np.maximum(gap, 0.0))
    return np.where(squares[0] != 0, either, chosen)


def _total(parts: Sequence[Square]) -> Square:
    present = [part for part in parts if part is not None]
    return np.asarray(reduce(np.add, present)) if present else None
