"""Where a sheet's data starts, below any title and header, and which columns hold the samples."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Literal

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.data.table.cells import MARKS, CsvRow, Sheet, is_number, numbers
from nnprec.errors import nearest
from nnprec.numerics.arrays import Array

_ROWS_LOOKED_AT = 200

# A number, or a stand-in such as N/A or #DIV/0!. A first row with those is data, not a header.
VALUE = re.compile(
    r"[\W_]*\d[\W\d_e]*|[-+]?(nan|inf|infinity)|true|false|n/?a|null|none|#\S+[!?a]", re.I
)
_PANDAS_INDEX = ("", "Unnamed: 0")

FileRole = Literal["input", "targets", "outputs"]

_LONG_RUN = 5  # 5 random values rise or fall with the chance 2 / 5! = 1/60


@dataclass(frozen=True)
class Layout:
    first_line: int
    names: dict[int, str]  # of all the columns, by position
    chosen: list[int]  # the columns to read, in order
    has_header: bool
    blank: list[int]
    width: int


def find_layout(sheet: Sheet, config: InputConfig, role: FileRole) -> Layout:
    rows = list(islice(sheet.rows(), _ROWS_LOOKED_AT))
    wordy = role == "targets" and not any(is_number(cell) for row in rows for cell in row.cells)
    start = _start_of_words(sheet, config) if wordy else _start(sheet, rows, config, role)
    above, data = rows[:start], [row for row in rows[start:] if not row.comment]
    if not data:
        raise sheet.mistake(None, "there are no rows of numbers below the header")
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    # Sheets often start at column B, or leave a column blank between others.
    filled = {i for row in data for i, cell in enumerate(row.cells[:width]) if cell}
    headers = [
        row for row in above if len(row.cells) >= width and all(row.cells[i] for i in filled - {0})
    ]
    named = [row for row in headers if _names_any(row, config)]
    header = (named or headers)[-1].cells if headers else []
    if len(header) > width and (sheet.delimiter == " " or above[-1].comment):
        header = []  # a sentence, not names
    names = {
        i: header[i] if i < len(header) and header[i] else str(i + 1)
        for i in range(max(width, len(header)))
        if i in filled or (i < len(header) and header[i])
    }
    chosen = _chosen(sheet, names, config, indexed=bool(header) and header[0] in _PANDAS_INDEX)
    blank = [i for i in range(width) if i not in names]
    return Layout(data[0].line, names, chosen, bool(header), blank, max(width, len(header)))


def _values_in(row: CsvRow) -> int:
    return 0 if row.comment else sum(bool(VALUE.fullmatch(cell)) for cell in row.cells)


def _names_any(row: CsvRow, config: InputConfig) -> bool:
    """Whether the row has a name from `columns` or `exclude_columns`. Numbers do not count."""
    cells = {cell.casefold() for cell in row.cells}
    names = (*config.columns, *config.exclude_columns)
    return any(name.casefold() in cells and not name.isdigit() for name in names)


def _start_of_words(sheet: Sheet, config: InputConfig) -> int:
    """The rows above the data in a file of class names. A word that never recurs is a header."""
    rows = list(sheet.rows())
    if config.header is False or not rows:
        return 0
    if named := [i for i, row in enumerate(rows) if _names_any(row, config)]:
        return named[0] + 1
    counts = Counter(tuple(row.cells) for row in rows)
    unique = [*takewhile(lambda row: row.comment or counts[*row.cells] == 1, rows)]
    # Only a comment's mark, Excel's `sep=` or an empty row tells a title from a rare class.
    spaced = rows[-1].line - rows[-2:][0].line > 1
    titles = [
        count
        for count, (row, below) in enumerate(zip(unique, rows[1:], strict=False), 1)
        if row.comment
        or row.cells[0].startswith("sep=")
        or (below.line > row.line + 1 and not spaced)
    ]
    start = max(titles, default=0)
    return start + 1 if config.header or start < len(unique) else start


def _start(sheet: Sheet, rows: list[CsvRow], config: InputConfig, role: FileRole) -> int:
    """The number of rows above the data."""
    counts = [_values_in(row) for row in rows]
    if not any(counts):
        raise sheet.mistake(None, "there are no rows of numbers")
    tally = Counter(counts)
    usual = max(tally, key=lambda count: count * tally[count])
    full = [i for i, count in enumerate(counts) if count >= usual]
    start = next(i for i in full if not _ends_in_title(rows[: i + 1], rows[full[-1]]))
    while start and counts[start - 1] and not _ends_in_title(rows[:start], rows[start]):
        start -= 1
    if config.header is False:
        return 0
    if start + 1 < len(rows) and _names_columns(sheet, rows, start, config, role):
        return start + 1
    return start


def _ends_in_title(above: Sequence[CsvRow], below: CsvRow) -> bool:
    """Such as `Exported, 2024`: words where the data has a number, with no header above them."""
    last = above[-1]
    wordy = bool(last.cells[0]) and 2 * _values_in(last) <= len(last.cells)
    return (
        wordy
        and not VALUE.fullmatch(last.cells[0])
        and bool(VALUE.fullmatch(below.cells[0]))
        and all(len(row.cells) != len(below.cells) for row in above)
    )


def _names_columns(
    sheet: Sheet, rows: list[CsvRow], start: int, config: InputConfig, role: FileRole
) -> bool:
    """Whether the first row with numbers in it is a header all the same."""
    row, below = rows[start], rows[start + 1 :]
    if _names_any(row, config):
        return True
    if start and len(rows[start - 1].cells) == len(row.cells) and not rows[start - 1].comment:
        return False
    if config.header:
        return True
    # pandas names columns 0, 1, 2 and so on by default, and always writes floats with a point.
    indexed = not row.cells[0] and bool(below[0].cells[0])
    names = row.cells[1:] if indexed else row.cells
    counting = names == [str(i) for i in range(len(names))]
    floats = not any(cell.lstrip("-").isdigit() for each in below for cell in each.cells)
    if counting and (indexed or (len(names) > 1 and floats)):
        return True
    if role == "outputs":  # odd values are no sign of a header here, and rows are counted later
        return False
    if counting and len(names) > 2:
        doubt = "the names that pandas gives columns"
    elif _may_be_names([each for each in rows[start:] if not each.comment]):
        doubt = "a header: its numbers are in order, and of another size than those below"
    else:
        return False
    hint = f"set `{role}.header` to true or false"
    raise sheet.mistake(row.line, f"this row could be a sample, or {doubt}", hint)


def _chosen(sheet: Sheet, names: dict[int, str], config: InputConfig, indexed: bool) -> list[int]:
    left_out = {i for found in _each_named(sheet, names, config.exclude_columns) for i in found}
    if not config.columns:
        return [i for i in names if i not in left_out and not (indexed and i == 0)]
    chosen = in_order(sheet, names, config.columns)
    if both := [names[i] for i in chosen if i in left_out]:
        cause = f"`input.columns` names '{both[0]}', which is a target or is left out"
        raise sheet.mistake(None, cause)
    return chosen


def in_order(sheet: Sheet, names: dict[int, str], wanted: Sequence[str]) -> list[int]:
    """The position of each column that is wanted."""
    positions: list[int] = []
    for first, *others in _each_named(sheet, names, wanted):
        if others:
            raise sheet.mistake(None, f"{len(others) + 1} columns are named '{names[first]}'")
        if first in positions:
            raise sheet.mistake(None, f"`columns` names '{names[first]}' twice")
        positions.append(first)
    return positions


def _each_named(sheet: Sheet, names: dict[int, str], items: Sequence[str]) -> list[list[int]]:
    """An item may be several names with commas between them, as on the command line."""
    return [
        _positions(sheet, names, name)
        for item in items
        for name in ([item] if item in names.values() else item.split(","))
    ]


def _positions(sheet: Sheet, names: dict[int, str], name: str) -> list[int]:
    """Of the columns of this name. Letter case counts only where it tells columns apart."""
    found = [i for i in names if names[i] == name] or [
        i for i in names if names[i].casefold() == name.strip().casefold()
    ]
    if not found:
        hint = nearest(name, names.values()) or f"they are {column_list([*names.values()])}"
        raise sheet.mistake(None, f"no column is named '{name}'", hint)
    return found


def column_list(names: Sequence[str]) -> str:
    """The first and the last, since that is where labels and ids usually are."""
    return ", ".join(names if len(names) <= 40 else [*names[:10], "...", *names[-10:]])


def _may_be_names(rows: Sequence[CsvRow]) -> bool:
    """Whether a first row of numbers may name the columns, as years and wavelengths do.

    It takes two signs. An outlier has another size than the rest, and a sample may happen to rise.
    """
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
