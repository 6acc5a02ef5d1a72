"""CSV files as people save them: one sample a row. What could be read two ways is refused."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.config.section import shown
from nnprec.data.table.cells import (
    MARKS,
    NONFINITE,
    CsvRow,
    Sheet,
    is_number,
    number,
    numbers,
    read_sheet,
)
from nnprec.data.table.layout import VALUE, FileRole, Layout, column_list, find_layout, in_order
from nnprec.errors import UserError, counted
from nnprec.numerics.arrays import Array

_MARKS = {"point": ".", "comma": ","}
_TOTALS = ("total", "totals", "grand total", "sum")
_LEAVE_OUT = "leave a column out with --exclude-columns, or choose them with `input.columns`"
_MISSING = re.compile(r"|[-?]|n/?a|nan|null|#\S+[!?a]", re.IGNORECASE)


@dataclass(frozen=True)
class CsvTable:
    sheet: Sheet
    layout: Layout
    decimal: str | None
    role: FileRole

    @classmethod
    def open(cls, path: Path, config: InputConfig, role: FileRole = "input") -> Self:
        sheet = read_sheet(path, decimal_comma=config.decimal == "comma")
        if role == "targets" and sheet.delimiter == " " and not config.columns:
            *_, last = sheet.rows()
            if not all(map(VALUE.fullmatch, last.cells)):  # `type 2` is one class name
                sheet = replace(sheet, delimiter=",")
        return cls(sheet, find_layout(sheet, config, role), config.decimal, role)

    def targets(self, columns: Sequence[str]) -> Self:
        """Other columns of the same rows."""
        chosen = in_order(self.sheet, self.layout.names, columns)
        return replace(self, layout=replace(self.layout, chosen=chosen), role="targets")

    @property
    def columns(self) -> list[str]:
        """Their names or, where there is no header, their numbers from 1."""
        return [self.layout.names[i] for i in self.layout.chosen]

    @property
    def header(self) -> tuple[str, ...]:
        return tuple(self.columns) if self.layout.has_header else ()

    @property
    def described(self) -> str:
        """For the report, where an id among the inputs or two swapped columns can be seen."""
        names = column_list(self.columns)
        text = f"the columns {names}, in this order" if self.columns[1:] else f"the column {names}"
        return text if self.header else f"{text}; the file has no header"

    def numbers(self, width: int | None = None) -> Array:
        """As float64 [rows, columns]. `width` is the number of columns that the caller needs."""
        self._check_width(width)
        readings = {mark: array("d") for mark in _possible_marks(self.sheet, self.decimal)}
        doubt = None
        for row, cells in self._rows():
            read = {mark: numbers(cells, mark) for mark in readings}
            fitting = [mark for mark in read if all(map(math.isfinite, read[mark]))]
            if not fitting and self.role == "outputs":  # a runtime may have computed NaN
                fitting = [mark for mark in read if all(map(_is_value, cells, read[mark]))]
            if not fitting:
                raise self._not_a_number(row, cells, [*readings])
            if len(fitting) > 1 and not doubt and read["."] != read[","]:
                cell = next(cell for cell in cells if number(cell, ".") != number(cell, ","))
                cause = f"'{cell}' could have a decimal mark or a thousands separator"
                doubt = self.sheet.mistake(row.line, cause, "set `input.decimal` to point or comma")
            readings = {mark: readings[mark] for mark in fitting}
            for mark in fitting:
                readings[mark].extend(read[mark])
        # A row of totals gets this far if "Total" stands in a column that is left out.
        if any(cell.lower().rstrip(":") in _TOTALS for cell in row.cells):
            raise self.sheet.mistake(row.line, "the last row is a total, not a sample", "delete it")
        if doubt and len(readings) > 1:
            raise doubt
        return np.frombuffer(next(iter(readings.values()))).reshape(-1, len(cells))

    def class_names(self) -> Array | None:
        """As text [rows, columns], or None if any cell is a number."""
        if any(is_number(cell) for _, cells in self._rows() for cell in cells):
            return None
        names = []
        for row, cells in self._rows():
            for column, cell in zip(self.columns, cells, strict=True):
                if _MISSING.fullmatch(cell):
                    only = f", only '{cell}'" if cell else ""
                    cause = f"column '{column}' has no value{only}"
                    raise self.sheet.mistake(row.line, cause)
            names.append(cells)
        return np.array(names)

    def _rows(self) -> Iterator[tuple[CsvRow, list[str]]]:
        """Each row of data, and its chosen cells."""
        layout = self.layout
        for row in self.sheet.rows():
            if row.line >= layout.first_line and not row.comment:
                cells = row.cells + [""] * (layout.width - len(row.cells))
                if len(cells) > layout.width or any(cells[i] for i in layout.blank):
                    raise self.sheet.mistake(row.line, "this row has more cells than the others")
                yield row, [cells[i] for i in layout.chosen]

    def _check_width(self, width: int | None) -> None:
        if not (count := len(self.columns)):
            raise self.sheet.mistake(None, "every column is a target or is left out")
        if count != (width or count):
            cause = f"it has {counted(count, 'column')} ({column_list(self.columns)})"
            hint = _LEAVE_OUT if count > (width or 0) else None
            if (count, width, self.sheet.delimiter) == (2, 1, ","):
                hint = f"{hint}; or, if the commas are decimal marks, set `input.decimal: comma`"
            raise self.sheet.mistake(None, f"{cause}, but a sample takes {width}", hint)

    def _not_a_number(self, row: CsvRow, cells: list[str], marks: list[str]) -> UserError:
        bad = [[not math.isfinite(number(cell, mark)) for cell in cells] for mark in marks]
        position = min(bad, key=sum).index(True)
        cell, column = cells[position], f"column '{self.columns[position]}'"
        if not cell:
            return self.sheet.mistake(row.line, f"{column} has no value")
        if is_number(cell):
            return self.sheet.mistake(row.line, f"{column} has '{cell}', with another decimal mark")
        hint = None
        if row.line == self.layout.first_line and not VALUE.fullmatch(cell):
            hint = "choose columns with `targets.columns`" if self.role == "targets" else _LEAVE_OUT
        return self.sheet.mistake(
            row.line, f"{column} has {shown(cell)}, not a finite number", hint
        )


def read_table(
    path: Path, config: InputConfig, width: int | None = None, *, finite: bool = True
) -> Array:
    """A NaN is a mistake in data, but may be what a runtime computed: then `finite` is False."""
    return CsvTable.open(path, config, "input" if finite else "outputs").numbers(width)


def _possible_marks(sheet: Sheet, decimal: str | None) -> str:
    if decimal:
        return _MARKS[decimal]
    if sheet.delimiter == ";":
        return MARKS
    sign = re.compile(r'"[-+\d.]*\d,\d[\d.,eE+-]*"' if sheet.delimiter == "," else r"\d,\d")
    return MARKS if any(map(sign.search, sheet.lines)) else "."


def _is_value(cell: str, value: float) -> bool:
    return math.isfinite(value) or NONFINITE.fullmatch(cell) is not None
