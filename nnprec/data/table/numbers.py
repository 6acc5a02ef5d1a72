"""A cell as a number, with a decimal point or a decimal comma."""

import math
import re
from contextlib import suppress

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
