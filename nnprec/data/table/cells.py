"""A CSV file's text as rows of cells, and a cell as a number with either decimal mark."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import chardet
import clevercsv

from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.limits import MAX_CSV_BYTES

MARKS = ".,"
NONFINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)

_GROUP = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    mark: re.compile(
        rf"([-+]?(?:[1-9]\d{{0,2}}(?:[{other}{_GROUP}]\d{{3}})+|\d*))(?:[{mark}](\d*))?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_TRUTHS = {"true": 1.0, "false": 0.0}


class CsvRow(NamedTuple):
    line: int
    cells: list[str]  # stripped, and with no empty ones at the end
    comment: bool  # as numpy.savetxt writes its header


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: list[str]
    delimiter: str

    def rows(self) -> Iterator[CsvRow]:
        """Those that are not empty."""
        lines = (line.rstrip(" \n") + "\n" for line in self.lines)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                cells = list(map(str.strip, cells))
                comment = self.lines[reader.line_num - 1].startswith("# ")
                if comment:
                    first = cells[0].removeprefix("#").strip()
                    cells[:1] = [first] if first or self.delimiter != " " else []
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield CsvRow(reader.line_num, cells, comment)
        except csv.Error as error:
            raise self.mistake(reader.line_num, f"not valid CSV: {error}") from None

    def mistake(self, line: int | None, cause: str, hint: str | None = None) -> UserError:
        return UserError(cause, place=f"{self.path}:{line}" if line else str(self.path), hint=hint)


def read_sheet(path: Path, *, decimal_comma: bool) -> Sheet:
    with reading(path) as raw:
        if path.stat().st_size > MAX_CSV_BYTES:
            cause = f"a CSV file may have at most {MAX_CSV_BYTES:,} bytes"
            raise UserError(cause, place=str(path), hint="an .npy file may have any size")
        try:
            with path.open(encoding=_encoding(raw)) as file:
                lines = file.readlines()
        except (UnicodeError, LookupError):
            raise UserError("this is not text", place=str(path), hint="save it as UTF-8") from None
    return Sheet(path, lines, _delimiter(lines, decimal_comma))


def _encoding(file: BinaryIO) -> str:
    """Plain lines are left out: among rows of numbers, chardet takes `°C` for Thai."""
    telling = b"".join(islice((x for x in file if not x.isascii() or b"\0" in x), 1000))
    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(telling, encoding_era=era, prefer_superset=True)["encoding"] or "utf-8"


def _delimiter(lines: list[str], decimal_comma: bool) -> str:
    """A mark that most sampled lines have. They come from the middle, away from any titles."""
    numeric = [line for line in lines[:400] if line[:2] != "# " and any(map(str.isdigit, line))]
    sample = [line.strip(" \n")[:400] for line in numeric[len(numeric) // 3 :][:9]]
    common = [mark for mark in "\t;|, " if 2 * sum(mark in s for s in sample) > len(sample)]
    if decimal_comma and not any('"' in line for line in sample):
        common = [mark for mark in common if mark != ","]
    # Commas and spaces also occur inside numbers.
    candidates = [mark for mark in common if mark not in ", "] or common
    if len(candidates) > 1:
        dialect = clevercsv.Detector().detect("\n".join(sample), delimiters=candidates)
        candidates = [dialect.delimiter] if dialect and dialect.delimiter else candidates
    return next(iter(candidates), ";" if decimal_comma else ",")


def numbers(cells: list[str], mark: str) -> list[float]:
    """NaN where a cell is not a number."""
    if mark == "." or not any("." in cell for cell in cells):
        with suppress(ValueError):
            return [float(cell if mark == "." else cell.replace(",", ".")) for cell in cells]
    return [number(cell, mark) for cell in cells]


def number(cell: str, mark: str) -> float:
    cell = cell.lower().replace("\N{MINUS SIGN}", "-")
    if match := _NUMBER[mark].fullmatch(cell):
        whole, fraction, exponent = match.groups("")
        with suppress(ValueError):
            return float(f"{re.sub(f'[.,{_GROUP}]', '', whole)}.{fraction}{exponent}")
    return float(cell) if NONFINITE.fullmatch(cell) else _TRUTHS.get(cell, math.nan)


def is_number(cell: str) -> bool:
    """A finite one, with either mark."""
    return any(math.isfinite(number(cell, mark)) for mark in MARKS)
