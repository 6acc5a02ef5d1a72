"""What every kind of report can do: print itself, or become JSON, Markdown, CSV or JUnit XML."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from nnprec.errors import UserError, require
from nnprec.files import write_atomically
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
    inert,
    inert_json,
    visible,
)
from nnprec.report.html import fragment, page
from nnprec.results import NOT_IN_JSON

Record = Mapping[str, str | float | None]  # a row of a spreadsheet

_PIECE = re.compile(r"(?P<word>[\w:@+/.-]+)|[\\`*\[\]<>|&~#$]")
# GitHub finds emoji, mentions and links even in escaped text, but not in code.
_LIVE = re.compile(r":[\w+/-]|@|www\.")

# Some services require a time. Layers are not timed apart, and reports are reproducible: it is 0.
_TIME = "0.000"


@dataclass(frozen=True)
class JunitCase:
    name: str
    failures: Sequence[str] = ()
    output: str = ""
    errors: Sequence[str] = ()  # why it could not be judged


@dataclass(frozen=True)
class JunitSuite:
    """`settings` stay out of the name, because a CI service keeps a case's history by name."""

    name: str
    cases: Sequence[JunitCase]
    settings: str = ""


class Presentable(ABC):
    """A dataclass whose fields are its JSON. Other formats draw one of its three views."""

    name: str

    @abstractmethod
    def document(self, everything: bool = False) -> Document:
        """For people. With `everything`, no layer or finding is left out."""

    @abstractmethod
    def records(self) -> Sequence[Record]:
        """For a spreadsheet."""

    @abstractmethod
    def suites(self) -> Sequence[JunitSuite]:
        """For a CI service."""

    @property
    def title(self) -> str:
        return f"Precision of {self.name or 'the model'}"

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON has no infinity and no NaN, so they become None."""
        # pydantic's serialiser would refuse a glob from an argument that is not UTF-8.
        text = json.dumps(self, default=json_fields)
        data: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
        return data

    def to_json(self) -> str:
        return inert_json(json.dumps(self.to_dict(), indent=2, allow_nan=False)) + "\n"

    def to_text(self, *, everything: bool = False, width: int = 80) -> str:
        from nnprec.report.terminal import Screen

        return Screen(width).render(self.document(everything)).plain

    def to_markdown(self) -> str:
        return _markdown(self.title, self.document())

    def to_csv(self) -> str:
        return _csv(self.records())

    def to_junit(self) -> str:
        return junit_xml(self.title, self.suites())

    def to_html(self) -> str:
        _require_plot_extra()
        return page(self.title, self.document(), self.document(everything=True))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the format that the path's ending names."""
        path = Path(path)
        write_atomically(path, writer_for(path)(self).encode())

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return fragment(self.document())

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        """Only the answer: a dataclass's repr would list every figure of every layer."""
        answers = (block.text for block in self.document() if isinstance(block, Answer))
        return f"<{type(self).__name__}: {inert(visible(' '.join(answers)))}>"


def json_fields(result: Any) -> dict[str, Any]:
    return {x.name: getattr(result, x.name) for x in fields(result) if x.metadata != NOT_IN_JSON}


_WRITERS = {
    ".json": Presentable.to_json,
    ".md": Presentable.to_markdown,
    ".csv": Presentable.to_csv,
    ".html": Presentable.to_html,
    ".xml": Presentable.to_junit,
}


def writer_for(path: Path) -> Callable[[Presentable], str]:
    """Refuses an ending that names no format, or one whose libraries are missing."""
    ending = path.suffix.lower()
    if ending not in _WRITERS:
        raise UserError(f"a report's name must end in {', '.join(_WRITERS)}", place=str(path))
    if ending == ".html":
        _require_plot_extra()
    return _WRITERS[ending]


def _require_plot_extra() -> None:
    for package in ("matplotlib", "jinja2"):
        require("plot", "an HTML report", None, package)


def _markdown(title: str, document: Document) -> str:
    """GitHub's, for a pull request or a step summary."""
    blocks = [f"## {_escape(title)}", *map(_markdown_block, document)]
    return inert("\n\n".join(filter(None, blocks)) + "\n")


def _markdown_block(block: Block) -> str:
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
                *([_markdown_cell(cell) for cell in row] for row in block.rows),
            ]
            return "\n".join(f"| {' | '.join(row)} |" for row in grid)
    return ""


def _markdown_cell(cell: Cell) -> str:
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


def _csv(records: Sequence[Record]) -> str:
    """A spreadsheet opens it without running any of it."""
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(key for record in records for key in record))
    writer.writeheader()
    writer.writerows(
        {key: _no_formula(value) for key, value in record.items()} for record in records
    )
    return text.getvalue()


def _no_formula(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def junit_xml(title: str, suites: Sequence[JunitSuite]) -> str:
    """CI services show these cases beside a project's own tests."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root = Element("testsuites", _totals(title, [case for x in suites for case in x.cases]))
    for name, suite in zip(_distinct_names(suites), suites, strict=True):
        parent = SubElement(root, "testsuite", _totals(name, suite.cases))
        if suite.settings:
            properties = SubElement(parent, "properties")
            SubElement(properties, "property", name="precision", value=visible(suite.settings))
        for case in suite.cases:
            names = {"classname": visible(name), "name": visible(case.name)}
            test = SubElement(parent, "testcase", names, time=_TIME)
            for tag, messages in (("failure", case.failures), ("error", case.errors)):
                if lines := [*map(visible, messages)]:
                    SubElement(test, tag, message=lines[0]).text = "\n".join(lines)
            if case.output:
                SubElement(test, "system-out").text = visible(case.output)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _distinct_names(suites: Sequence[JunitSuite]) -> list[str]:
    """A second run of float16 is `float16 (2)`."""
    seen: Counter[str] = Counter()
    names = []
    for suite in suites:
        seen[suite.name] += 1
        names.append(f"{suite.name} ({seen[suite.name]})" if seen[suite.name] > 1 else suite.name)
    return names


def _totals(name: str, cases: Sequence[JunitCase]) -> dict[str, str]:
    return {
        "name": visible(name),
        "tests": f"{len(cases)}",
        "failures": f"{sum(bool(case.failures) for case in cases)}",
        "errors": f"{sum(bool(case.errors) for case in cases)}",
        "time": _TIME,
    }
