"""Where a sheet's data starts, below any title and header, and which columns hold the samples."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from nnprec.errors import nearest
from nnprec.io.config import InputConfig
from nnprec.io.table.rows import Row, Sheet

_ROWS_LOOKED_AT = 200

# Also what stands where a number is missing, so that a broken first row is not taken for a header.
VALUE = re.compile(
    r"[\W_]*\d[\W\d_e]*|[-+]?(nan|inf|infinity)|true|false|n/?a|null|none|#\S+[!?a]", re.I
)
_PANDAS_INDEX = ("", "Unnamed: 0")


@dataclass(frozen=True)
class Layout:
    first_line: int
    names: dict[int, str]  # of the columns to read, by position
    blank: list[int]
    width: int


def find_layout(sheet: Sheet, config: InputConfig) -> Layout:
    rows = list(islice(sheet.rows(), _ROWS_LOOKED_AT))
    above, data = _split(sheet, rows, config)
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    # Sheets often start at column B, or leave a column blank between others.
    filled = {i for row in data for i, cell in enumerate(row.cells[:width]) if cell}
    headers = [
        row for row in above if len(row.cells) >= width and all(row.cells[i] for i in filled - {0})
    ]
    named = [row for row in headers if _names_any(row, config.exclude_columns)]
    header = (named or headers)[-1].cells if headers else []
    if len(header) > width and (sheet.delimiter == " " or above[-1].comment):
        header = []  # a sentence, not names
    names = {
        i: header[i] if i < len(header) and header[i] else str(i + 1)
        for i in range(max(width, len(header)))
        if i in filled or (i < len(header) and header[i])
    }
    ignored = _excluded(sheet, names, config.exclude_columns)
    if header and header[0] in _PANDAS_INDEX and 0 in names:
        ignored.add(0)
    kept = {i: name for i, name in names.items() if i not in ignored}
    blank = [i for i in range(width) if i not in names]
    return Layout(data[0].line, kept, blank, max(width, len(header)))


def _values_in(row: Row) -> int:
    return 0 if row.comment else sum(bool(VALUE.fullmatch(cell)) for cell in row.cells)


def _names_any(row: Row, names: Sequence[str]) -> bool:
    cells = {cell.casefold() for cell in row.cells}
    return any(name.casefold() in cells and not name.isdigit() for name in names)


def _split(sheet: Sheet, rows: list[Row], config: InputConfig) -> tuple[list[Row], list[Row]]:
    """The rows above the data, and the data."""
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
        start = 0
    elif start + 1 < len(rows) and _names_columns(sheet, rows, start, config):
        start += 1
    data = [row for row in rows[start:] if not row.comment]
    if not data:
        raise sheet.mistake(None, "there are no rows of numbers below the header")
    return rows[:start], data


def _ends_in_title(above: Sequence[Row], below: Row) -> bool:
    """Such as `Exported, 2024`: words where the data has a number, with no header above them."""
    last = above[-1]
    wordy = bool(last.cells[0]) and 2 * _values_in(last) <= len(last.cells)
    return (
        wordy
        and not VALUE.fullmatch(last.cells[0])
        and bool(VALUE.fullmatch(below.cells[0]))
        and all(len(row.cells) != len(below.cells) for row in above)
    )


def _names_columns(sheet: Sheet, rows: list[Row], start: int, config: InputConfig) -> bool:
    """Whether the first row with numbers in it is a header all the same."""
    row, below = rows[start], rows[start + 1 :]
    if _names_any(row, config.exclude_columns):
        return True
    if start and len(rows[start - 1].cells) == len(row.cells) and not rows[start - 1].comment:
        return False
    if config.header:
        return True
    # pandas names columns 0, 1, 2 and so on by default, and always writes floats with a point.
    indexed = not row.cells[0] and bool(below[0].cells[0])
    numbers = row.cells[indexed:]
    if numbers != [str(i) for i in range(len(numbers))]:
        return False
    if indexed or (
        len(numbers) > 1 and not any(c.lstrip("-").isdigit() for r in below for c in r.cells)
    ):
        return True
    if len(numbers) > 2:
        cause = "this row could be a sample, or the names that pandas gives columns"
        raise sheet.mistake(row.line, cause, "set `input.header` to true or false")
    return False


def _excluded(sheet: Sheet, names: dict[int, str], unwanted: Sequence[str]) -> set[int]:
    return {
        position
        for item in unwanted
        for name in ([item] if item in names.values() else item.split(","))
        for position in columns_named(sheet, names, name)
    }


def columns_named(sheet: Sheet, names: dict[int, str], name: str) -> list[int]:
    """Their positions. Letter case counts only where it tells columns apart."""
    found = [i for i in names if names[i] == name] or [
        i for i in names if names[i].casefold() == name.strip().casefold()
    ]
    if not found:
        hint = nearest(name, names.values()) or f"they are {listed([*names.values()])}"
        raise sheet.mistake(None, f"no column is named '{name}'", hint)
    return found


def listed(names: Sequence[str]) -> str:
    """The first and the last, since that is where labels and ids usually are."""
    return ", ".join(names if len(names) <= 40 else [*names[:10], "...", *names[-10:]])
