"""Fitting a long layer name into a narrow place."""

import re

from rich.cells import cell_len

_KEPT_IN_FRONT = 3  # enough to tell an encoder from a decoder


def shorten(name: str, width: int, mark: str = "…") -> str:
    """Cuts from the middle, first what comes before the number that tells like blocks apart."""
    if cell_len(name) <= width:
        return name
    head = 0
    number = re.search(r"\d+\W?", name)
    if number and number.start() > _KEPT_IN_FRONT + len(mark):
        cut = min(number.start(), _KEPT_IN_FRONT + len(mark) + cell_len(name) - width)
        name = name[:_KEPT_IN_FRONT] + mark + name[cut:]
        head = _KEPT_IN_FRONT + len(mark) + number.end() - cut
    elif number:
        head = number.end()
    if cell_len(name) <= width:
        return name
    room = width - len(mark)
    start = name[: min(max(head, room // 3), room // 2)]
    end = name[len(start) :][-room:]
    while end and cell_len(start + end) > room:
        end = end[1:]
    return start + mark + end
