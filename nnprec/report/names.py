"""Fitting a long layer name into a narrow place."""

import re

from rich.cells import cell_len, set_cell_size


def shorten(name: str, width: int, mark: str = "…") -> str:
    """Keeps the end and the first number, which tell like blocks apart.

    In 28 cells, `encoder.layer.3.attention.output.dense` is `enc…3.attention.output.dense`.
    """
    if cell_len(name) <= width:
        return name
    number = re.search(r"\d+\W?", name)
    head = number.end() if number else 0
    if number and number.start() > len(mark):
        rest = mark + name[number.start() :]
        kept = _fitting(name, width - cell_len(rest))
        name, head = kept + rest, len(mark) + len(number[0])
        if cell_len(name) <= width:
            return name
    room = width - len(mark)
    start = _fitting(name[: head or room // 3], room // 2)
    return start + mark + _fitting(name[::-1], room - cell_len(start))[::-1]


def _fitting(text: str, width: int) -> str:
    """As much of its start as fits."""
    return set_cell_size(text, max(width, 0)).rstrip()
