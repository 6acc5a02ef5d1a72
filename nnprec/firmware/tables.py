"""Values that are read from a table: between two entries, from one entry, or by their number."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.firmware import integers
from nnprec.firmware.integers import Integer, Load, constants, entry, literal, plus, whole
from nnprec.graph.nodes import Graph, Node
from nnprec.precision.interpolation import Interpolate
from nnprec.precision.rules import LookUp

_MOST_ENTRIES = 2**16  # of a table with one for every input


def interpolated(x: Integer, rule: Interpolate) -> Integer:
    """As `Interpolate.at`."""
    point, per_unit = rule.rounding.format.fraction_bits, round(1 / rule.step).bit_length() - 1
    u = integers.magnitude(x) if rule.odd else integers.negated(x)
    u = integers.at_point(u, max(u.point, per_unit))
    between = u.point - per_unit  # the bits that say how far it is to the next entry
    u = integers.clamped(u, 0, (len(rule.entries) - 1) << between)
    index = replace(integers.to_point(u, per_unit, "down"), point=0)
    entries = np.append(rule.entries, rule.entries[-1])[: index.high + 2]
    table, rises = constants("table", entries, point), np.diff(entries)
    y = entry(table, index, point)
    if between:
        rise = integers.minus(entry(table, plus(index, literal(1)), point), y)
        rise = integers.within(rise, int(rises.min()), int(rises.max()))
        along = integers.times(rise, replace(integers.last_bits(u, between), point=between))
        y = plus(y, integers.to_point(along, point, "nearest_up"))
        y = integers.within(y, table.low, table.high)
    if not rule.odd:
        return y
    return whole(integers.chosen(integers.is_less(x, literal(0)), integers.negated(y), y))


def picked(table: Load, number: Integer) -> Integer:
    """A constant such as a class's label. Negative numbers count from the end."""
    count = table.memory.size
    number = integers.clamped(integers.at_point(number, 0), -count, count - 1)
    from_end = integers.is_less(number, literal(0))
    index = integers.chosen(from_end, plus(number, literal(count)), number)
    return entry(table.memory, whole(index), table.point)


def only_source(graph: Graph, steps: Sequence[Node]) -> int | None:
    """The node of which a layer's steps are one function, value by value, if there is one."""
    operands = {graph.nodes[arg] for node in steps for arg in node.args}.difference(steps)
    sources = [x.index for x in operands if not x.constant]
    by_value = all(x.primitive.elementwise or x.op == "cast" for x in steps)
    by_place = any(x.constant and x.size > 1 for x in operands)
    ends = graph.layers[steps[-1].layer].results == [steps[-1].index]
    return sources[0] if by_value and not by_place and ends and len(sources) == 1 else None


def tabulated(
    simulation: Simulation, steps: Sequence[Node], source: int, x: Integer
) -> Integer | None:
    """Such a layer as a table of the simulation's results. It has an entry for each code of x, or
    for each of the layer's own entries if it has `variant: table`. None if they are too many.
    """
    rules, result = simulation.table.rules, steps[-1].index
    index, step, lookup = x, 2.0**-x.point, rules.get(steps[0].index)
    if isinstance(lookup, LookUp) and isinstance(lookup.scale, float):
        numerator, denominator = lookup.scale.as_integer_ratio()
        if numerator < _MOST_ENTRIES:  # a step such as 0.06 is no fraction that integers have
            quotient = integers.divided(x, literal(numerator, denominator.bit_length() - 1))
            index, step = integers.rounded(quotient, lookup.rounding), lookup.scale
    if result not in rules or (index is x and x.high - x.low >= _MOST_ENTRIES):
        return None
    inputs = np.arange(index.low, index.high + 1).reshape(-1, 1, 1) * step
    found = simulation.compute({source: inputs}, [result], simulation.seed)[result]
    point = rules[result].rounding.format.fraction_bits
    if not np.isfinite(entries := np.ldexp(found.real.ravel(), point)).all():
        return None
    changes = np.flatnonzero(np.diff(entries)).tolist() or [0]  # it is flat beyond these
    first, last = index.low + changes[0], min(index.low + changes[-1] + 1, index.high)
    table = constants("table", entries[changes[0] : changes[-1] + 2], point)
    place = plus(replace(integers.clamped(index, first, last), point=0), literal(-first))
    return entry(table, place, point)
