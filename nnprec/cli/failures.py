"""Exit statuses, so that a CI can tell a missed budget from bad input and from a fault of ours."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from nnprec.cli.output import write
from nnprec.errors import UserError

FAILED = 1
BAD_INPUT = 2
FAULT = 3
INTERRUPTED = 130


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Left to typer, every exception would end in the status of a missed budget."""

    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            return command(*arguments, **options)
        except typer.Exit:
            raise
        except UserError as error:
            status, lines = BAD_INPUT, [f"error: {error}"]
        except MemoryError:
            advice = "try fewer --samples, one --dtype at a time, or a machine with more"
            status, lines = BAD_INPUT, [f"error: out of memory ({advice})"]
        except KeyboardInterrupt:
            status, lines = INTERRUPTED, ["interrupted"]
        except Exception:
            from traceback import format_exc

            request = "This is a fault in nnprec. Please report it, with the lines above."
            status, lines = FAULT, [*format_exc().splitlines(), "", request]
        from nnprec.report.document import visible

        write("".join(f"{visible(line)}\n" for line in lines), sys.stderr)
        raise typer.Exit(status)

    return run
