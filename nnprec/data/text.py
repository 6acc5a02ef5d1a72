"""The lines of text that a language model is fed: the user's, or a few of our own."""

import re
from collections.abc import Sequence
from pathlib import Path

from nnprec.errors import UserError
from nnprec.files import as_text, read_at_most
from nnprec.limits import MAX_TEXT_BYTES

_QUOTED = r'"((?:[^"]++|"")*+)"'
_CELL = re.compile(rf'(?:{_QUOTED}[ \t]*|([^"\n]*+))\n')

# Of about one length, so that little work goes into padding.
OWN_SENTENCES = (
    "The last train had already left, so we walked home along the river.",
    "Water boils at a lower temperature on a mountain than it does at sea level.",
    "Could you tell me how long it takes to bake a loaf of bread?",
    "In 1998 the town had 450 people, and today it has more.",
)


def needs_text(place: str) -> UserError:
    cause = "a verdict needs text like that which the model will see"
    return UserError(cause, place=place, hint="give some with --text FILE")


def read_lines(text: Path | Sequence[str], place: str) -> list[str]:
    """Without empty lines and trailing spaces, which no one sees but a tokenizer would."""
    given = _in_file(text) if isinstance(text, Path) else text
    if lines := [*filter(None, map(str.rstrip, given))]:
        return lines
    raise UserError("there is no text", place=place)


def _in_file(path: Path) -> list[str]:
    content = read_at_most(path, MAX_TEXT_BYTES, "a text file", "a few thousand words are enough")
    text, ending = as_text(content, path), path.suffix.lower()
    if ending in (".json", ".jsonl") or (ending in (".csv", ".tsv") and _has_columns(text)):
        cause = "the file has several columns or fields, and all of them would be taken for text"
    elif text.startswith("{\\rtf"):
        cause = "this is rich text, whose markup would be taken for text"
    else:
        return _cells(text) or text.split("\n")
    hint = "save the text alone in a .txt file, with one sample a line"
    raise UserError(cause, place=str(path), hint=hint)


def _cells(text: str) -> list[str] | None:
    """Without the quotes that a spreadsheet adds. None if the file has any of another kind."""
    cells, start, text = [], 0, f"{text}\n"
    while match := _CELL.match(text, start):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        start = match.end()
    return cells if start == len(text) else None


def _has_columns(text: str) -> bool:
    """Whether one mark splits every row into equally many cells."""
    rows = [row for row in re.sub(_QUOTED, "", text).split("\n") if row.strip()]
    counts = ({row.count(mark) for row in rows} for mark in ",;\t")
    return len(rows) > 1 and any(len(each) == 1 and 0 not in each for each in counts)
