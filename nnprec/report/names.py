"""Fitting long layer names into a narrow place.

A name is a path, whose parts go whole and from the left: like layers share their start. The last
part and the block's number stay, and so does any part without which two names would look alike.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby, zip_longest

from rich.cells import cell_len, set_cell_size

from nnprec.report.grouping import grouped

_PART = re.compile(r"[./]*[^./]+[./]*|[./]+")  # with the separators around it
_NUMBERED = re.compile(r"\d[./]")
_ROUNDS = 3  # so many parts may stay to tell names apart


def shortened(names: Iterable[str], width: int, mark: str = "…") -> dict[str, str]:
    """Each name in at most `width` cells.

    In 28, `encoder.layer.3.attention.output.dense` is `…3.attention.output.dense`.
    """
    short = {name: name for name in names}
    parts = {name: _PART.findall(name) for name in short if cell_len(name) > width}
    telling: dict[str, set[int]] = {name: set() for name in parts}
    alike = [*parts]
    for _ in range(_ROUNDS + 1):
        short |= {name: _fitted(parts[name], telling[name], width, mark) for name in alike}
        alike = []
        for group in grouped(parts, short.__getitem__).values():
            columns = enumerate(zip_longest(*map(parts.__getitem__, group)))
            differing = [index for index, column in columns if len(set(column)) > 1]
            for name in group if differing else ():
                telling[name].add(next((i for i in differing if i not in telling[name]), 0))
                alike.append(name)
    return short


def _fitted(parts: Sequence[str], telling: Collection[int], width: int, mark: str) -> str:
    last = len(parts) - 1
    number = next((i for i, part in enumerate(parts) if _NUMBERED.search(part)), last)
    kept = {number, last, *telling}
    if last and last not in telling:
        # A converter's `MatMul_quant_output_scale_mul` says less than the module before it.
        spellings = ([*parts[:last], end] for end in _spellings(parts[last], mark))
        roomy = (x for x in spellings if cell_len(_joined(x, {*kept, last - 1}, mark)) <= width)
        parts = next(roomy, parts)
    start = last
    while start and cell_len(_joined(parts, {*kept, *range(start - 1, last)}, mark)) <= width:
        start -= 1
    start += parts[start][0].isdigit() and start > number  # `…2…0/attention` would be a riddle
    kept.update(range(start, last))
    return _without_middle(_joined(parts, kept, mark), width, mark)


def _joined(parts: Sequence[str], kept: Collection[int], mark: str) -> str:
    """A mark stands for each gap, and for the separator before it."""
    text = ""
    for stays, indices in groupby(range(len(parts)), kept.__contains__):
        text = text + "".join(parts[i] for i in indices) if stays else text.rstrip("./") + mark
    return text


def _spellings(part: str, mark: str) -> list[str]:
    """Whole and, if it has four words or more, as its first and last, and as its first."""
    first, *words = part.split("_")
    return [part, first + mark + words[-1], first + mark] if len(words) > 2 else [part]


def _without_middle(text: str, width: int, mark: str) -> str:
    if cell_len(text) <= width:
        return text
    room = width - len(mark)
    start = _start(text, room // 2).removesuffix(mark)
    return start + mark + _start(text[::-1], room - cell_len(start)).removesuffix(mark)[::-1]


def _start(text: str, width: int) -> str:
    """As much of it as fits."""
    return set_cell_size(text, max(width, 0)).rstrip()
