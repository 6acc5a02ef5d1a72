"""What every kind of report can do: print itself, become JSON, and save itself in any format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from nnprec.errors import UserError
from nnprec.extras import require
from nnprec.files import write_atomically
from nnprec.report import junit, markdown, notebook, spreadsheet
from nnprec.report.document import Answer, Document, visible
from nnprec.report.logs import inert, inert_json
from nnprec.results import NOT_IN_JSON


class Presentable(ABC):
    """A dataclass whose fields are its JSON. Other formats draw one of its three views."""

    name: str

    @abstractmethod
    def document(self, everything: bool = False) -> Document:
        """For people. With `everything`, no layer or finding is left out."""

    @abstractmethod
    def records(self) -> Sequence[spreadsheet.Record]:
        """For a spreadsheet."""

    @abstractmethod
    def suites(self) -> Sequence[junit.JunitSuite]:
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
        return markdown.render(self.title, self.document())

    def to_csv(self) -> str:
        return spreadsheet.render(self.records())

    def to_junit(self) -> str:
        return junit.render(self.title, self.suites())

    def to_html(self) -> str:
        _require_plot_extra()
        from nnprec.report import page

        return page.render(self.title, self.document(), self.document(everything=True))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the format that the path's ending names."""
        path = Path(path)
        write_atomically(path, writer_for(path)(self).encode())

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return notebook.render(self.document())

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
