"""The most that one step's rounding can add to a value. NaN means that it may overflow.

With u for the last place at the value's largest magnitude, and g for the step that the value is
known to be a multiple of, the error is within

    to nearest  +-u / 2       down  [g - u, 0]       up  [0, u - g]       stochastic  +-(u - g)

and toward zero as down or up, by the sign. Past a format's end, saturation adds the excess.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Reach
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS, product
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.numerics.quantizers import Quantizer
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Accumulator, Mode, Rounding, parse_order
from nnprec.precision.interpolation import Interpolate
from nnprec.precision.rules import Accumulate, LookUp, Round, Shifted
from nnprec.precision.table import Table
from nnprec.prove.intervals import STEP_ERROR, ZERO, Interval, is_whole

# The simulation adds up an `exact` sum so, or more finely.
_IN_FLOAT64 = Accumulate(Accumulator(Rounding(FLOAT64), parse_order("sequential"), fused=False))


def rounded(
    table: Table, node: Node, value: Interval, operands: Sequence[Interval]
) -> tuple[Interval, Interval]:
    """A step's simulated result and its own error, from its unrounded value and its operands."""
    rule, step = table.rules.get(node.index), table.steps.get(node.index, 0.0)
    if is_whole(node):
        return value, ZERO
    if node.op == "noise":
        quantizer = node.attrs["noise"].quantizer
        return _quantized(quantizer, value) if quantizer else (value, ZERO)
    if node.primitive.accumulates:
        rule = rule if isinstance(rule, Accumulate) else _IN_FLOAT64
        error = _sum_error(node, rule, step, operands)
        fits = _is_inside(value + error, rule.rounding)
        return (value + error).where(fits, math.nan), error.where(fits, math.nan)
    if isinstance(rule, LookUp):
        return _looked_up(rule, value)
    if isinstance(rule, Interpolate):
        return _interpolated(rule, value)
    if isinstance(rule, Shifted):
        return _shifted(rule, value)
    error = ZERO
    if not node.primitive.exact:  # it is computed in float64 first
        value, error = value.outward(), Interval.within(value.size * STEP_ERROR)
    if rule:
        value, own = _stored(value, rule.rounding, step)
        error += own
    return value, error


def may_overflow(table: Table, node: Node, value: Interval) -> Array:
    """To lose one last place at the end of a format, as a tanh's 1 does, is only rounding."""
    rule = table.rules.get(node.index)
    if isinstance(rule, Shifted):
        value = Interval(value.low / rule.powers, value.high / rule.powers)
    elif not isinstance(rule, Round | Accumulate):
        return np.array(False)
    format = rule.rounding.format
    place = format.smallest * (1 + 1e-6)
    return np.asarray((value.low < format.lowest - place) | (value.high > format.largest + place))


def _looked_up(rule: LookUp, x: Interval) -> tuple[Interval, Interval]:
    """The input of the table's entry, which the simulation holds in float32."""
    assert isinstance(rule.scale, float)
    number, offset = _stored(x / rule.scale, rule.rounding, 0.0)
    entry = number * rule.scale
    held = Interval.within(entry.size * 2.0**-FLOAT32.precision + x.size * STEP_ERROR)
    return entry + held, offset * rule.scale + held


def _interpolated(rule: Interpolate, value: Interval) -> tuple[Interval, Interval]:
    """An exponential's table starts at x = 0, and any x above that gets the first entry."""
    error = Interval.within(rule.largest_error * (1 + STEP_ERROR) + STEP_ERROR)
    entries = rule.entries * rule.rounding.format.smallest
    ends = Interval(np.asarray(entries.min()), np.asarray(entries.max()))
    if rule.odd:
        ends = Interval.within(ends.high)
    else:
        error |= Interval(np.minimum(entries[0] - value.high, 0.0), np.zeros(())).outward()
    return (value + error) & ends, error


def _shifted(rule: Shifted, value: Interval) -> tuple[Interval, Interval]:
    """Powers of two scale exactly."""
    result, error = _stored(value.each(lambda x: x / rule.powers), rule.rounding, 0.0)
    return result.each(lambda x: x * rule.powers), error.each(lambda x: x * rule.powers)


def _stored(value: Interval, rounding: Rounding, step: float) -> tuple[Interval, Interval]:
    format = rounding.format
    if step:
        value = value.on_multiples_of(step)
    error = _last_place_error(value, rounding, step)
    error |= Interval(
        np.minimum(format.largest - value.high, 0), np.maximum(format.lowest - value.low, 0)
    ).outward()
    modes: list[Mode] = ["down", "up"] if rounding.mode == "stochastic" else [rounding.mode] * 2
    low, high = (
        round_array(np.asarray(end), replace(rounding, mode=mode))
        for end, mode in zip((value.low, value.high), modes, strict=True)
    )
    result = Interval(low, high)
    safe = np.isfinite(low) & np.isfinite(high)
    if rounding.wrap:
        safe &= _is_inside(value, rounding)
    return result.where(safe, math.nan), (error & (result - value)).where(safe, math.nan)


def _last_place_error(value: Interval, rounding: Rounding, step: float) -> Interval:
    format = rounding.format
    # A power of two has no error, so a range that ends at 1 has the last place below that.
    binade = np.ldexp(0.5, np.frexp(np.nextafter(value.size, 0))[1])
    place = np.maximum(binade * 2.0 ** (1 - format.precision), format.smallest)
    if format.fixed:
        place = np.asarray(format.smallest)
    most = np.maximum(place - step, 0.0)
    match rounding.mode:
        case "down":
            error = Interval(-most, np.zeros(()))
        case "up":
            error = Interval(np.zeros(()), most)
        case "toward_zero":
            error = Interval(
                np.where(value.high > 0, -most, 0.0), np.where(value.low < 0, most, 0.0)
            )
        case "stochastic":
            error = Interval.within(most)
        case _:
            error = Interval.within(np.minimum(place / 2, most))
    if rounding.flush and not format.fixed:
        flushed = abs(value).low < format.smallest_normal
        error |= Interval.within(np.where(flushed, format.smallest_normal, 0.0))
    return error


def _is_inside(value: Interval, rounding: Rounding) -> Array:
    return np.asarray(
        (value.low >= rounding.format.lowest) & (value.high <= rounding.format.largest)
    )


def _quantized(quantizer: Quantizer, x: Interval) -> tuple[Interval, Interval]:
    level = x.each(quantizer.nearest)
    ends = np.nan_to_num(np.maximum(np.abs(quantizer.low), np.abs(quantizer.high)), posinf=0.0)
    error = Interval.within(quantizer.step_at(x.size) / 2)
    error |= Interval(np.minimum(quantizer.high - x.high, 0), np.maximum(quantizer.low - x.low, 0))
    error += Interval.within(np.maximum(x.size, ends) * STEP_ERROR)
    return level.outward() & Interval(
        np.asarray(quantizer.low), np.asarray(quantizer.high)
    ), error & (level.outward() - x)


def _sum_error(node: Node, rule: Accumulate, step: float, operands: Sequence[Interval]) -> Interval:
    """Every term and every partial sum lies between the sums of the negative and positive terms.

    In fixed point, each term is rounded once. In floating point, a term that goes through d
    roundings with the relative error u ends up within (1 + u)^d - 1 of itself.
    """
    rounding, order, terms = rule.rounding, rule.accumulator.order, operands[0].low.shape[-1]
    format, partial = rounding.format, _partial_sums(node, operands)
    count = terms + len(operands[2:])
    if format.fixed:
        error = _last_place_error(Interval.within(1.0), rounding, step) * float(count)
        # A term that is about to wrap is held in float64, where it may not keep its last place.
        reach = partial.size + format.largest
        too_long = rounding.wrap & (reach >= format.smallest * 2.0 ** (FLOAT64.precision - 1))
        error += Interval.within(np.where(too_long, reach * STEP_ERROR * count, 0.0))
    else:
        runs = math.ceil(terms / order.run)
        merges = math.ceil(math.log2(runs or 1)) if order.tree else runs
        depth = min(order.run, terms) + merges + 2  # a product and a bias may each be rounded
        unit = 2.0 ** (
            -format.precision if rounding.mode.startswith("nearest") else 1 - format.precision
        )
        growth = math.expm1(min(depth * math.log1p(unit), 700))
        underflow = (format.smallest_normal if rounding.flush else format.smallest) * 3 * count
        error = Interval.within(
            partial.width * growth + np.where(partial.is_zero, 0, underflow * (1 + growth))
        ).outward()
    if rule.before_bias:
        stored = _stored(partial + error, rule.before_bias, 0.0)[1]
        error += stored * 2.0  # with what the last addition makes of it
    # What wraps on the way comes back, if the total fits.
    return error if rounding.wrap else error.where(_is_inside(partial + error, rounding), math.nan)


def _partial_sums(node: Node, operands: Sequence[Interval]) -> Interval:
    above = [np.maximum(x.high, 0.0) for x in operands]
    below = [np.maximum(-x.low, 0.0) for x in operands]
    if node.primitive.reach is Reach.MATRIX:
        positive = product(above[0], above[1]) + product(below[0], below[1]) + sum(above[2:])
        negative = product(above[0], below[1]) + product(below[0], above[1]) + sum(below[2:])
    else:
        positive, negative = FUNCTIONS[node.op](above[0]), FUNCTIONS[node.op](below[0])
    margin = 1 + STEP_ERROR * (operands[0].low.shape[-1] + 2)
    return Interval(-negative * margin, positive * margin)
