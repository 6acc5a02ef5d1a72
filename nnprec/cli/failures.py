"""Exit statuses, so that a CI can tell a missed budget from bad input and from a fault of ours."""

import io
import os
import re
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from traceback import format_exc, walk_tb
from typing import Any

import typer

from nnprec.cli.output import write
from nnprec.errors import UserError
from nnprec.files import check_writable, handling, write_atomically
from nnprec.report.document import visible

FAILED = 1
_BAD_INPUT = 2
_FAULT = 3
_INTERRUPTED = 130

_UsageError: Any = typer.BadParameter.__base__  # click's or typer's own, by typer's version

_TITLE = "(Precision|Training) of "
# How each format of ours begins. Any other file is the user's.
_OPENINGS = {
    ".json": r'\{\s*"schema": \d+,\s*"name": ".*",\s*"samples": (\d+|null),\s*"seed": ',
    ".md": rf"## {_TITLE}.*\s+\*\*",
    ".csv": r"dtype,(name,)?layer,.*digits,",
    ".html": rf"(?s)\s*<!doctype html>.*default-src 'none'.*<title>{_TITLE}",
    ".xml": rf'<\?xml .*\s+<testsuites name="{_TITLE}|\Z',
}
_OPENING_BYTES = 4096


class _Failure(Exception):
    """Why a command gave no answer: the `cause` in one line, and all the `lines` to print."""

    def __init__(self, status: int, cause: str, lines: Sequence[str] = ()) -> None:
        self.status, self.cause, self.lines = status, cause, lines or [cause]


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Gives each exception its status. Typer would exit with 1, which means a missed budget."""

    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            return command(*arguments, **options)
        except typer.Exit:
            raise
        except UserError as error:
            raise _Failure(_BAD_INPUT, f"error: {error}") from None
        except MemoryError:
            advice = "try fewer --samples, one --dtype at a time, or a machine with more"
            raise _Failure(_BAD_INPUT, f"error: out of memory ({advice})") from None
        except KeyboardInterrupt:
            raise _Failure(_INTERRUPTED, "interrupted") from None
        except Exception as error:
            if broken := _broken_package(error):
                raise _Failure(_BAD_INPUT, f"error: {broken}") from None
            request = "This is a fault in nnprec. Please report it, with the lines above."
            lines = [*format_exc().splitlines(), "", request]
            raise _Failure(_FAULT, f"a fault in nnprec: {error!r}", lines) from None

    return run


def _broken_package(error: BaseException) -> UserError | None:
    """If the error arose while another package was imported, as a mismatched torchvision's does."""
    if error.__cause__ and (inner := _broken_package(error.__cause__)):  # a lazy import wraps it
        return inner
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    importing = [x.f_globals.get("__package__") for x in frames if x.f_code.co_name == "<module>"]
    if not importing or (name := (importing[-1] or "").partition(".")[0]) in ("", "nnprec"):
        return None
    said = " ".join(str(error).split())[:200]
    cause = f"the package {name} cannot be imported: {type(error).__name__}: {said}"
    return UserError(cause, hint="install a build of it that fits your other packages")


def exit_status(app: typer.Typer, arguments: Sequence[str]) -> int:
    """Runs a command line. A failure is told on standard error and in the `--report` files."""
    reports = _ReportFiles(arguments)
    try:
        with handling([signal.SIGINT], _stop_at_once):
            # Given its arguments, typer leaves layer globs alone; on Windows it would expand them.
            return typer.main.get_command(app)(arguments, "nnprec", standalone_mode=False) or 0
    except _UsageError as error:
        error.show(usage := io.StringIO())
        cause = f"error: {error.format_message()}"
        failure = _Failure(_BAD_INPUT, cause, usage.getvalue().splitlines())
    except _Failure as error:
        failure = error
    write("".join(f"{visible(line)}\n" for line in failure.lines), sys.stderr)
    if failure.status != _INTERRUPTED:
        reports.withdraw([*dict.fromkeys([failure.cause, *failure.lines])])
    return failure.status


def _stop_at_once(*_: object) -> None:
    """An ordinary exit would wait for the threads, whose batches can take minutes in mpmath."""
    with suppress(OSError):
        # sys.stderr may be in mid-write.
        os.write(2, b"\ninterrupted\n" if os.isatty(2) else b"interrupted\n")
    os._exit(_INTERRUPTED)


class _ReportFiles:
    """The `--report` files of a command line, whose other words need not be valid.

    After a command fails, an earlier run's files must not pass for this run's.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--report", action="append", nargs="?", default=[])
        known, others = parser.parse_known_args(arguments)
        self._before = {Path(name): _version(Path(name)) for name in known.report if name}
        self._others = [Path(name) for word in others for name in (word, *word.split("=", 1)[1:])]

    def withdraw(self, why: Sequence[str]) -> None:
        """Writes the error into each JUnit report, and removes earlier reports in other formats."""
        from nnprec.report.presentable import JunitCase, JunitSuite, junit_xml

        for path, version in self._before.items():
            with suppress(OSError, UserError):  # must not hide the command's own error
                if path.exists() and (not _is_report(path) or self._may_be_input(path)):
                    continue
                if path.suffix.lower() == ".xml":
                    suite = JunitSuite("nnprec", [JunitCase("(runs)", errors=why)])
                    write_atomically(path, junit_xml("Precision of the model", [suite]))
                elif version and version == _version(path):
                    check_writable(path)
                    path.resolve().unlink()

    def _may_be_input(self, path: Path) -> bool:
        """Another argument names it, as `--baseline` does, or a YAML file names it as its data."""
        files = [other for other in self._others if _version(other) and other.is_file()]
        configs = (file for file in files if file.suffix.lower() in (".yaml", ".yml"))
        return any(map(path.samefile, files)) or (
            path.suffix.lower() == ".csv"
            and any(bytes(Path(path.name)) in config.read_bytes() for config in configs)
        )


def _version(path: Path) -> tuple[int, int] | None:
    """Changes when the file is written again. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _is_report(path: Path) -> bool:
    opening = _OPENINGS.get(path.suffix.lower())
    if opening is None or not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return re.match(opening, file.read(_OPENING_BYTES)) is not None
