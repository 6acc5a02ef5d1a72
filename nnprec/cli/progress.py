"""Progress on standard error, once the work has gone on long enough to wonder about."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from nnprec.cli.output import write

DELAY = 1.5  # seconds
TERMINAL_PERIOD = 0.2
LOG_PERIOD = 30.0  # a log keeps every line


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A thread shows the latest state, so that the clock runs through one long step too."""
    state = "reading the model"
    finished = Event()
    started = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal state
        state = f"{stage}: {done / total:.0%}" if total > 1 else stage

    def line() -> str:
        return f"{state} ({time.monotonic() - started:.0f} s)"

    def log() -> None:
        while not finished.wait(LOG_PERIOD):
            write(f"{line()}\n", sys.stderr)

    def redraw() -> None:
        shown = ""
        while not finished.wait(TERMINAL_PERIOD if shown else DELAY):
            shown = line().ljust(len(shown))[: shutil.get_terminal_size().columns - 1]
            write(f"\r{shown}", sys.stderr)
        if shown:
            write(f"\r{' ' * len(shown)}\r", sys.stderr)

    thread = Thread(target=redraw if sys.stderr.isatty() else log, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        finished.set()
        thread.join()
