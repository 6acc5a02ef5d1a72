"""Writing reports and progress to the standard streams. A closed pipe (`| head`) is no error."""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, TextIO

from nnprec.errors import UserError
from nnprec.report.document import inert

if TYPE_CHECKING:
    from nnprec.report.document import Document
    from nnprec.report.presentable import Presentable

DELAY = 1.5  # seconds
_TERMINAL_PERIOD = 0.2
LOG_PERIOD = 30.0  # a log keeps every line
_UNITS = (3600, "h"), (60, "min"), (1, "s")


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


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A thread shows the latest state, so that the clock runs through one long step too."""
    state = "Reading the model"
    stream, finished = sys.stderr, Event()  # `sys.stderr` is silenced while a model's code runs
    started = stage_started = time.monotonic()
    latest = "", 0.0  # the stage, and the part of it that is done

    def update(stage: str, done: int, total: int) -> None:
        nonlocal state, stage_started, latest
        now, part = time.monotonic(), done / total if total > 1 else 0.0
        if (stage, part) == latest:  # an estimate would only grow until the next step ends
            return
        if stage != latest[0] or part < latest[1]:
            stage_started = now
        latest, left = (stage, part), _time_left(now - stage_started, part)
        state = f"{stage}: {part:.0%}{left}" if total > 1 else stage

    def line() -> str:
        return f"{state} ({time.monotonic() - started:.0f} s)"

    def log() -> None:
        while not finished.wait(LOG_PERIOD):
            write(f"{line()}\n", stream)

    def redraw() -> None:
        shown = ""
        while not finished.wait(_TERMINAL_PERIOD if shown else DELAY):
            shown = line().ljust(len(shown))[: shutil.get_terminal_size().columns - 1]
            write(f"\r{shown}", stream)
        if shown:
            write(f"\r{' ' * len(shown)}\r", stream)

    thread = Thread(target=redraw if stream.isatty() else log, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        finished.set()
        thread.join()


def _time_left(spent: float, part: float) -> str:
    """In this stage, at its pace so far."""
    if spent < DELAY or not 0 < part < 1:
        return ""
    seconds = spent * (1 - part) / part
    amount, unit = next((seconds / x, unit) for x, unit in _UNITS if seconds >= 2 * x or x == 1)
    return f", about {math.ceil(amount)} {unit} left"
