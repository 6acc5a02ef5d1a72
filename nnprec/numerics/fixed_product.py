"""Matrix products in a fixed-point accumulator that rounds each product, as hls4ml's does.

A case of `accumulation`, with the same bits. Counted in last places every sum is a whole number,
so one short pass rounds, adds, and wraps or saturates.
"""

from typing import get_args

import numpy as np

from nnprec.numerics import rounding as modes
from nnprec.numerics.arrays import Array, contiguous, significant_bits
from nnprec.numerics.jit import inline, kernel
from nnprec.numerics.norms import all_finite, peak
from nnprec.numerics.rules import Accumulator, Mode
from nnprec.numerics.stacks import result_shape, stacked_product

_COLUMNS = 512  # accumulators that advance together
_MOST_BITS = 50  # so that float64 can add a half, or another sum, and lose nothing that counts
_REACH = 2.0**200  # of operands, whose products then stay finite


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
def _multiply_into(
    out: Array, a: Array, b: Array, mode: int, step: float, low: float, period: float, wrap: bool
) -> None:
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for left in range(0, out.shape[2], _COLUMNS):
            for row in range(out.shape[1]):
                sums = out[stack, row][left : left + _COLUMNS]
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
    mode, period = get_args(Mode).index(rounding.mode), 2.0**format.bits

    def product(a: Array, b: Array, swapped: bool) -> Array:
        out, low = np.zeros(result_shape(a, b)), format.lowest / step
        _multiply_into(out, contiguous(a), contiguous(b), mode, step, low, period, rounding.wrap)
        return out

    return stacked_product(product, a, b)
