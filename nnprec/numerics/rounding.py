"""Correct rounding of a float64 or a double-double to any format, in any mode.

The format is passed as numbers, so one compiled kernel serves all of them.
"""

import math
from functools import cache
from typing import NamedTuple, get_args

import numpy as np

from nnprec.numerics.arrays import Array, flat
from nnprec.numerics.draws import Stream, uniform_at
from nnprec.numerics.formats import FLOAT64
from nnprec.numerics.jit import bits, from_bits, inline, kernel
from nnprec.numerics.rules import Mode, Rounding

NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO, UP, DOWN, STOCHASTIC = range(6)
_EXPONENT_BITS = 0x7FF << 52
_MAGIC_REACH = 2.0**960
_NO_LOW_PARTS = np.empty(0)
_FLOAT64 = Rounding(FLOAT64)

Draws = tuple[int, int, int]  # a stream's key, the first position, and the step between positions


class Grid(NamedTuple):
    """A `Rounding` as kernels take it."""

    mode: float
    quick: float  # whether `round_to_even` serves
    epsilon: float  # the spacing of the values in [1, 2)
    smallest: float
    largest: float
    lowest: float
    above: float  # what a finite value above `largest` becomes
    below: float
    infinity: float  # what +inf becomes
    minus_infinity: float
    flush_under: float
    zero: float  # adding 0.0 removes a zero's sign, and adding -0.0 keeps it


@cache
def grid_of(rounding: Rounding) -> Grid:
    format, mode = rounding.format, rounding.mode
    beyond = math.inf if format.beyond == "infinity" else math.nan
    top, bottom = (format.largest, format.lowest) if rounding.saturates else (beyond, -beyond)
    return Grid(
        mode=float(get_args(Mode).index(mode)),
        quick=float(
            mode == "nearest_even" and format.precision <= 50 and format.largest <= _MAGIC_REACH
        ),
        epsilon=2.0 ** (1 - format.precision),
        smallest=format.smallest,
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
def _spacing(binade: float, grid: Grid) -> float:
    spacing = binade * grid.epsilon
    return spacing if spacing > grid.smallest else grid.smallest


@inline
def _within_range(rounded: float, grid: Grid) -> float:
    rounded = rounded * 0.0 if abs(rounded) < grid.flush_under else rounded
    rounded = grid.above if rounded > grid.largest else rounded
    rounded = grid.below if rounded < grid.lowest else rounded
    return rounded + grid.zero


@inline
def round_to_even(value: float, grid: Grid) -> float:
    """Adding a number whose last place is the format's makes the CPU do the rounding."""
    binade = from_bits(bits(value) & _EXPONENT_BITS)
    magic = _spacing(binade if binade < _MAGIC_REACH else _MAGIC_REACH, grid) * (1.5 * 2**52)
    return _within_range(math.copysign((value + magic) - magic, value), grid)


@inline
def _round_pair(high: float, low: float, grid: Grid, chance: float) -> float:
    size, tail = abs(high), low if high > 0 else -low
    binade = from_bits(bits(high) & _EXPONENT_BITS)
    spacing = _spacing(binade * 0.5 if (size == binade) & (tail < 0) else binade, grid)
    steps = size / spacing
    whole = np.floor(steps)
    whole = whole - 1.0 if (whole == steps) & (tail < 0) else whole
    past_half = (steps - whole - 0.5) + (tail / spacing if tail != 0 else 0.0)

    if grid.mode <= NEAREST_AWAY:
        odd = np.floor(whole * 0.5) * 2.0 != whole
        away = (past_half > 0) | ((past_half == 0) & (odd | (grid.mode == NEAREST_AWAY)))
    elif grid.mode == STOCHASTIC:
        away = chance - 0.5 < past_half
    else:
        outward = grid.mode == (UP if high > 0 else DOWN)
        away = outward & ((whole != steps) | (tail != 0))
    rounded = _within_range(math.copysign((whole + away) * spacing, high), grid)
    infinite = grid.infinity if high > 0 else grid.minus_infinity
    return infinite if size == math.inf else rounded


@kernel
def round_into(out: Array, high: Array, low: Array, grid: Grid, draws: Draws) -> None:
    """Rounds high + low. `low` may be empty, and `out` must be another array than either."""
    if grid.quick and len(low) == 0:
        for i in range(len(out)):
            out[i] = round_to_even(high[i], grid)
    else:
        key, start, stride = draws
        for i in range(len(out)):
            chance = uniform_at(key, start + i * stride) if grid.mode == STOCHASTIC else 0.0
            out[i] = _round_pair(high[i], low[i] if len(low) else 0.0, grid, chance)


def round_array(values: Array, rounding: Rounding, stream: Stream | None = None) -> Array:
    """The float64 array of `values` (float64 or double-double) rounded once."""
    if rounding == _FLOAT64:
        return np.asarray(values.real, np.float64)
    out = np.empty(values.shape)
    low = flat(values.imag) if np.iscomplexobj(values) else _NO_LOW_PARTS
    draws = (*(stream or Stream()), 1)
    round_into(out.reshape(-1), flat(values.real), low, grid_of(rounding), draws)
    return out
