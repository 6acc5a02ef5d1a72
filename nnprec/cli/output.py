"""Writing to the standard streams. A closed pipe, as after `| head`, is not an error."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from nnprec.errors import UserError
from nnprec.report.logs import inert

if TYPE_CHECKING:
    from nnprec.report.document import Document
    from nnprec.report.presentable import Presentable


def replace_closed_streams() -> None:
    """Python gives None for a stream that was closed before it started, as by `>&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115


def write(text: str, stream: TextIO) -> None:
    try:
        stream.write(inert(text))
        stream.flush()
    except OSError as error:
        # Python flushes the stream again on its way out, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise UserError(f"cannot write to standard output: {error.strerror}") from None


def show(report: "Presentable", json: bool, everything: bool) -> None:
    if json:
        write(report.to_json(), sys.stdout)
    else:
        show_document(report.document(everything))


def show_document(document: "Document") -> None:
    from rich.console import Console

    from nnprec.report.terminal import Screen

    console = Console()
    # What goes into a pipe or a file does not depend on the window that it was run from.
    width = console.width if sys.stdout.isatty() or "COLUMNS" in os.environ else Screen.width
    text = Screen(width, console.encoding).render(document)
    if console.color_system is None or console.no_color or console.legacy_windows:
        return write(text.plain + "\n", sys.stdout)
    with console.capture() as capture:
        console.print(text, soft_wrap=True)
    write(capture.get(), sys.stdout)
