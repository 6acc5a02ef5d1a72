"""Opening users' files, and writing files so that nothing is lost, even to a signal."""

import io
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, BinaryIO

from nnprec.errors import UserError

_ENDING = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def _explaining(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise UserError(f"cannot {action} the file: {cause}", place=str(path)) from None


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    with _explaining("read", path), path.open("rb") as file:
        yield file


def read_at_most(path: Path, limit: int, what: str, hint: str | None = None) -> bytes:
    """The whole file. `what` names its kind, as "a YAML file" does."""
    with reading(path) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise UserError(f"{what} may have at most {limit:,} bytes", place=str(path), hint=hint)
    return content


def as_text(content: bytes, path: Path) -> str:
    """With plain line ends. Only Unicode's encodings can be told apart without guessing."""
    with suppress(UnicodeError):
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        if "\0" not in text:
            return text
    raise UserError("this is not UTF-8 or UTF-16 text", place=str(path), hint="save it as UTF-8")


def as_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(as_text(content, path))
    except json.JSONDecodeError as error:
        cause = error.msg if error.doc.strip() else "the file is empty"
        raise UserError(f"not valid JSON: {cause}", place=f"{path}:{error.lineno}") from None
    except (ValueError, RecursionError):
        cause = "not valid JSON: it is nested too deeply, or a number is too long"
        raise UserError(cause, place=str(path)) from None


def check_writable(path: Path, protected: Iterable[Path] = ()) -> None:
    """Refuses now, before any long work, what `write_atomically` would refuse."""
    with _explaining("write", path):
        target = Path(os.path.realpath(path))
        if target.exists() and any(file.exists() and target.samefile(file) for file in protected):
            cause = "this file is an input, and would be overwritten"
        elif os.path.lexists(target) and not target.is_file():
            cause = "this is a folder" if target.is_dir() else "this is not a regular file"
        elif not target.parent.is_dir():
            cause = "its folder does not exist"
        elif not all(os.access(p, os.W_OK) for p in (target.parent, target) if p.exists()):
            cause = "permission denied"
        else:
            return
    raise UserError(f"cannot write here: {cause}", place=str(path))


def write_atomically(path: Path, content: bytes | str, protected: Iterable[Path] = ()) -> None:
    """The file is either as it was or complete. A link keeps pointing at it."""
    check_writable(path, protected)
    target = path.resolve()
    partial = target.with_name(f".nnprec-{os.urandom(8).hex()}.partial")
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with uninterrupted(), _explaining("write", path):
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def move_atomically(made: Path, path: Path, protected: Iterable[Path] = ()) -> None:
    """As `write_atomically`, for a file that was made in a `scratch_folder` beside `path`."""
    check_writable(path, protected)
    target = path.resolve()
    with _explaining("write", path):
        with made.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, made)
        made.replace(target)


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    """A signal that would end the process takes effect once the folder is gone."""
    caught: list[int] = []

    def unwind(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:  # a second must not stop the removal
            raise KeyboardInterrupt

    parent = beside.resolve().parent if beside else Path(tempfile.gettempdir())
    with _explaining("write", beside or parent):
        folder = tempfile.TemporaryDirectory(prefix=".nnprec-", dir=parent)
    try:
        with handling(_ENDING, unwind), folder:
            yield Path(folder.name)
    finally:
        for number in caught[:1]:
            signal.raise_signal(number)


def handling(
    numbers: Iterable[int], handler: Callable[[int, object], object]
) -> AbstractContextManager[object]:
    """An ignored signal stays ignored, as under nohup. Only the main thread can have handlers."""
    restore = ExitStack()
    if current_thread() is not main_thread():
        return restore
    for number in numbers:
        if signal.getsignal(number) not in (None, signal.SIG_IGN):  # None: set from C
            restore.callback(signal.signal, number, signal.signal(number, handler))
    return restore


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that would end the process takes effect only after the block."""
    caught: list[int] = []
    try:
        with handling(_ENDING, lambda number, _: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)
