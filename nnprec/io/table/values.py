"""A sheet's cells as numbers, with a decimal point or a decimal comma."""

import math
import re
from array import array
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnprec.errors import UserError
from nnprec.io.config import InputConfig
from nnprec.io.config.section import shown
from nnprec.io.table.layout import VALUE, Layout, find_layout, listed
from nnprec.io.table.rows import Row, Sheet, read_sheet
from nnprec.numerics.arrays import Array

_GROUP = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    mark: re.compile(
        rf"([-+]?(?:[1-9]\d{{0,2}}(?:[{other}{_GROUP}]\d{{3}})+|\d*))(?:[{mark}](\d*))?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_NONFINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"true": 1.0, "false": 0.0}
_MARKS = {"point": ".", "comma": ","}
_TOTALS = ("total", "totals", "grand total", "sum")
_LEAVE_OUT = "leave a column out with --exclude-columns, or `input.exclude_columns`"


def read_table(
    path: Path, config: InputConfig, width: int | None = None, *, finite: bool = True
) -> Array:
    """As float64 [rows, columns]. `width` is the number of columns that the caller needs.

    A NaN is a mistake in data, but may be what a runtime computed: then `finite` is False.
    """
    sheet = read_sheet(path, decimal_comma=config.decimal == "comma")
    layout = find_layout(sheet, config)
    count = len(layout.names)
    if count != (width or count) or not count:
        cause = f"it has {count} column{'s' * (count != 1)} ({listed([*layout.names.values()])})"
        hint = _LEAVE_OUT if count > (width or 0) else None
        if (count, width, sheet.delimiter) == (2, 1, ","):
            hint = f"{hint}; or, if the commas are decimal marks, set `input.decimal: comma`"
        raise sheet.mistake(None, f"{cause}, but a sample takes {width or 'at least 1'}", hint)
    readings = {mark: array("d") for mark in _possible_marks(sheet, config)}
    doubt = None
    for row in sheet.rows():
        if row.line < layout.first_line or row.comment:
            continue
        cells = _cells(sheet, layout, row)
        numbers = {mark: _numbers(cells, mark) for mark in readings}
        fitting = [mark for mark in numbers if all(map(math.isfinite, numbers[mark]))]
        if not fitting and not finite:
            fitting = [mark for mark in numbers if all(map(_is_value, cells, numbers[mark]))]
        if not fitting:
            raise _not_a_number(sheet, layout, row, [*readings])
        if len(fitting) > 1 and not doubt and numbers["."] != numbers[","]:
            cell = next(cell for cell in cells if _number(cell, ".") != _number(cell, ","))
            cause = f"'{cell}' could have a decimal mark or a thousands separator"
            doubt = sheet.mistake(row.line, cause, "set `input.decimal` to point or comma")
        readings = {mark: readings[mark] for mark in fitting}
        for mark in fitting:
            readings[mark].extend(numbers[mark])
    # The word would stand in a column that is left out, such as an id.
    if any(cell.lower().rstrip(":") in _TOTALS for cell in row.cells):
        raise sheet.mistake(row.line, "the last row is a total, not a sample", "delete it")
    if doubt and len(readings) > 1:
        raise doubt
    return np.frombuffer(next(iter(readings.values()))).reshape(-1, count)


def _possible_marks(sheet: Sheet, config: InputConfig) -> str:
    if config.decimal:
        return _MARKS[config.decimal]
    if sheet.delimiter == ";":
        return ".,"
    sign = re.compile(r'"[-+\d.]*\d,\d[\d.,eE+-]*"' if sheet.delimiter == "," else r"\d,\d")
    return ".," if any(map(sign.search, sheet.lines)) else "."


def _cells(sheet: Sheet, layout: Layout, row: Row) -> list[str]:
    cells = row.cells + [""] * (layout.width - len(row.cells))
    if len(cells) > layout.width or any(cells[i] for i in layout.blank):
        raise sheet.mistake(row.line, "this row has more cells than the others")
    return [cells[i] for i in layout.names]


def _numbers(cells: list[str], mark: str) -> list[float]:
    """NaN where a cell is not a number."""
    if mark == "." or not any("." in cell for cell in cells):
        with suppress(ValueError):
            return [float(cell if mark == "." else cell.replace(",", ".")) for cell in cells]
    return [_number(cell, mark) for cell in cells]


def _number(cell: str, mark: str) -> float:
    cell = cell.lower().replace("\N{MINUS SIGN}", "-")
    if match := _NUMBER[mark].fullmatch(cell):
        whole, fraction, exponent = match.groups("")
        with suppress(ValueError):
            return float(f"{re.sub(f'[.,{_GROUP}]', '', whole)}.{fraction}{exponent}")
    return float(cell) if _NONFINITE.fullmatch(cell) else _TRUTHS.get(cell, math.nan)


def _is_value(cell: str, number: float) -> bool:
    return math.isfinite(number) or _NONFINITE.fullmatch(cell) is not None


def _not_a_number(sheet: Sheet, layout: Layout, row: Row, marks: list[str]) -> UserError:
    cells = dict(zip(layout.names, _cells(sheet, layout, row), strict=True))
    bad = {
        mark: [i for i, cell in cells.items() if not math.isfinite(_number(cell, mark))]
        for mark in marks
    }
    position = min(bad.values(), key=len)[0]
    cell, column = cells[position], f"column '{layout.names[position]}'"
    if not cell:
        return sheet.mistake(row.line, f"{column} has no value")
    if any(math.isfinite(_number(cell, mark)) for mark in _NUMBER):
        return sheet.mistake(row.line, f"{column} has '{cell}', with another decimal mark")
    hint = _LEAVE_OUT if row.line == layout.first_line and not VALUE.fullmatch(cell) else None
    return sheet.mistake(row.line, f"{column} has {shown(cell)}, not a finite number", hint)
