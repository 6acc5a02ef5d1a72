"""The lines of text that a language model is fed: the user's, or a few of our own."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.limits import MAX_TEXT_BYTES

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
    with reading(path) as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        cause = f"a text file may have at most {MAX_TEXT_BYTES:,} bytes"
        raise UserError(cause, place=str(path), hint="a few thousand words are enough")
    try:
        # Only Unicode's encodings can be told apart without guessing.
        lines = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).readlines()
        if not any("\0" in line for line in lines):
            return lines
    except UnicodeError:
        pass
    raise UserError("this is not UTF-8 or UTF-16 text", place=str(path), hint="save it as UTF-8")
