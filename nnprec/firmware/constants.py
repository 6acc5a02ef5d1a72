"""A graph's constants, as the simulation rounded them, in integers."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulation
from nnprec.firmware.integers import (
    Expression,
    Load,
    NoIntegerForm,
    Quotient,
    constants,
    literal,
    loaded,
)
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Shifted

_MOST_BITS = 32  # a constant with more was never rounded to a word
_MOST_DENOMINATOR = 1000  # of a number that is taken for the fraction that it was written as
_PURPOSES = {Role.WEIGHTS: "weights", Role.CONSTANT: "numbers"}


class IntegerConstants:
    def __init__(self, simulation: Simulation, nodes: Sequence[Node]) -> None:
        self._graph, self._rules = simulation.table.graph, simulation.table.rules
        self._values = evaluate(nodes, simulation.step_from(0), {})

    def values(self, index: int) -> Array:
        """Without any `shifts`, which cancel in each product."""
        node, rule = self._graph.nodes[index], self._rules.get(index)
        values = np.broadcast_to(self._values[index].real, node.shape).astype(float)
        return values / rule.powers if isinstance(rule, Shifted) else values

    def expression(self, index: int) -> Expression:
        """A literal if all its values are equal.

        0.01 becomes 1 / 100, as it is within a relative 2^-54 of that. Its product in float64 is
        then exact wherever the true one is a tie, so that both round alike.
        """
        values = self.values(index)
        if not (np.isfinite(values).all() and values.size and (values == values.flat[0]).all()):
            return self.array(index, values)
        exact = Fraction(values.flat[0])
        near = exact.limit_denominator(_MOST_DENOMINATOR)
        if near != exact and abs(near - exact) < abs(exact) / 2**54:
            return Quotient(args=(literal(near.numerator), literal(near.denominator)))
        point = self._fewest_fraction_bits(index, values)
        return literal(int(exact * 2**point), point)

    def array(self, index: int, values: Array) -> Load:
        """Of a node's values in any order, and in the format that they were rounded to."""
        if not values.size or not np.isfinite(values).all():
            raise NoIntegerForm("has a constant that is empty, or not finite")
        point = max(self._fewest_fraction_bits(index, values), self._own_point(index) or 0)
        memory = constants(self._purpose(index), np.ldexp(values, point), point)
        return loaded(memory, np.arange(values.size).reshape(values.shape), point)

    def _own_point(self, index: int) -> int | None:
        rule = self._rules.get(origin(self._graph, index).index)
        return rule.rounding.format.fraction_bits if rule and rule.rounding.format.fixed else None

    def _fewest_fraction_bits(self, index: int, values: Array) -> int:
        point = max(Fraction(x).denominator for x in np.unique(values).tolist()).bit_length() - 1
        most = _MOST_BITS if self._own_point(index) is None else 62
        if Fraction(np.abs(values).max()) * 2**point >= 2**most:
            hint = "give them one, as with --set constants=q4.12, or use `plan --export`"
            raise NoIntegerForm("has constants that no fixed-point format rounds", hint)
        return point

    def _purpose(self, index: int) -> str:
        """The last word of a parameter's name, such as `bias`."""
        made = origin(self._graph, index)
        leaf = origin(self._graph, made.args[0]) if made.op == "cast" else made
        word = str(leaf.attrs.get("name", "")).rpartition(".")[2]
        usual = word if word.isascii() and word.isalpha() else "constants"
        return _PURPOSES.get(made.role or Role.PARAMETER, usual)
