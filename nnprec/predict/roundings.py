"""The mean and the variance of one rounding's error, from the reference's value.

In last places (ulp), a value with digits to spare errs evenly within one of them:

    to nearest   mean 0, variance 1/12        stochastic   mean 0, variance 1/6
    directed     mean +-1/2, variance 1/12

Two kinds of value have no digits to spare.

- A sum of two stored values lies on a grid of g last places. For g >= 1 it is exact. Otherwise its
  ties give the variance (1 + 2 g^2) / 12 to nearest, and the directed mean is +-(1 - g) / 2.
- A value may lie within half a last place of an anchor, which the format holds whatever the earlier
  errors were: 0, 1 or an operand, times a power of two. A saturated tanh, a product with 0.5 and a
  term too small to change a sum are examples. Its error is known.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, flat, spread
from nnprec.numerics.formats import Format
from nnprec.numerics.jit import bits, from_bits, inline, kernel
from nnprec.numerics.rounding import (
    DOWN,
    NEAREST_AWAY,
    NEAREST_DOWN,
    NEAREST_EVEN,
    NEAREST_UP,
    STOCHASTIC,
    UP,
    Grid,
    binade_of,
    grid_of,
)
from nnprec.numerics.rules import Mode, Rounding


class LocalError(NamedTuple):
    """What one step adds to each value: `mean`, and noise of the size `std`."""

    mean: Array
    std: Array


class _Given(NamedTuple):
    """What `rounding_error` was told of the values. Flags are 0 or 1, for the vector units."""

    paired: float
    anchored: float
    summed: float
    blur: float
    step: float


@inline
def _nearer(offset: float, other: float) -> float:
    return other if abs(other) < abs(offset) else offset


@inline
def _over(size: float, binade: float) -> float:
    """size / binade, for a power of two."""
    return size * from_bits((2046 << 52) - bits(binade))


@kernel
def _moments_into(
    mean: Array, std: Array, values: tuple[Array, Array, Array, Array], grid: Grid, given: _Given
) -> None:
    """Without branches, so that it runs on vectors. Offsets are in last places, away from zero."""
    high, low, first, second = values
    nearest, stochastic = grid.mode <= NEAREST_AWAY, grid.mode == STOCHASTIC
    away = NEAREST_EVEN < grid.mode <= NEAREST_AWAY  # ties go one way
    places, one = 1 / grid.epsilon, _over(1.0, binade_of(1.0, grid))
    for i in range(len(high)):
        size, sign = abs(high[i]), math.copysign(1.0, high[i])
        a, b = abs(first[i]) * given.anchored, abs(second[i]) * given.anchored
        own, of_a, of_b = binade_of(size, grid), binade_of(a, grid), binade_of(b, grid)
        digits, tail = _over(size, own), _over(low[i] * sign, own) * places * given.paired
        past = _nearer(_nearer(digits, digits - one), digits - 2 * one) * places + tail
        past = _nearer(past, _nearer(digits - _over(a, of_a), digits - _over(b, of_b)) * places)
        place = digits * places - np.floor(digits * places) + tail
        anchored = abs(past) < 0.5
        settled = anchored | (place == 0) | (place == 0.5)
        past = past if anchored else place
        past = 0.0 if abs(past) < given.blur else past
        step = max(min(_over(min(of_a, of_b), own), 1.0) * given.summed, given.step)
        fraction, even = past - np.floor(past), (1 - step * step) / 12

        tie = (0.5 if past == 0.5 else 0.0) if settled else (step / 2 if step < 1 else 0.0)
        ties_out = grid.mode in (NEAREST_AWAY, NEAREST_UP if sign > 0 else NEAREST_DOWN)
        shift = (-past if anchored else 0.0) + ((tie if ties_out else -tie) if away else 0.0)
        variance = tie * tie if settled else ((1 + 2 * step * step) / 12 if step < 1 else 0.0)
        variance = variance - (tie * tie if away else 0.0)
        outward = grid.mode == (UP if sign > 0 else DOWN)
        known = (np.ceil(past) if outward else np.floor(past)) - past
        directed = known if settled else (1 - step) * (0.5 if outward else -0.5)
        shift = shift if nearest else (0.0 if stochastic else directed)
        variance = variance if nearest else (0.0 if settled else even)
        variance = (fraction * (1 - fraction) if settled else 2 * even) if stochastic else variance

        ulp, flushed = own * grid.epsilon, size < grid.flush_under
        beyond = (high[i] > grid.largest) | (high[i] < grid.lowest)
        error = -high[i] if flushed else sign * shift * ulp
        error = (grid.above if sign > 0 else grid.below) - high[i] if beyond else error
        mean[i] = error if size < math.inf else 0.0
        std[i] = 0.0 if flushed | beyond | (size != size) else math.sqrt(variance) * ulp


def rounding_error(
    exact: Array,
    rounding: Rounding,
    operands: Sequence[Array] = (),
    summed: bool = False,
    blur: float = 0.0,
    step: float = 0.0,
) -> LocalError:
    """`operands` are up to two anchors, and the terms if the value is `summed`.

    An earlier, finer rounding has wiped out any offset of less than `blur` last places. Past the
    format's range the mean is what clamping costs, or is not finite. In fixed point, the value may
    be known to be a multiple of `step`.
    """
    format = rounding.format
    if rounding.wrap:  # no slope carries that far
        error = rounding_error(exact, replace(rounding, wrap=False), step=step)
        beyond = (exact.real > format.largest) | (exact.real < format.lowest)
        return LocalError(np.where(beyond, np.inf, error.mean), error.std)
    high, paired = flat(exact.real), np.iscomplexobj(exact)
    anchors = [flat(spread(x.real, exact.shape)) for x in operands]
    first, second = [*anchors, *anchors, high, high][:2]
    mean, std = np.empty(exact.shape), np.empty(exact.shape)
    values = high, flat(exact.imag) if paired else high, first, second
    given = _Given(
        float(paired), float(bool(anchors)), float(summed), blur, min(step / format.smallest, 1.0)
    )
    _moments_into(mean.reshape(-1), std.reshape(-1), values, grid_of(rounding), given)
    return LocalError(mean, std)


def level_error(exact: Array, levels: Sequence[float]) -> LocalError:
    """Of the nearest in a codebook: even within the gap that a value lies in, unless it is one."""
    gaps = np.diff(levels)[np.searchsorted(levels[1:-1], exact)]
    inside = np.clip(exact, levels[0], levels[-1])
    return LocalError(inside - exact, np.where(np.isin(inside, levels), 0.0, gaps / math.sqrt(12)))


def grid_moments(mode: Mode, g: float) -> tuple[float, float, float]:
    """In last places, for values spread evenly over multiples of g: the part of the error's mean
    that is upward, the part that is away from zero, and its variance.
    """
    g = min(g, 1.0)
    half, tie, even = (1 - g) / 2, g / 2 if g < 1 else 0.0, (1 - g * g) / 12
    upward = {"up": half, "down": -half, "nearest_up": tie, "nearest_down": -tie}
    outward = {"toward_zero": -half, "nearest_away": tie, "nearest_zero": -tie}
    variances = {"stochastic": 2 * even, "nearest_even": even + tie**2}
    return upward.get(mode, 0.0), outward.get(mode, 0.0), variances.get(mode, even)


def term_error(term: Array, exponent: Array, format: Format) -> tuple[Array, Array]:
    """Of rounding a term to the last place of a total with this exponent, and where that is
    certain: a tie goes to the total's even side.
    """
    ulp = np.maximum(np.ldexp(1.0, exponent - format.precision), format.smallest)
    error = np.rint(term / ulp) * ulp - term
    return error, abs(error) < ulp / 2


def with_constant_term(
    error: LocalError, total: Array, other: Array, term: Array, format: Format
) -> LocalError:
    """For total = other + term, as a bias is added. If `other` lies on the total's grid, the
    rounding takes the same part off the term whatever `other` is, so its error is known.
    """
    exponent = np.frexp(total)[1]
    known, certain = term_error(term, exponent, format)
    alike = (np.frexp(other)[1] >= exponent) & certain & (error.std > 0)
    return LocalError(np.where(alike, known, error.mean), np.where(alike, 0.0, error.std))
