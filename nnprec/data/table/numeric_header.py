"""Whether a first row of numbers may name the columns, as years and wavelengths do.

It takes two signs. An outlier has another size than the rest, and a sample may happen to rise.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnprec.data.table.numbers import MARKS, numbers
from nnprec.data.table.rows import CsvRow
from nnprec.numerics.arrays import Array

_LONG_RUN = 5  # 5 random values rise or fall with the chance 2 / 5! = 1/60


def may_be_names(rows: Sequence[CsvRow]) -> bool:
    table = max((_numeric_columns(rows, mark) for mark in MARKS), key=np.size)
    if min(table.shape) < 2:
        return False
    with np.errstate(all="ignore"):
        return _is_a_scale(table[0], table[1:]) and 2 * sum(map(_is_apart, table.T)) > len(table.T)


def _numeric_columns(rows: Sequence[CsvRow], mark: str) -> Array:
    width = len(rows[0].cells)
    table = np.array([numbers(row.cells, mark) for row in rows if len(row.cells) == width])
    return table[:, np.isfinite(table).all(0)]


def _is_a_scale(row: Array, below: Array) -> bool:
    """Whether the row rises or falls as years (2021, 2022) or wavelengths (400, 412.5) do."""
    direction = np.sign(row[1] - row[0])
    steps = np.diff(row) * direction
    if not (steps > 0).all():
        return False
    if len(row) > 2 and steps.max() < 1.1 * steps.min():
        return True
    close = (steps <= np.minimum(row[:-1], row[1:])).all()
    rounded = (row == row.round(1)).all()
    usual_order = len(row) > 2 and (np.diff(below) * direction > 0).all(1).mean() > 0.5
    return bool(close and not usual_order and (rounded or len(row) >= _LONG_RUN))


def _is_apart(column: Array) -> bool:
    """Whether the first value has another size than all the rest. Zero has no size."""
    if not (column[0] and column[1:].any()):
        return False
    sizes = np.log(np.abs(column))
    gap = max(sizes[0] - sizes[1:].max(), sizes[1:].min() - sizes[0])
    # The first value of a sorted column is always its extreme, so its gap must be unusual too.
    steps = np.diff(column)
    is_sorted = len(steps) > 1 and ((steps >= 0).all() or (steps <= 0).all())
    if is_sorted and gap < 3 * abs(sizes[1] - sizes[2]):
        return False
    # Apart by a factor of 2 * 100^(1/n), since a few rows (n) show little of a column's range.
    return bool(gap > math.log(2) + math.log(100) / len(steps))
