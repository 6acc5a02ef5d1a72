"""Two common cases of `accumulation`, with the same bits and ten times the speed.

In a narrow floating-point accumulator, float64 has bits to spare: one short pass rounds to nearest
even, and gives up if a sum comes near the end of the format's range. In a fixed-point one that
rounds each product, as hls4ml's does, every sum is a whole number of last places: one short pass
rounds, adds, and wraps or saturates.
"""

import math

import numpy as np

from nnprec.numerics import rounding as modes
from nnprec.numerics.arrays import (
    Array,
    aligned,
    contiguous,
    result_shape,
    significant_bits,
    stacked_product,
)
from nnprec.numerics.jit import bits, from_bits, inline, kernel
from nnprec.numerics.norms import all_finite, peak
from nnprec.numerics.rounding import EXPONENT_BITS, Grid, grid_of, snap
from nnprec.numerics.rules import Accumulator

_QUICK_COLUMNS = 512  # accumulators that advance together

_MOST_BITS = 50  # so that float64 can add a half, or another sum, and lose nothing that counts
_REACH = 2.0**200  # of operands, whose products then stay finite


@inline
def _add_narrow_terms(sums: Array, a: float, b: Array, grid: Grid, fused: bool) -> int:
    """sums += a * b. Returns the largest binade's bits: a maximum of integers vectorises."""
    peak = 0
    for j in range(len(sums)):
        before, term = sums[j], a * b[j] if fused else snap(a * b[j], grid)
        total = before + term
        if fused and (total == term) & (before != 0):  # a sum too small to show still breaks a tie
            total += math.copysign(term * 2.0**-52, before)
        after = snap(total, grid)
        sums[j] = math.copysign(after, total) if fused else after  # only a fused sum can underflow
        peak = max(peak, bits(total) & EXPONENT_BITS)
    return peak


@kernel
def _narrow_product_into(
    out: Array, a: Array, b: Array, room: Array, grid: Grid, run: int, fused: bool
) -> float:
    """Returns the largest binade that a sum reached."""
    (rows, columns), terms, peak = out.shape[1:], a.shape[2], 0
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for left in range(0, columns, _QUICK_COLUMNS):
            for start in range(0, terms, run):
                for row in range(rows):
                    totals = out[stack, row][left : left + _QUICK_COLUMNS]
                    sums = room[: len(totals)]
                    for k in range(start, min(start + run, terms)):
                        factor, addends = left_matrix[row, k], right_matrix[k][left:]
                        peak = max(peak, _add_narrow_terms(sums, factor, addends, grid, fused))
                    for j in range(len(sums)):
                        total = totals[j] + sums[j] if start else sums[j]
                        totals[j] = math.copysign(snap(total, grid), total) + grid.zero
                        sums[j], peak = 0.0, max(peak, bits(total) & EXPONENT_BITS)
    return from_bits(peak)


def _has_spare_bits(a: Array, b: Array, accumulator: Accumulator) -> bool:
    """Whether products are exact in float64, and rounding a sum there first changes no result."""
    kept = accumulator.rounding.format.precision
    product = significant_bits(a) + significant_bits(b)
    return product <= 53 and kept + max(kept, product if accumulator.fused else 0) <= _MOST_BITS


def narrow_product(a: Array, b: Array, accumulator: Accumulator) -> Array | None:
    """a @ b, or None if only `accumulate` can give the right bits."""
    rounding, order, grid = accumulator.rounding, accumulator.order, grid_of(accumulator.rounding)
    unusual = rounding.flush or order.tree or rounding.format.least is not None
    if not grid.quick or unusual or not _has_spare_bits(a, b, accumulator):
        return None
    peak = 0.0

    def product(a: Array, b: Array, swapped: bool) -> Array:
        nonlocal peak
        out, room = np.zeros(result_shape(a, b)), aligned((_QUICK_COLUMNS,), np.zeros)
        a, b = contiguous(a), contiguous(b)
        peak = _narrow_product_into(out, a, b, room, grid, order.run, accumulator.fused)
        return out

    total = stacked_product(product, a, b)
    # A product is the difference of two sums, so this margin rules out its overflow too.
    return total if peak < grid.largest / 8 else None


@inline
def _whole(x: float, mode: int) -> float:
    if mode == modes.DOWN:
        return float(np.floor(x))
    if mode == modes.UP:
        return float(np.ceil(x))
    if mode == modes.TOWARD_ZERO:
        return float(np.trunc(x))
    if mode == modes.NEAREST_EVEN:
        return float(np.rint(x))
    outward = modes.NEAREST_AWAY if x > 0 else modes.NEAREST_ZERO
    return float(np.floor(x + 0.5) if mode in (modes.NEAREST_UP, outward) else np.ceil(x - 0.5))


@inline
def _confined(x: float, low: float, period: float, wrap: bool) -> float:
    """To the whole numbers of [low, low + period)."""
    if not wrap:
        return min(max(x, low), low + period - 1)
    turned = x - float(np.floor(x * (1 / period))) * period
    return turned - period if turned >= low + period else turned


@kernel
def _fixed_product_into(
    out: Array, a: Array, b: Array, mode: int, step: float, low: float, period: float, wrap: bool
) -> None:
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for left in range(0, out.shape[2], _QUICK_COLUMNS):
            for row in range(out.shape[1]):
                sums = out[stack, row][left : left + _QUICK_COLUMNS]
                for k in range(a.shape[2]):
                    factor, addends = left_matrix[row, k] / step, right_matrix[k][left:]
                    for j in range(len(sums)):
                        term = _confined(_whole(factor * addends[j], mode), low, period, wrap)
                        sums[j] = _confined(sums[j] + term, low, period, wrap)
                for j in range(len(sums)):
                    sums[j] = sums[j] * step + 0.0  # there is no negative zero


def fixed_product(a: Array, b: Array, accumulator: Accumulator) -> Array | None:
    """a @ b, or None if another kernel must give the bits."""
    rounding, order = accumulator.rounding, accumulator.order
    format, step = rounding.format, rounding.format.smallest
    in_sequence = not order.tree and order.run >= a.shape[-1]
    if not (format.fixed and in_sequence) or accumulator.fused or rounding.mode == "stochastic":
        return None
    if max(format.bits, significant_bits(a) + significant_bits(b)) > _MOST_BITS:
        return None
    if not all(all_finite(x) and peak(x) < _REACH for x in (a, b)):
        return None
    mode, period = int(grid_of(rounding).mode), 2.0**format.bits

    def product(a: Array, b: Array, swapped: bool) -> Array:
        out, low = np.zeros(result_shape(a, b)), format.lowest / step
        _fixed_product_into(
            out, contiguous(a), contiguous(b), mode, step, low, period, rounding.wrap
        )
        return out

    return stacked_product(product, a, b)
