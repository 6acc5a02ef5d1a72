"""Reads a graph and its table as integer arithmetic, step by step, into a `Routine`.

Constants are the simulation's own. A varying value stays an expression until a layer's result, or
a step that reads each value more than once, needs it in memory. Movements compute nothing: they are
applied to the places that an expression loads from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.errors import UserError
from nnprec.firmware import integers
from nnprec.firmware.constants import IntegerConstants
from nnprec.firmware.integers import (
    Expression,
    Integer,
    Load,
    Memory,
    NoIntegerForm,
    Quotient,
    codes_of,
    literal,
    loaded,
    moved,
    rounded,
    whole,
)
from nnprec.firmware.readings import Reading, first_roundings
from nnprec.firmware.refusals import layer_name, refusal, require_fixed_point
from nnprec.firmware.routine import WIDEST, CType, Home, InputPort, OutputPort, Pass, Routine
from nnprec.firmware.sums import exact_sum, largest_of, rounded_sum
from nnprec.firmware.tables import interpolated, only_source, picked, tabulated
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Node, Role, Trait
from nnprec.graph.primitives import Fact, Kind, Reach
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.rules import Rounding
from nnprec.precision.interpolation import Interpolate, tabulated_steps
from nnprec.precision.rules import Accumulate, LookUp, Shifted

_EXACT_BITS = 53  # that the simulation's float64 holds

_ARITHMETIC: dict[str, Callable[..., Expression]] = {
    "add": integers.plus,
    "sub": integers.minus,
    "mul": integers.times,
    "div": integers.divided,
    "neg": integers.negated,
    "abs": integers.magnitude,
    "maximum": integers.larger,
    "less": integers.is_less,
    "equal": integers.is_equal,
    "floor": lambda x: integers.to_point(x, 0, "down"),
    "rint": lambda x: integers.to_point(x, 0, "nearest_even"),
}


@dataclass(frozen=True, eq=False)
class _Joined:
    """Parts that are not yet in one buffer, each with its places in the whole. None is -inf."""

    parts: list[tuple[Integer | None, Array]]


def translate(simulation: Simulation) -> Routine:
    """Refuses what integers cannot repeat. Words that are too long only leave `flaws`."""
    return _Translator(simulation).routine()


class _Translator:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._rules = simulation, simulation.table.rules
        self._graph = graph = simulation.table.graph
        needed = graph.ancestors(graph.outputs.values())
        self._steps = [node for node in needed if not node.constant]
        self._constants = IntegerConstants(simulation, [x for x in needed if x.constant])
        self._name = partial(layer_name, graph)
        self._in_memory = self._needed_in_memory()
        self._values: dict[int, Expression | Reading | _Joined] = {}
        self._passes: list[Pass] = []
        self._inputs: list[InputPort] = []
        self._given: dict[Memory, Home] = {}
        self._padding: dict[Memory, Array] = {}  # where a buffer stands for -inf
        self._flaws: dict[int, UserError] = {}

    def routine(self) -> Routine:
        for node in self._graph.ancestors(self._graph.outputs.values()):
            require_fixed_point(self._simulation.table, node)
        entries = first_roundings(self._simulation.table, self._steps)
        formats = (self._rules[node.index].rounding.format for node in entries)
        self._input_type = _common_type([*map(codes_of, formats)])
        whole_tables = set()
        for node in self._steps:
            if node.layer in whole_tables:
                continue
            try:
                self._values[node.index] = self._step(node)
            except NoIntegerForm as error:
                if not self._tabulate(node.layer):
                    raise refusal(f"{self._name(node.layer)} {error.cause}", error.hint) from None
                whole_tables.add(node.layer)
        return self._finished()

    def _needed_in_memory(self) -> set[int]:
        """The layers' results, and the values that one step reads several times each."""
        nodes, needed = self._graph.nodes, set(self._simulation.program.results)
        for node in reversed(self._steps):
            summed = node.args[:2] if node.primitive.reach not in (Reach.PLACE, Reach.MOVED) else ()
            passes_on = node.primitive.copies and node.index not in self._rules
            for arg in node.args if node.op != "concat" else ():
                wanted = passes_on and node.index in needed and node.role != Role.RESULT
                if wanted or arg in summed or nodes[arg].size != node.size:
                    needed.add(arg)
        return needed

    # One step

    def _step(self, node: Node) -> Expression | Reading | _Joined:
        if node.op == "input":
            name = next(name for name, index in self._graph.inputs.items() if index == node.index)
            return Reading(name, _positions(node.shape))
        readings = [x for x in map(self._values.get, node.args) if isinstance(x, Reading)]
        rule = self._rules.get(node.index)
        if readings:
            reading = readings[0].after(self._graph, node, self._constants)
            return self._port(node, reading, rule.rounding) if rule else reading
        if node.op == "concat":
            return self._joined(node)
        if isinstance(rule, LookUp):
            raise NoIntegerForm("has a table whose step is not a whole number of last places")
        if isinstance(rule, Interpolate):
            value: Expression = self._interpolated(node, rule)
        elif node.primitive.reach in (Reach.ROW, Reach.MATRIX):
            value = self._reduced(node, rule if isinstance(rule, Accumulate) else None)
        else:
            value = self._exact(node)
            value = self._rounded(node, value, rule.rounding) if rule else value
        paired = node.index in self._simulation.simulator.paired or node.primitive.copies
        if isinstance(value, Integer) and value.bits > _EXACT_BITS + 1 and not paired:
            self._too_long(node)
        if node.index in self._in_memory and not isinstance(value, Load):
            return self._stored(node, whole(value))
        return value

    def _exact(self, node: Node) -> Expression:
        """A movement or an elementwise step, before its rounding."""
        if node.kind is Kind.IDENTITY:
            rounds = node.index in self._rules
            return self._finite(node.args[0]) if rounds else self._operand(node.args[0])
        if node.primitive.indexed and not self._graph.nodes[node.args[1]].constant:
            return self._looked_up(node)
        only_picks = node.op != "unslice" and not node.primitive.has(Fact.OVERLAPS)
        if (move := node.primitive.move) and only_picks:
            indices = [self._constants.values(arg) for arg in node.args[1:]]
            return moved(self._operand(node.args[0]), lambda x: move(node, x, *indices))
        op, args = node.op, node.args
        if op == "per":  # as in the simulation: a rounded reciprocal, or an exact division
            op, args = ("mul", args[:2]) if node.index in self._rules else ("div", args[::2])
        if op not in (*_ARITHMETIC, "select"):
            hint = "end the network before it"
            if node in tabulated_steps(self._graph):
                hint = "--set table_step=1/32 gives it an interpolated table"
            raise NoIntegerForm(f"needs `{op}`, for which there is no exact C", hint)
        operands = [self._spread(arg, node) for arg in args]
        if op == "select":
            return integers.chosen(whole(operands[0]), *operands[1:])
        if op == "div" and node.traits == Trait.PROBABILITY:
            return self._share(node, *map(whole, operands))
        if op == "mul" and (product := self._times_decimal(node, *operands)):
            return product
        return _ARITHMETIC[op](*map(whole, operands))

    def _rounded(self, node: Node, value: Expression, rounding: Rounding) -> Integer:
        """The simulation gets a quotient, and wraps a value, in float64's bits."""
        point = rounding.format.fraction_bits
        bits = 0
        if isinstance(value, Quotient) and not self._is_paired(node):
            bits = whole(value.args[1]).bits + rounding.format.bits
        elif isinstance(value, Integer) and rounding.wrap:
            bits = value.bits - value.point + point
        if bits > _EXACT_BITS:
            self._too_long(node)
        return rounded(value, rounding)

    def _is_paired(self, node: Node) -> bool:
        """Whether the simulation has the value that this step rounds in double-double."""
        made = origin(self._graph, node.args[0]) if node.op == "cast" else node
        rule = self._rules.get(made.index)
        return made.index in self._simulation.simulator.paired or getattr(
            rule, "needs_pairs", False
        )

    def _too_long(self, node: Node) -> None:
        cause = f"{self._name(node.layer)} has values too long to be simulated to the last bit"
        self._flaws.setdefault(node.layer, refusal(cause, "give it shorter words"))

    def _share(self, node: Node, power: Integer, total: Integer) -> Expression:
        """A stable softmax's total holds exp(0), which is the largest that a power can be. The
        C says so, and is then seen never to divide by zero.
        """
        least: Integer = literal(power.high, power.point)
        if rule := self._rules.get(origin(self._graph, node.args[1]).index):
            if rule.rounding.wrap:
                raise NoIntegerForm("divides by a sum that may wrap", "end the network before it")
            point = rule.rounding.format.fraction_bits
            least = rounded(integers.to_point(least, point, "down"), rule.rounding)
        return integers.divided(power, integers.larger(total, least))

    def _times_decimal(self, node: Node, a: Expression, b: Expression) -> Expression | None:
        """x times 0.01 is x / 100, unless the simulation keeps more than float64's bits."""
        x, number = (b, a) if isinstance(a, Quotient) else (a, b)
        is_number = isinstance(number, Quotient) and all(map(integers.is_literal, number.args))
        if not is_number or self._is_paired(node):
            return None
        numerator, denominator = map(whole, number.args)
        return integers.divided(integers.times(whole(x), numerator), denominator)

    # Operands

    def _operand(self, index: int) -> Expression:
        node = self._graph.nodes[index]
        if node.constant:
            return self._constants.expression(index)
        value = self._values[index]
        if isinstance(value, _Joined):
            value = self._values[index] = self._stored_parts(node, value)
        if isinstance(value, Reading):
            raise refusal(
                f"{self._name(node.layer)} is not rounded",
                "give it a fixed-point format",
            )
        return value

    def _finite(self, index: int) -> Expression:
        value = self._operand(index)
        if isinstance(value, Load) and value.memory in self._padding:
            raise NoIntegerForm("computes with an infinite value")
        return value

    def _spread(self, index: int, node: Node) -> Expression:
        value = self._finite(index)
        if self._graph.nodes[index].shape == node.shape:
            return value
        return moved(value, partial(np.broadcast_to, shape=node.shape))

    # Inputs

    def _port(self, node: Node, reading: Reading, rounding: Rounding) -> Expression:
        known = any(port.name == reading.name for port in self._inputs)
        if known or isinstance(self._rules[node.index], LookUp):
            raise refusal("the input is not in fixed point", "give it a fixed-point format")
        earlier = [*self._graph.inputs][: [*self._graph.inputs].index(reading.name)]
        start = sum(self._graph.nodes[self._graph.inputs[name]].size for name in earlier)
        name, places, quantizer, steps = vars(reading).values()
        shape = self._graph.nodes[self._graph.inputs[name]].shape
        powers = (
            rule.powers if isinstance(rule := self._rules[node.index], Shifted) else np.ones(())
        )
        self._inputs.append(
            InputPort(name, start, shape, node.index, places, quantizer, steps, rounding, powers)
        )
        memory = Memory("input", node.size, *self._input_type.ends)
        self._given[memory] = Home("input", start, self._input_type)
        codes = loaded(memory, places, rounding.format.fraction_bits)
        # The caller's type may hold more than the format does.
        value = integers.clamped(codes, *codes_of(rounding.format))
        return value if value is codes else self._stored(node, value)

    # Memory

    def _stored(self, node: Node, value: Integer) -> Load:
        memory, places = Memory("buffer", node.size, value.low, value.high), _positions(node.shape)
        self._passes.append(Pass(node.layer, memory, places, value))
        return loaded(memory, places, value.point)

    def _joined(self, node: Node) -> _Joined:
        lengths = [self._graph.nodes[arg].shape[node.attrs["axis"]] for arg in node.args]
        places = np.split(_positions(node.shape), np.cumsum(lengths)[:-1], node.attrs["axis"])
        parts: list[tuple[Integer | None, Array]] = []
        for arg, own in zip(node.args, places, strict=True):
            value = self._values.get(arg)
            if isinstance(value, _Joined):
                parts += [(part, own.ravel()[inner]) for part, inner in value.parts]
            elif value is None and (self._constants.values(arg) == -np.inf).all():
                parts.append((None, own))
            elif own.size:
                parts.append((whole(self._finite(arg)), own))
        return _Joined(parts)

    def _stored_parts(self, node: Node, joined: _Joined) -> Load:
        """Padding is written everywhere first. The least value that a part can have is as good as
        -inf, to a maximum.
        """
        values = integers.aligned(*(x for x, _ in joined.parts if x))
        low, high = min(x.low for x in values), max(x.high for x in values)
        memory, own = Memory("buffer", node.size, low, high), iter(values)
        parts = [(next(own) if x else literal(low), places) for x, places in joined.parts]
        if fill := next((x for x, _ in parts if integers.is_literal(x)), None):
            others = (x for x in parts if not (integers.is_literal(x[0]) and x[0].low == fill.low))
            parts = [(fill, _positions(node.shape)), *others]
        self._passes += [Pass(node.layer, memory, places, x) for x, places in parts]
        for places in (places for x, places in joined.parts if not x):
            self._padding.setdefault(memory, np.zeros(node.size, bool))[places] = True
        return loaded(memory, _positions(node.shape), values[0].point)

    # Loops

    def _reduced(self, node: Node, rule: Accumulate | None) -> Integer:
        count = self._graph.nodes[node.args[0]].shape[-1]
        if not count or not node.size:
            raise NoIntegerForm("has an empty tensor")
        order = np.arange(count).reshape(rule.channels if rule else 1, -1).T.ravel()
        factors = [self._terms(node, side, order) for side in range(min(len(node.args), 2))]
        if node.kind is Kind.CHOICE:
            return largest_of(*factors)
        bias = whole(self._spread(node.args[2], node)) if len(node.args) == 3 else None
        if rule is None:
            return exact_sum(factors, bias)
        if rule.before_bias or rule.accumulator.unit:
            raise NoIntegerForm("adds as a floating-point kernel does")
        term_bits = sum(x.bits - x.point for x in factors) + rule.rounding.format.fraction_bits
        if rule.rounding.wrap and term_bits > _EXACT_BITS:
            self._too_long(node)
        if bias and rule.accumulator.bias_first and self._graph.nodes[node.args[2]].shape[-2] == 1:
            return rounded_sum(factors, bias, rule.accumulator)
        total = rounded_sum(factors, None, rule.accumulator)
        return rounded(integers.plus(total, bias), rule.rounding) if bias else total

    def _terms(self, node: Node, side: int, order: Array) -> Load:
        """An operand as a place for each result, and an offset from it for each term."""
        operand = self._graph.nodes[node.args[side]]

        def by_term(x: Array) -> Array:
            return (x.mT if side else x)[..., order]

        if operand.constant:
            x = self._constants.array(operand.index, by_term(self._constants.values(operand.index)))
            places = x.places
        else:
            value = self._operand(operand.index)
            x = value if isinstance(value, Load) else self._stored(operand, whole(value))
            places = by_term(x.places)
        padding = self._padding.get(x.memory)
        if padding is not None and (node.kind is not Kind.CHOICE or padding[places].all(-1).any()):
            raise NoIntegerForm("computes with an infinite value")
        offsets = places - places[..., :1]
        if not (offsets == offsets.reshape(-1, len(order))[0]).all():  # so it is copied first
            x = self._stored(replace(operand, shape=places.shape), replace(x, places=places))
            places, offsets = x.places, x.places - x.places[..., :1]
        starts = np.broadcast_to(places[..., :1].mT if side else places[..., :1], node.shape)
        return replace(x, places=starts, offsets=offsets.reshape(-1, len(order))[0])

    # Tables

    def _interpolated(self, node: Node, rule: Interpolate) -> Integer:
        y = interpolated(whole(self._spread(node.args[0], node)), rule)
        if any(isinstance(x, Integer) and x.bits >= _EXACT_BITS for x in integers.parts_of(y)):
            self._too_long(node)
        return y

    def _looked_up(self, node: Node) -> Integer:
        table = self._graph.nodes[node.args[0]]
        if node.op != "take" or not table.constant or table.shape[-1] != 1:
            raise NoIntegerForm("picks values by an index that it computes")
        numbers = moved(self._operand(node.args[1]), lambda places: places.reshape(node.shape))
        values = self._constants.values(table.index)
        return picked(self._constants.array(table.index, values), whole(numbers))

    def _tabulate(self, layer: int) -> bool:
        """Whether a layer with no other form in integers could be written as one table."""
        steps = [node for node in self._steps if node.layer == layer]
        source = only_source(self._graph, steps)
        x = None if source is None else self._operand(source)
        if source is None or not isinstance(x, Load) or x.memory in self._padding:
            return False
        if y := tabulated(self._simulation, steps, source, x):
            self._values[steps[-1].index] = self._stored(steps[-1], y)
        return y is not None

    # Outputs

    def _finished(self) -> Routine:
        graph = self._graph
        if unread := graph.inputs.keys() - {port.name for port in self._inputs}:
            raise refusal(f"no output depends on the input '{min(unread)}' in fixed point")
        try:
            values = [whole(self._spread(i, graph.nodes[i])) for i in graph.outputs.values()]
        except NoIntegerForm as error:
            raise refusal(f"an output {error.cause}", error.hint) from None
        rules = [self._rules.get(index) for index in graph.outputs.values()]
        ends = [codes_of(x.rounding.format) for x in rules if x and x.rounding.format.fixed]
        type = _common_type([*ends, *((x.low, x.high) for x in values)])
        ports, start = [], 0
        for (name, index), value in zip(graph.outputs.items(), values, strict=True):
            node = graph.nodes[index]
            if not (isinstance(value, Load) and self._is_whole_buffer(value)):
                value = self._stored(node, value)
            self._given[value.memory] = Home("output", start, type)
            ports.append(OutputPort(name, start, node.size, index, value.point))
            start += node.size
        inputs = sorted(self._inputs, key=lambda port: port.start)
        passes = _needed(self._passes, {*self._given})
        routine = Routine(
            self._simulation, passes, inputs, ports, self._input_type, type, self._given
        )
        hint = f"give it shorter words; `plan --accumulator-bits {WIDEST}` finds some"
        for layer, bits in routine.widths.items():
            if bits > WIDEST:
                cause = f"{self._name(layer)} needs {bits} bits, and C's integers have {WIDEST}"
                self._flaws[layer] = refusal(cause, hint)
        routine.flaws += self._flaws.values()
        return routine

    def _is_whole_buffer(self, x: Load) -> bool:
        is_buffer = x.memory.values is None and x.memory not in self._given
        return is_buffer and np.array_equal(x.places.ravel(), np.arange(x.memory.size))


def _positions(shape: Shape) -> Array:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _common_type(ends: Sequence[tuple[int, int]]) -> CType:
    lows, highs = zip(*ends or [(0, 0)], strict=True)
    return CType.holding(min(lows), max(highs))


def _needed(passes: Sequence[Pass], wanted: set[Memory]) -> list[Pass]:
    """Bounds may have shown that a value is never read."""
    kept = []
    for each in reversed(passes):
        if each.target in wanted:
            kept.append(each)
            wanted.update(each.reads)
    return kept[::-1]
