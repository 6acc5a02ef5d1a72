"""Correct rounding of a float64 or a double-double to any format, in any mode.

The format is passed as numbers, so one compiled kernel serves all of them.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import DTypeLike

from nnprec.numerics.arrays import Array, flat, memory_order
from nnprec.numerics.draws import Stream, uniform_at
from nnprec.numerics.formats import FLOAT64, fixed_point
from nnprec.numerics.jit import bits, fma, from_bits, inline, kernel
from nnprec.numerics.rules import Mode, Rounding

# The modes as kernels take them, in the order of `Mode`.
NEAREST_EVEN, NEAREST_UP, NEAREST_DOWN, NEAREST_ZERO, NEAREST_AWAY = range(5)
TOWARD_ZERO, UP, DOWN, STOCHASTIC = range(5, 9)
EXPONENT_BITS = 0x7FF << 52
_MAGIC_REACH = 2.0**960  # up to which the number that `snap` adds stays finite
_UNDER_HALF = 0.5 - 2.0**-54  # adding 0.5 to this very number would give 1
_SLAB = 2**15  # values at a time, to stay in the CPU's cache
_NO_LOW_PARTS = np.empty(0)
_FLOAT64 = Rounding(FLOAT64)

Draws = tuple[int, int, int]  # a stream's key, the first position, and the step between positions


class Grid(NamedTuple):
    """A `Rounding` as kernels take it."""

    mode: float
    quick: float  # whether `snap` serves
    epsilon: float  # the spacing of the values in [1, 2)
    smallest_normal: float
    largest: float
    lowest: float
    above: float  # what a finite value above `largest` becomes
    below: float
    infinity: float  # what +inf becomes
    minus_infinity: float
    flush_under: float
    zero: float  # adding 0.0 removes a zero's sign, and adding -0.0 keeps it
    period: float = 0.0  # if not 0, a rounded value then wraps into [start, start + period)
    start: float = 0.0


@cache
def grid_of(rounding: Rounding) -> Grid:
    format, mode = rounding.format, rounding.mode
    if rounding.wrap:  # the same last place, for as far as float64 can tell
        wide = fixed_point(53 - format.fraction_bits, format.fraction_bits)
        grid = grid_of(Rounding(replace(wide, largest=FLOAT64.largest, beyond="nan"), mode))
        return grid._replace(period=2.0**format.integer_bits, start=format.lowest)
    beyond = math.inf if format.beyond == "infinity" else math.nan
    top, bottom = (format.largest, format.lowest) if rounding.saturates else (beyond, -beyond)
    return Grid(
        mode=float(get_args(Mode).index(mode)),
        quick=float(
            mode == "nearest_even" and format.precision <= 50 and format.largest < _MAGIC_REACH
        ),
        epsilon=2.0 ** (1 - format.precision),
        smallest_normal=format.smallest_normal,
        largest=format.largest,
        lowest=format.lowest,
        above=format.largest if mode in ("toward_zero", "down") else top,
        below=format.lowest if mode in ("toward_zero", "up") else bottom,
        infinity=top,
        minus_infinity=bottom,
        flush_under=format.smallest_normal if rounding.flush and not format.fixed else 0.0,
        zero=-0.0 if format.signed_zero else 0.0,
    )


@inline
def binade_of(value: float, grid: Grid) -> float:
    """The power of two at or below |value|, and no less than the smallest normal value."""
    return from_bits(max(bits(value) & EXPONENT_BITS, bits(grid.smallest_normal)))


@inline
def _within_range(rounded: float, grid: Grid) -> float:
    """No test waits for another's result."""
    kept = math.copysign(0.0, rounded) if abs(rounded) < grid.flush_under else rounded
    kept = grid.above if rounded > grid.largest else kept
    return (grid.below if rounded < grid.lowest else kept) + grid.zero


@inline
def snap(value: float, grid: Grid) -> float:
    """Rounds to nearest even, as if the format had no largest value and no negative zero.

    Adding a number whose last place is the format's makes the CPU do the rounding.
    """
    binade, magic = binade_of(value, grid), grid.epsilon * (1.5 * 2**52)
    return fma(binade, -magic, fma(binade, magic, value))


@inline
def _as_value(steps: float, spacing: float, unrounded: float, grid: Grid) -> float:
    rounded = _within_range(math.copysign(steps * spacing, unrounded), grid)
    infinite = grid.infinity if unrounded > 0 else grid.minus_infinity
    return infinite if abs(unrounded) == math.inf else rounded


@inline
def _round_to_side(value: float, grid: Grid) -> float:
    """For the modes that are a floor or a ceiling, where no low part can tip the balance."""
    spacing = binade_of(value, grid) * grid.epsilon
    steps = value / spacing
    steps = -steps if grid.mode == UP else steps if grid.mode == DOWN else abs(steps)
    nudge = _UNDER_HALF if grid.mode == NEAREST_AWAY else 0.0
    return _as_value(np.floor(steps + nudge), spacing, value, grid)


@inline
def _round_pair(high: float, low: float, grid: Grid, chance: float) -> float:
    size, tail = abs(high), low if high > 0 else -low
    spacing = binade_of(from_bits(bits(size) - (tail < 0)), grid) * grid.epsilon
    steps = size / spacing
    whole = np.floor(steps)
    whole = whole - 1.0 if (whole == steps) & (tail < 0) else whole
    tail_steps = tail / spacing if tail != 0 else 0.0
    past_half = (steps - whole - 0.5) + (tail_steps if tail_steps != 0 else tail)  # on underflow

    if grid.mode <= NEAREST_AWAY:
        odd = np.floor(whole * 0.5) * 2.0 != whole
        outward = grid.mode in (NEAREST_AWAY, NEAREST_UP if high > 0 else NEAREST_DOWN)
        tie_goes_away = outward | (odd & (grid.mode == NEAREST_EVEN))
        away = (past_half > 0) | ((past_half == 0) & tie_goes_away)
    elif grid.mode == STOCHASTIC:
        away = chance - 0.5 < past_half
    else:
        outward = grid.mode == (UP if high > 0 else DOWN)
        away = outward & ((whole != steps) | (tail != 0))
    return _as_value(whole + away, spacing, high, grid)


@inline
def _snapped(value: float, grid: Grid) -> float:
    near = snap(value, grid) if abs(value) < _MAGIC_REACH else value
    return _within_range(math.copysign(near, value), grid)


@kernel
def _snap_into(out: Array, values: Array, grid: Grid) -> None:
    for i in range(len(out)):
        out[i] = _snapped(np.float64(values[i]), grid)


@kernel
def round_into(out: Array, high: Array, low: Array, grid: Grid, draws: Draws) -> None:
    """Rounds high + low. `low` may be empty, and `out` must be another array than either."""
    if grid.quick and len(low) == 0:
        for i in range(len(out)):
            out[i] = _snapped(high[i], grid)
    elif NEAREST_AWAY <= grid.mode < STOCHASTIC and len(low) == 0:
        for i in range(len(out)):
            out[i] = _round_to_side(high[i], grid)
    else:
        key, start, stride = draws
        for i in range(len(out)):
            chance = uniform_at(key, start + i * stride) if grid.mode == STOCHASTIC else 0.0
            out[i] = _round_pair(high[i], low[i] if len(low) else 0.0, grid, chance)
    if grid.period:
        for i in range(len(out)):
            turned = out[i] - np.floor(out[i] / grid.period) * grid.period
            out[i] = turned - grid.period if turned >= grid.start + grid.period else turned


def round_array(
    values: Array, rounding: Rounding, stream: Stream | None = None, dtype: DTypeLike = np.float64
) -> Array:
    """`values` (real or double-double) rounded once, in a `dtype` that holds the format."""
    if rounding == _FLOAT64:
        return np.asarray(values.real, np.float64)
    if not values.flags.c_contiguous and rounding.mode != "stochastic":  # spare a transposition
        axes = memory_order(values)
        return _round(values.transpose(axes), rounding, stream, dtype).transpose(np.argsort(axes))
    return _round(values, rounding, stream, dtype)


def _round(values: Array, rounding: Rounding, stream: Stream | None, dtype: DTypeLike) -> Array:
    out, grid = np.empty(values.shape, dtype), grid_of(rounding)
    target, (key, start) = out.reshape(-1), stream or Stream()
    if out.dtype == np.float64:
        low = flat(values.imag) if np.iscomplexobj(values) else _NO_LOW_PARTS
        round_into(target, flat(values.real), low, grid, (key, start, 1))
    elif grid.quick and not grid.period and values.dtype in (np.float32, np.float64):
        _snap_into(target, flat(values, values.dtype), grid)
    else:  # by slabs, so that no float64 copy is ever whole
        source = flat(values, values.dtype)
        for slab in (slice(i, i + _SLAB) for i in range(0, out.size, _SLAB)):
            target[slab] = _round(
                source[slab], rounding, Stream(key, start + slab.start), np.float64
            )
    return out
