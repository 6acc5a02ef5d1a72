"""Running totals in an accumulator: each is the sum of its own terms, in the order given."""

import numpy as np

from nnprec.numerics import pairs
from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.draws import Stream, stream_key
from nnprec.numerics.exact import normalized, two_sum
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.jit import kernel
from nnprec.numerics.rounding import Grid, grid_of, round_array, round_into
from nnprec.numerics.rules import Accumulator, Rounding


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
