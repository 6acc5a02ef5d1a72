"""A document as GitHub's Markdown, for a pull request or a step summary."""

import re

from nnprec.report.document import (
    Answer,
    Block,
    Bullets,
    Cell,
    Document,
    Heading,
    Notice,
    Paragraph,
    TableBlock,
    visible,
)
from nnprec.report.logs import inert

_PIECE = re.compile(r"(?P<word>[\w:@+/.-]+)|[\\`*\[\]<>|&~#$]")
# GitHub finds emoji, mentions and links even in escaped text, but not in code.
_LIVE = re.compile(r":[\w+/-]|@|www\.")


def render(title: str, document: Document) -> str:
    blocks = [f"## {_escape(title)}", *map(_block, document)]
    return inert("\n\n".join(filter(None, blocks)) + "\n")


def _block(block: Block) -> str:
    match block:
        case Answer(text):
            return f"**{_escape(text)}**"
        case Heading(text, detail):
            return f"### {_escape(text)}" + (f"\n\n{_escape(detail)}" if detail else "")
        case Paragraph(text):
            return _escape(text)
        case Bullets(items):
            return "\n".join(f"- {_escape(item)}" for item in items)
        case Notice(tag, _, title, lines, options):
            text = " ".join([f"- **{tag}: {_escape(title)}.**", *map(_escape, lines)])
            return f"{text}\n\n      {visible(' '.join(options))}" if options else text
        case TableBlock(columns):
            grid = [
                [_escape(column.title) for column in columns],
                ["--:" if column.kind == "number" else ":--" for column in columns],
                *([_cell(cell) for cell in row] for row in block.rows),
            ]
            return "\n".join(f"| {' | '.join(row)} |" for row in grid)
    return ""


def _cell(cell: Cell) -> str:
    text = _escape(cell.text).strip()
    return f"**{text}**" if text and cell.tone == "bad" else text


def _escape(text: str) -> str:
    return _PIECE.sub(_escape_piece, visible(text))


def _escape_piece(piece: re.Match[str]) -> str:
    word = piece["word"]
    if word is None:
        return f"\\{piece[0]}"
    if _LIVE.search(word):
        return f"`{word}`"
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", word)  # a_b needs no escape; _a_ does
