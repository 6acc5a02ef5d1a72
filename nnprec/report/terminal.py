"""A document as lines for a terminal. Names may be shortened to fit; numbers never are."""

import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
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
    Heading,
    Notice,
    Paragraph,
    TableBlock,
    grouped,
    inert,
    visible,
)

_STYLES = {"plain": "", "quiet": "dim", "good": "green", "warning": "yellow", "bad": "red"}
_GAP = 2  # between columns
_HANG = 2  # the indent of a wrapped line
_BAR = 5
_PROSE = 26, 100  # a shorter line would cut numbers, and a longer one is hard to read
_ROOMY_NAME = 24  # optional columns give way until names have this much
_TIGHT_NAME = 16  # with less than this, the table is split
_LAYOUT = Console()  # never prints

_PART = re.compile(r"[./]*[^./]+[./]*|[./]+")  # with the separators around it
_NUMBERED = re.compile(r"\d[./]")
_ROUNDS = 3  # so many parts may stay to tell names apart


@dataclass(frozen=True)
class Screen:
    width: int = 80
    encoding: str = "utf-8"

    def render(self, document: Document) -> Text:
        blocks = [block for block in document if not isinstance(block, Gallery)]
        lines = list(self._lines(blocks[0]))
        for before, block in pairwise(blocks):
            if not isinstance(before, Heading) and not isinstance(block, Answer | Abridged):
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
                yield from self._wrap(text, f"bold {_STYLES[tone]}")
            case Heading(text, detail):
                lines = self._wrap(f"{text}: {detail}" if detail else text)
                lines[0].stylize("bold", 0, len(self._safe(text)))
                yield from lines
            case Paragraph(text):
                yield from self._wrap(text)
            case Bullets(items):
                yield from (line for item in items for line in self._wrap(f"- {item}"))
            case Notice(tag, tone, title, paragraphs, options):
                lines = self._wrap(f"{tag}: {title}", "bold")
                lines[0].stylize(_STYLES[tone], 0, len(tag) + 1)
                yield from lines
                yield from (line for text in paragraphs for line in self._wrap(f"  {text}"))
                yield from self._options(options)
            case TableBlock(columns):
                yield from self._tables(list(columns))
            case Abridged():
                yield from self._wrap("--all shows every layer, finding and setting.", "dim")

    def _wrap(self, text: str, style: str = "") -> list[Text]:
        """Rich has no hanging indent, so the part of the text in the margin is wrapped apart."""
        text = self._safe(text)
        margin = "".join(chop_cells(text, _HANG)[:1])
        width = min(max(self.width, _PROSE[0]), _PROSE[1])
        lines = Text(text.removeprefix(margin)).wrap(_LAYOUT, width - _HANG)
        return [Text((" " * _HANG if i else margin) + x.plain, style) for i, x in enumerate(lines)]

    def _options(self, options: Sequence[str]) -> Iterator[Text]:
        """To paste into a shell: no option is broken, and a backslash continues the line."""
        words = " ".join(self._safe(option).replace(" ", "\0") for option in options)
        width = max(self.width - len("     \\"), 1)
        lines = textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)
        for line in " \\\n".join(lines).replace("\0", " ").splitlines():
            yield Text(f"    {line}", "cyan")

    def _tables(self, columns: list[Column]) -> Iterator[Text]:
        """Numbers are never cut, so columns that do not fit are left out or moved below."""
        columns = [self._safe_column(column) for column in columns]
        for optional in [column for column in columns if column.optional]:
            if self._spare(columns, _ROOMY_NAME) < 0:
                columns.remove(optional)
        # What still does not fit goes into further tables, each with the first column again.
        part = columns[:2]
        for column in columns[2:]:
            if self._spare([*part, column], _TIGHT_NAME) < 0:
                yield from (*self._table(part), Text())
                part = columns[:1]
            part.append(column)
        yield from self._table(part)

    def _spare(self, columns: Sequence[Column], name_width: int) -> int:
        """The width that is left over, with names shortened to `name_width`."""
        widths = (_width(x, name_width) for x in columns)
        bars = sum(1 + _BAR for x in columns if x.has_bars)
        return self.width - sum(widths) - bars - _GAP * (len(columns) - 1)

    def _safe_column(self, column: Column) -> Column:
        cells = [Cell(self._safe(x.text), x.tone, x.bar) for x in column.cells]
        return replace(column, title=self._safe(column.title), cells=cells)

    def _table(self, columns: Sequence[Column]) -> Iterator[Text]:
        name_width = _TIGHT_NAME + max(self._spare(columns, _TIGHT_NAME), 0)
        height = max(len(column.cells) for column in columns)
        drawn = (self._column(x, _width(x, name_width), height) for x in columns)
        for row in zip(*drawn, strict=True):
            yield Text.assemble(*(piece for cell in row for piece in cell))

    def _column(self, column: Column, width: int, height: int) -> Iterator[list[tuple[str, str]]]:
        """Each line's pieces of text with their styles, from the title down."""
        cells = [Cell(column.title, "quiet"), *column.cells]
        cells += [Cell("")] * (height - len(column.cells))
        short = shortened((cell.text for cell in cells), width, "…" if self._unicode else "~")
        bars = column.has_bars
        for cell in cells:
            text = (short[cell.text], _STYLES[cell.tone])
            blank = (" " * (width - cell_len(text[0])), "")
            pieces = [blank, text] if column.kind == "number" else [text, blank]
            if bars:
                pieces.append((f" {self._bar(cell.bar or 0):{_BAR}}", "cyan"))
            yield [*pieces, (" " * _GAP, "")]

    def _bar(self, fraction: float) -> str:
        if not self._unicode:
            return "#" * round(fraction * _BAR)
        whole, eighths = divmod(round(fraction * _BAR * 8), 8)
        return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _width(column: Column, name_width: int) -> int:
    width = max(cell_len(cell.text) for cell in column.cells)
    return max(min(width, name_width) if column.kind == "name" else width, cell_len(column.title))


def shortened(names: Iterable[str], width: int, mark: str = "…") -> dict[str, str]:
    """Each name in at most `width` cells.

    In 28, `encoder.layer.3.attention.output.dense` is `…3.attention.output.dense`.

    A name is a path, whose parts go whole and from the left: like layers share their start. The
    last part and the block's number stay, as does any part without which two names look alike.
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
            if not differing:
                continue
            for name in group:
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
    if parts[start][0].isdigit() and start > number:  # `…2…0/attention` would be a riddle
        start += 1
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
