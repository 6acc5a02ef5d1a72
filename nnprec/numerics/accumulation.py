"""Sums of products, and running totals, in an accumulator of any format, order and rounding."""

from typing import NamedTuple

import numpy as np

from nnprec.numerics import pairs
from nnprec.numerics.arrays import Array, aligned, contiguous, result_shape, stacked_product
from nnprec.numerics.draws import Stream, stream_key
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.jit import inline, kernel
from nnprec.numerics.pairs import normalized, two_product, two_sum
from nnprec.numerics.rounding import Draws, Grid, grid_of, round_array, round_into
from nnprec.numerics.rules import Accumulator, Rounding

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


@kernel
def _in_sequence_into(
    out: Array, terms: Array, zeros: Array, grid: Grid, stream: tuple[int, int]
) -> None:
    """`out` and `terms` are (length, rows), so that all the rows advance together."""
    length, rows = terms.shape
    sums, high, low = zeros[0], zeros[1], zeros[2]
    for k in range(length):
        for j in range(rows):
            total, carry = two_sum(sums[j], terms[k, j])
            high[j], low[j] = normalized(total, carry)
        round_into(sums, high, low, grid, (stream[0], stream[1] + k, length))
        for j in range(rows):
            out[k, j] = sums[j]


def running_sums(terms: Array, accumulator: Accumulator, stream: Stream, native: bool) -> Array:
    """Along the last axis. `native` says that the CPU's own addition does exactly this."""
    if not terms.size:
        return terms
    length, rounding = terms.shape[-1], accumulator.rounding
    run, first_row = min(accumulator.order.run, length), stream.start // length

    def draws(level: int, values: Array) -> Stream:
        """Placed by the row, so that they do not depend on the batch."""
        return Stream(stream_key(stream.key, level), first_row * (values.size // len(values)))

    def add(earlier: Array, own: Array, level: int) -> Array:
        return round_array(pairs.add(earlier, own), rounding, draws(level, own))

    runs = _in_groups(terms.reshape(-1, length), run)
    sums = _in_sequence(runs, rounding, draws(0, runs), native)
    if accumulator.order.tree:
        # At each level, the upper half of every group adds the total of its lower half.
        while run < length:
            sums = _in_groups(sums.reshape(len(sums), -1)[:, :length], 2 * run)
            sums[..., run:] = add(sums[..., run - 1 : run], sums[..., run:], run)
            run *= 2
    elif run < length:
        totals = sums[:, :-1, -1]
        before = _in_sequence(totals, rounding, draws(1, totals), native)
        sums[:, 1:] = add(before[..., None], sums[:, 1:], 2)
    return sums.reshape(len(sums), -1)[:, :length].reshape(terms.shape)


def _in_groups(rows: Array, size: int) -> Array:
    """A copy, as (rows, groups, size), with zeros to fill the last group."""
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)]).reshape(len(rows), -1, size)


def _in_sequence(terms: Array, rounding: Rounding, stream: Stream, native: bool) -> Array:
    if native:  # the first term is added to +0, like any other
        dtype = np.float32 if rounding.format == FLOAT32 else np.float64
        return np.asarray(np.cumsum(terms, -1, dtype) + 0)
    columns = contiguous(terms.reshape(-1, terms.shape[-1]).T)
    out, zeros = np.empty(columns.shape), np.zeros((3, columns.shape[1]))
    _in_sequence_into(out, columns, zeros, grid_of(rounding), (stream.key, stream.start))
    return out.T.reshape(terms.shape)
