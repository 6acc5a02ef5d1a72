"""The `nnprec` program: its commands under one name, and its entry point."""

import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from nnprec.cli.commands import analyze, check, compare, formats, init, plan, train, verify
from nnprec.cli.failures import exit_status, guarded
from nnprec.cli.output import replace_closed_streams, write
from nnprec.engine.heap import tune_own_process

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (init, analyze, compare, check, plan, verify, train, formats):
    app.command()(guarded(command))


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        guarded(write)(f"nnprec {version('nnprec')}\n", sys.stdout)
        raise typer.Exit


@app.callback()
def _nnprec(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """How many significant digits a neural network loses in a number format, where, and why.

    Start with: nnprec init > net.yaml && nnprec analyze net.yaml
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Ends in SystemExit, with the command's exit status. Given `arguments`, it runs in a host."""
    if arguments is None:
        tune_own_process()
        for name in ("torchao", "torch.utils._pytree"):  # which warn as transformers is imported
            logging.getLogger(name).setLevel(logging.ERROR)
    replace_closed_streams()
    sys.exit(exit_status(app, sys.argv[1:] if arguments is None else arguments))
