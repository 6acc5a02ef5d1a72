"""A function as firmware has it: a table of its values, with a straight line between each two."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Trait
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import fixed_point
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Round

_BETWEEN_0_AND_1 = Trait.PROBABILITY | Trait.VIA_ONE
_MOST_FRACTION_BITS = 48  # float64 must know an entry to well under its last place


class _HalfAxis(NamedTuple):
    """A function of u = |x| if it is odd, and otherwise of u = -x, for x <= 0 alone."""

    function: Callable[[float], float]
    odd: bool
    limit: float  # as u grows
    bend: float  # the largest magnitude of its second derivative


_TABULATED = {
    "tanh": _HalfAxis(math.tanh, True, 1.0, 0.77),
    "erf": _HalfAxis(math.erf, True, 1.0, 0.97),
    "exp": _HalfAxis(lambda u: math.exp(-u), False, 0.0, 1.0),
    "expm1": _HalfAxis(lambda u: math.expm1(-u), False, -1.0, 1.0),
}


@dataclass(frozen=True, kw_only=True)
class Interpolate(Round):
    """Takes the place of a function's step. The result is in last places of `rounding`."""

    op: str
    step: float  # between entries: a power of two

    @property
    def odd(self) -> bool:
        return _TABULATED[self.op].odd

    @cached_property
    def entries(self) -> Array:
        """In last places, at u = 0, step and so on, until the function is within half a last place
        of its limit. They stay under 1, so that a word with no integer bits holds them.
        """
        curve, one = _TABULATED[self.op], 1 / self.rounding.format.smallest
        values = [curve.function(0.0)]
        while abs(values[-1] - curve.limit) * one > 0.5:
            values.append(curve.function(len(values) * self.step))
        return np.minimum(np.rint(np.multiply(values, one)), one - 1)

    @property
    def largest_error(self) -> float:
        """A chord is within bend step^2 / 8 of its curve. An entry is within one last place of
        the curve, and the point on the chord is rounded by half of one.
        """
        return _TABULATED[self.op].bend * self.step**2 / 8 + 1.5 * self.rounding.format.smallest

    def at(self, x: Array) -> Array:
        """The point on the chord is rounded to nearest, with ties going up."""
        entries, last = self.entries, len(self.entries) - 1
        place = np.clip(np.nan_to_num((abs(x) if self.odd else -x) / self.step), 0, last)
        index = np.minimum(place.astype(np.intp), last - 1)
        rise = np.floor((entries[index + 1] - entries[index]) * (place - index) + 0.5)
        y = (entries[index] + rise) * self.rounding.format.smallest
        return np.where(np.isnan(x), x, y * np.sign(x) + 0.0 if self.odd else y)


def interpolation_rule(node: Node, step: float, fraction_bits: int) -> Round:
    """For one of the `tabulated_steps`, whose values lie from -1 to 1. The format's spare integer
    bits keep checks of range from taking notice.
    """
    format = fixed_point(3, min(max(fraction_bits, 1), _MOST_FRACTION_BITS))
    rounding = Rounding(format, "nearest_up")
    return (
        Interpolate(rounding, op=node.op, step=step) if node.op in _TABULATED else Round(rounding)
    )


def tabulated_steps(graph: Graph) -> list[Node]:
    """Those that `table_step` applies to.

    An exponential must be of values that are never positive, as in a stable softmax, a sigmoid or
    an ELU. A probability is rounded too if its layer goes on with it, as a SiLU does.
    """
    nodes = [node for node in graph.nodes if not node.constant]
    stable = {x.layer for x in nodes if x.traits & _BETWEEN_0_AND_1}
    stable -= {x.layer for x in nodes if Trait.NAIVE in x.traits}
    computing = (x for x in nodes if not x.primitive.copies)
    read = {origin(graph, arg).index for node in computing for arg in node.args}

    def is_tabulated(node: Node) -> bool:
        if node.op in _TABULATED:
            return _TABULATED[node.op].odd or node.layer in stable
        return Trait.PROBABILITY in node.traits and node.index in read

    return [*filter(is_tabulated, nodes)]
