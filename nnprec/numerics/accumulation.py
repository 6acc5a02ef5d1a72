"""Sums of products in an accumulator of any format, order and rounding mode."""

from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, aligned, contiguous
from nnprec.numerics.draws import Stream
from nnprec.numerics.exact import normalized, two_product, two_sum
from nnprec.numerics.jit import inline, kernel
from nnprec.numerics.rounding import Draws, Grid, grid_of, round_into
from nnprec.numerics.rules import Accumulator
from nnprec.numerics.stacks import result_shape, stacked_product

_COLUMNS = 256  # accumulators that advance together
_LEVELS = 40  # of a pairwise tree
_KEY_STEP = 0x2545F4914F6CD  # each addition draws from a stream of its own


class Accumulated(NamedTuple):
    total: Array
    absorbed: Array  # the sum of the terms that were too small to change the running sum


@kernel
def _add_terms(
    sums: Array, a: float, b: Array, scratch: Array, grid: Grid, fused: bool, draws: Draws
) -> None:
    """sums += a * b, in short passes: one long one would wait on its own results."""
    width = len(sums)
    terms, high, low, before = scratch[0][:width], scratch[1], scratch[2], scratch[3]
    inexact = False
    for j in range(width):
        high[j], low[j] = two_product(a, b[j])
        terms[j] = high[j]
        inexact |= low[j] != 0
    if not fused:
        round_into(terms, high, low[: width * inexact], grid, (draws[0] + 1, draws[1], draws[2]))
    inexact = False
    for j in range(width):
        total, carry = two_sum(sums[j], terms[j])
        high[j], low[j] = normalized(total, carry + low[j] if fused else carry)
        before[j] = sums[j]
        inexact |= low[j] != 0
    round_into(sums, high, low[: width * inexact], grid, draws)


@kernel
def _accumulate_into(
    out: Array,
    a: Array,
    b: Array,
    room: Array,
    grid: Grid,
    order: tuple[int, bool, bool],
    stream: tuple[int, int, int, int],
) -> None:
    """`levels` is a stack of running sums: each run opens one, and merges close them."""
    (run, tree, fused), (key, start, row_stride, column_stride) = order, stream
    (rows, terms), columns = a.shape[1:], b.shape[2]
    scratch, levels = room[:4], room[4:]
    for stack in range(out.shape[1]):
        of_a, of_b = stack % len(a), stack % len(b)
        for left in range(0, columns, _COLUMNS):
            width = min(_COLUMNS, columns - left)
            for row in range(rows):
                place = start + stack * rows * columns + row * row_stride + left * column_stride
                absorbed = out[1, stack, row][left:]
                depth = k = merges = step = 0
                while k < terms or merges:
                    step += 1
                    draws = (key ^ (step * _KEY_STEP), place, column_stride)
                    if merges:
                        depth -= 1
                        factor, addends = 1.0, levels[depth + 1]
                    else:
                        if k % run == 0:
                            depth += k > 0
                            for j in range(width):
                                levels[depth, j] = 0.0
                        factor, addends = a[of_a, row, k], b[of_b, k][left:]
                    sums = levels[depth][:width]
                    _add_terms(sums, factor, addends, scratch, grid, fused or merges > 0, draws)
                    for j in range(width):
                        absorbed[j] += scratch[0, j] if sums[j] == scratch[3, j] else 0.0
                    if merges:
                        merges -= 1
                    else:
                        k += 1
                        merges = _merges(k, terms, run, tree, depth)
                for j in range(width):
                    out[0, stack, row, left + j] = levels[0, j]


@inline
def _merges(done: int, terms: int, run: int, tree: bool, depth: int) -> int:
    """How many running sums close after `done` terms. A tree counts its runs in binary."""
    if done < terms and done % run:
        return 0
    if done == terms or not tree:
        return depth
    runs, carries = done // run, 0
    while runs % 2 == 0:
        runs, carries = runs // 2, carries + 1
    return carries


def accumulate(
    a: Array, b: Array, accumulator: Accumulator, stream: Stream | None = None
) -> Accumulated:
    """a @ b, rounding at every addition."""
    order = (accumulator.order.run, accumulator.order.tree, accumulator.fused)
    key, start = stream or Stream()

    def product(a: Array, b: Array, swapped: bool) -> Array:
        out = np.zeros((2, *result_shape(a, b)))
        row_step, column_step = (1, a.shape[1]) if swapped else (b.shape[2], 1)
        a, b = contiguous(a), contiguous(b)
        room, grid = aligned((4 + _LEVELS, _COLUMNS), np.zeros), grid_of(accumulator.rounding)
        _accumulate_into(out, a, b, room, grid, order, (key, start, row_step, column_step))
        return out

    return Accumulated(*stacked_product(product, a, b))
