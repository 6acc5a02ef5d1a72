"""Turns lines of text into samples of tokens: one for each line, or pieces of one length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from nnprec.config.input import InputConfig, TextSource
from nnprec.data.inputs import samples_taken
from nnprec.data.text import OWN_SENTENCES, read_lines
from nnprec.errors import UserError
from nnprec.frontends.torch.model.borrowing import quiet
from nnprec.limits import MAX_TEXT_TOKENS
from nnprec.numerics.arrays import Array
from nnprec.results import InputOrigin, Note


@dataclass(frozen=True)
class TokenSamples:
    rows: Sequence[Sequence[int]]
    notes: Sequence[Note]  # for the report

    @property
    def width(self) -> int:
        return max(map(len, self.rows))

    def padded(self, pad: int, width: int) -> tuple[Array, Array]:
        """The tokens and their mask. Padding on the right moves no token from its position."""
        mask = np.arange(width) < np.array([*map(len, self.rows)])[:, None]
        tokens = np.full(mask.shape, pad, np.int64)
        tokens[mask] = np.concatenate(self.rows)
        return tokens, mask.astype(np.int64)


@dataclass(frozen=True)
class _Encoded:
    """A text's own tokens, and those that the tokenizer puts round them, such as [CLS]."""

    opening: list[int]
    body: list[int]
    closing: list[int]

    def room(self, length: int) -> int:
        return length - len(self.opening) - len(self.closing)

    def piece(self, start: int, length: int) -> list[int]:
        return [*self.opening, *self.body[start : start + self.room(length)], *self.closing]


def tokenized(
    text: TextSource | None, tokenizer: Any, longest: int, config: InputConfig
) -> TokenSamples:
    """`longest` is the most tokens that the model takes. With no text, our own is used."""
    place = str(text) if isinstance(text, Path) else config.place("text") or "text"
    origin = text.name if isinstance(text, Path) else "the text given" if text else "our own text"
    lines = read_lines(OWN_SENTENCES if text is None else text, place)
    if config.tokens is None:
        held = len(lines)
        rows, notes = _lines(_encoded(tokenizer, lines[: config.samples], place), longest)
    else:
        pieces = _pieces(_encoded(tokenizer, ["\n".join(lines)], place)[0], longest, config)
        held, rows = len(pieces), pieces[: config.samples]
        notes = [f"Each sample is a piece of the text, of {_lengths(rows)}."]
    _, part = samples_taken(config, held, origin)
    if (size := len(rows) * max(map(len, rows))) > MAX_TEXT_TOKENS:
        cause = f"{size:,} tokens, with their padding, are past the limit of {MAX_TEXT_TOKENS:,}"
        raise UserError(cause, place=place, hint="take fewer --samples, or cut it with --tokens")
    read = InputOrigin("read from", origin, part=part)
    own = "No text was given, so a few sentences of nnprec's own were used; --text gives yours."
    return TokenSamples(rows, [own if text is None else read, *notes])


def _encoded(tokenizer: Any, texts: Sequence[str], place: str) -> list[_Encoded]:
    """Those that have any tokens."""
    try:
        with quiet():
            batch = tokenizer([*texts], return_special_tokens_mask=True)
    except Exception as error:  # the tokenizers package raises no narrower class
        raise UserError(f"the tokenizer cannot read this: {error}", place=place) from None
    found = []
    for tokens, added in zip(batch["input_ids"], batch["special_tokens_mask"], strict=True):
        start = len([*takewhile(bool, added)])
        stop = len(tokens) - len([*takewhile(bool, reversed(added))])
        if start < stop:
            found.append(_Encoded(tokens[:start], tokens[start:stop], tokens[stop:]))
    if not found:
        raise UserError("the tokenizer finds no tokens in this text", place=place)
    return found


def _lines(lines: Sequence[_Encoded], longest: int) -> tuple[list[list[int]], list[str]]:
    rows = [line.piece(0, longest) for line in lines]
    notes = [f"Each sample is a line of {_lengths(rows)}."]
    if cut := sum(len(line.body) > line.room(longest) for line in lines):
        were = "1 line was" if cut == 1 else f"{cut:,} lines were"
        notes.append(f"{were} cut to the model's length of {longest:,} tokens.")
    return rows, notes


def _pieces(text: _Encoded, longest: int, config: InputConfig) -> list[list[int]]:
    length = config.tokens or longest
    if length > longest:
        raise config.mistake("tokens", f"the model takes at most {longest:,} tokens")
    if (room := text.room(length)) < 1:
        cause = f"the tokenizer's own {length - room} token(s) leave no room for text"
        raise config.mistake("tokens", cause)
    return [text.piece(start, length) for start in range(0, len(text.body), room)]


def _lengths(rows: Sequence[Sequence[int]]) -> str:
    lengths = [*map(len, rows)]
    least, most = min(lengths), max(lengths)
    span = f"{most:,} tokens" if most > 1 else f"{most} token"
    if least < most:
        span = f"{least:,} to {span}"
    return f"{span}, {sum(lengths):,} in all" if len(rows) > 1 else span
