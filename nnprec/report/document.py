"""What a report says, apart from how it looks. The terminal, Markdown and HTML all draw these.

Every string is plain text. Each renderer escapes it, and makes it `inert`: CI services obey
commands that they find in a job's output, and a model's names must never be one.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, TypeVar

Tone = Literal["plain", "quiet", "good", "warning", "bad"]

# A backslash after group 1 defuses each command: `##[error]` becomes `##\[error]`.
_COMMAND = re.compile(
    r"(^ *(?=::)"  # GitHub Actions: ::error::
    r"|^(?=(?:---|\+\+\+|~~~|\^\^\^) )"  # Buildkite: --- a group
    r"|##\w*(?=\[))",  # anywhere in a line: ##[error], Azure's ##vso[, ##teamcity[
    re.MULTILINE,
)

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """A sentence that the report opens with."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Heading:
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Notice:
    """A finding or a violation, with any options to paste, each already quoted for a shell."""

    tag: str
    tone: Tone
    title: str
    lines: Sequence[str]
    options: Sequence[str] = ()


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = "plain"
    bar: float | None = None  # from 0 to 1


@dataclass(frozen=True)
class Column:
    """Only a `name` is ever shortened. A narrow terminal leaves out `optional` columns first.

    A page on a phone leaves out those, and the `minor` ones too.
    """

    title: str
    cells: list[Cell]
    kind: Literal["name", "text", "number"] = "number"
    optional: bool = False
    minor: bool = False

    @property
    def has_bars(self) -> bool:
        return any(cell.bar is not None for cell in self.cells)


@dataclass(frozen=True)
class TableBlock:
    """A table, with at most one `name` column. A column that ends early is blank below."""

    columns: Sequence[Column]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip_longest(*(column.cells for column in self.columns), fillvalue=Cell("")))


@dataclass(frozen=True)
class Picture:
    caption: str
    svg: bytes
    narrow_svg: bytes  # for a phone


@dataclass(frozen=True)
class Gallery:
    """Pictures, which are drawn only for a page."""

    draw: Callable[[], Sequence[Picture]]


@dataclass(frozen=True)
class Abridged:
    """Ends a document that is not the whole one, with every layer, finding and setting."""


Block = Answer | Heading | Paragraph | Bullets | Notice | TableBlock | Gallery | Abridged
Document = list[Block]


def visible(text: str) -> str:
    """The text with control characters, and others that do not print, spelt as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def inert(text: str) -> str:
    return _COMMAND.sub(r"\1\\", text)


def inert_json(text: str) -> str:
    """Parses to the same values. Only `##` matters, as in JSON a name never starts a line."""
    return text.replace("##", r"#\u0023")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items by key. Groups, and the items in each, keep their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
