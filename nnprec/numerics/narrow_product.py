"""Matrix products in a narrow accumulator, where float64 has bits to spare.

The common case of `accumulation`, with the same bits and ten times the speed: it rounds to nearest
even in one short pass, and gives up if a sum comes near the end of the format's range.
"""

import math

import numpy as np

from nnprec.numerics.arrays import Array, aligned, contiguous, significant_bits
from nnprec.numerics.jit import bits, from_bits, inline, kernel
from nnprec.numerics.rounding import EXPONENT_BITS, Grid, grid_of, snap
from nnprec.numerics.rules import Accumulator
from nnprec.numerics.stacks import result_shape, stacked_product

_COLUMNS = 512  # accumulators that advance together


@inline
def _add_terms(sums: Array, a: float, b: Array, grid: Grid, fused: bool) -> int:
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
def _multiply_into(
    out: Array, a: Array, b: Array, room: Array, grid: Grid, run: int, fused: bool
) -> float:
    """Returns the largest binade that a sum reached."""
    (rows, columns), terms, peak = out.shape[1:], a.shape[2], 0
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for left in range(0, columns, _COLUMNS):
            for start in range(0, terms, run):
                for row in range(rows):
                    totals = out[stack, row][left : left + _COLUMNS]
                    sums = room[: len(totals)]
                    for k in range(start, min(start + run, terms)):
                        factor, addends = left_matrix[row, k], right_matrix[k][left:]
                        peak = max(peak, _add_terms(sums, factor, addends, grid, fused))
                    for j in range(len(sums)):
                        total = totals[j] + sums[j] if start else sums[j]
                        totals[j] = math.copysign(snap(total, grid), total) + grid.zero
                        sums[j], peak = 0.0, max(peak, bits(total) & EXPONENT_BITS)
    return from_bits(peak)


def _has_spare_bits(a: Array, b: Array, accumulator: Accumulator) -> bool:
    """Whether products are exact in float64, and rounding a sum there first changes no result."""
    kept = accumulator.rounding.format.precision
    product = significant_bits(a) + significant_bits(b)
    return product <= 53 and kept + max(kept, product if accumulator.fused else 0) <= 50


def narrow_product(a: Array, b: Array, accumulator: Accumulator) -> Array | None:
    """a @ b, or None if only `accumulate` can give the right bits."""
    rounding, order, grid = accumulator.rounding, accumulator.order, grid_of(accumulator.rounding)
    unusual = rounding.flush or order.tree or rounding.format.least is not None
    if not grid.quick or unusual or not _has_spare_bits(a, b, accumulator):
        return None
    peak = 0.0

    def product(a: Array, b: Array, swapped: bool) -> Array:
        nonlocal peak
        out, room = np.zeros(result_shape(a, b)), aligned((_COLUMNS,), np.zeros)
        a, b = contiguous(a), contiguous(b)
        peak = _multiply_into(out, a, b, room, grid, order.run, accumulator.fused)
        return out

    total = stacked_product(product, a, b)
    # A product is the difference of two sums, so this margin rules out its overflow too.
    return total if peak < grid.largest / 8 else None
