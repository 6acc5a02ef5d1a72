"""Exit statuses, so that a CI can tell a missed budget from bad input and from a fault of ours."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

import typer

from nnprec.cli.output import write
from nnprec.cli.stale import Reports
from nnprec.errors import UserError
from nnprec.report.document import visible
from nnprec.signals import handling

FAILED = 1
BAD_INPUT = 2
FAULT = 3
INTERRUPTED = 130

_UsageError: Any = typer.BadParameter.__base__  # click's or typer's own, by typer's version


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
            raise _Failure(BAD_INPUT, f"error: {error}") from None
        except MemoryError:
            advice = "try fewer --samples, one --dtype at a time, or a machine with more"
            raise _Failure(BAD_INPUT, f"error: out of memory ({advice})") from None
        except KeyboardInterrupt:
            raise _Failure(INTERRUPTED, "interrupted") from None
        except Exception as error:
            from traceback import format_exc

            request = "This is a fault in nnprec. Please report it, with the lines above."
            lines = [*format_exc().splitlines(), "", request]
            raise _Failure(FAULT, f"a fault in nnprec: {error!r}", lines) from None

    return run


def exit_status(app: typer.Typer, arguments: Sequence[str]) -> int:
    """Runs a command line. A failure is told on standard error and in the `--report` files."""
    reports = Reports(arguments)
    try:
        with handling([signal.SIGINT], _stop_at_once):
            # Given its arguments, typer leaves layer globs alone; on Windows it would expand them.
            return typer.main.get_command(app)(arguments, "nnprec", standalone_mode=False) or 0
    except _UsageError as error:
        error.show(usage := io.StringIO())
        cause = f"error: {error.format_message()}"
        failure = _Failure(BAD_INPUT, cause, usage.getvalue().splitlines())
    except _Failure as error:
        failure = error
    write("".join(f"{visible(line)}\n" for line in failure.lines), sys.stderr)
    if failure.status != INTERRUPTED:
        reports.withdraw([*dict.fromkeys([failure.cause, *failure.lines])])
    return failure.status


def _stop_at_once(*_: object) -> None:
    """An ordinary exit would wait for the threads, whose batches can take minutes in mpmath."""
    with suppress(OSError):
        os.write(2, b"\n" * os.isatty(2) + b"interrupted\n")  # sys.stderr may be in mid-write
    os._exit(INTERRUPTED)
