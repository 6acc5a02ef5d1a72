"""A document as lines for a terminal. Names may be shortened to fit; numbers never are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.cells import cell_len, chop_cells
from rich.text import Text

from nnprec.report.document import (
    Abridged,
    Answer,
    Block,
    Bullets,
    Cell,
    Column,
    Document,
    Gallery,
    Grid,
    Heading,
    Notice,
    Paragraph,
    visible,
)
from nnprec.report.logs import inert
from nnprec.report.names import shorten

_STYLES = {"plain": "", "quiet": "dim", "good": "green", "warning": "yellow", "bad": "red"}
_GAP = "  "
_BAR = 5
_PROSE = 100  # longer lines are hard to read, however wide the terminal
_ROOMY_NAME = 24  # optional columns give way until names have this much
_TIGHT_NAME = 11  # with less than this, the table is split


@dataclass(frozen=True)
class Screen:
    width: int = 80
    encoding: str = "utf-8"

    def render(self, document: Document) -> Text:
        blocks = [block for block in document if not isinstance(block, Gallery)]
        lines = list(self._lines(blocks[0]))
        for before, block in pairwise(blocks):
            if not isinstance(before, Heading) and not isinstance(block, Answer):
                lines.append(Text())
            lines.extend(self._lines(block))
        for line in lines:
            line.rstrip()
            line.plain = inert(line.plain)  # wrapping can bring any part of a name to the front
        return Text("\n").join(lines)

    @property
    def _unicode(self) -> bool:
        return self.encoding.lower().startswith("utf")

    def _safe(self, text: str) -> str:
        return inert(visible(text)).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def _lines(self, block: Block) -> Iterator[Text]:
        match block:
            case Answer(text, tone):
                yield from self._wrap(text, f"bold {_STYLES[tone]}", rest="  ")
            case Heading(text, detail):
                lines = list(self._wrap(f"{text}: {detail}" if detail else text, rest="  "))
                lines[0].stylize("bold", 0, len(self._safe(text)))
                yield from lines
            case Paragraph(text):
                yield from self._wrap(text, rest="  ")
            case Bullets(items):
                for item in items:
                    yield from self._wrap(item, first="- ", rest="  ")
            case Notice():
                yield from self._notice(block)
            case Grid():
                yield from self._table(block)
            case Abridged():
                yield from self._wrap("--all shows every layer and finding.", "dim")

    def _wrap(self, text: str, style: str = "", first: str = "", rest: str = "") -> Iterator[Text]:
        width = min(self.width, _PROSE)
        longest = max(width - len(rest), _ROOMY_NAME)
        words = [part for word in self._safe(text).split() for part in chop_cells(word, longest)]
        for line in _pack(words, width, first, rest):
            yield Text(line, style.strip())

    def _notice(self, notice: Notice) -> Iterator[Text]:
        title = list(self._wrap(f"{notice.tag}: {notice.title}", "bold", rest="  "))
        title[0].stylize(_STYLES[notice.tone], 0, len(notice.tag) + 1)
        yield from title
        for line in notice.lines:
            yield from self._wrap(line, first="  ", rest="  ")
        # An option is never broken, and a backslash carries the paste on to the next line.
        options = _pack([*map(self._safe, notice.options)], self.width - 2, "    ", "    ")
        for index, line in enumerate(options, 1):
            yield Text(line + " \\" * (index < len(options)), "cyan")

    def _table(self, table: Grid) -> Iterator[Text]:
        columns = list(zip(table.columns, zip(*table.rows, strict=True), strict=True))
        while self._excess(columns, _ROOMY_NAME) > 0 and any(c.optional for c, _ in columns):
            del columns[next(i for i, (column, _) in enumerate(columns) if column.optional)]
        # What still does not fit goes into further tables, each with the first column again.
        part = columns[:2]
        for column in columns[2:]:
            if self._excess([*part, column], _TIGHT_NAME) > 0:
                yield from self._rows(part)
                yield Text()
                part = columns[:1]
            part.append(column)
        yield from self._rows(part)

    def _excess(self, columns: Sequence[tuple[Column, Sequence[Cell]]], name_width: int) -> int:
        widths = [self._width(column, cells, name_width) for column, cells in columns]
        return sum(widths) + len(_GAP) * (len(widths) - 1) - self.width

    def _width(self, column: Column, cells: Sequence[Cell], name_width: int) -> int:
        """Of the column, with its bars if it has any."""
        width = max(cell_len(self._safe(cell.text)) for cell in cells)
        if column.kind == "name":
            width = min(width, name_width)
        return max(width, len(column.title)) + _bar_width(cells)

    def _rows(self, columns: Sequence[tuple[Column, Sequence[Cell]]]) -> Iterator[Text]:
        name_width = max(self.width, _TIGHT_NAME)
        while name_width > _TIGHT_NAME and (excess := self._excess(columns, name_width)) > 0:
            name_width = max(name_width - (excess + 1) // 2, _TIGHT_NAME)
        drawn = [self._column(column, cells, name_width) for column, cells in columns]
        for row in zip(*drawn, strict=True):
            yield Text(_GAP).join(row)

    def _column(self, column: Column, cells: Sequence[Cell], name_width: int) -> list[Text]:
        bar_width = _bar_width(cells)
        width = self._width(column, cells, name_width) - bar_width
        drawn = []
        for cell in (Cell(column.title, "quiet"), *cells):
            text = shorten(self._safe(cell.text), width, "…" if self._unicode else "~")
            padding = " " * (width - cell_len(text))
            text = padding + text if column.kind == "number" else text + padding
            bar = f" {self._bar(cell.bar or 0)}".ljust(bar_width) if bar_width else ""
            drawn.append(Text.assemble((text, _STYLES[cell.tone]), (bar, "cyan")))
        return drawn

    def _bar(self, fraction: float) -> str:
        if not self._unicode:
            return "#" * round(fraction * _BAR)
        whole, eighths = divmod(round(fraction * _BAR * 8), 8)
        return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _bar_width(cells: Sequence[Cell]) -> int:
    return 1 + _BAR if any(cell.bar is not None for cell in cells) else 0


def _pack(words: Sequence[str], width: int, first: str, rest: str) -> list[str]:
    """Lines of as many whole words as fit, behind the `first` or the `rest` indent."""
    lines: list[str] = []
    for word in words:
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append((rest if lines else first) + word)
    return lines
