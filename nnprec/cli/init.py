"""`nnprec init`."""

import sys
from typing import Annotated

from typer import Argument, Option

from nnprec.cli.output import write


def init(
    example: Annotated[
        str | None, Argument(metavar="[EXAMPLE]", help="One that --list names.")
    ] = None,
    list_examples: Annotated[bool, Option("--list", help="Name the bundled examples.")] = False,
) -> None:
    """Print a commented, runnable YAML file."""
    from nnprec.examples import example_names, example_text

    if not list_examples:
        return write(example_text(example), sys.stdout)
    examples = example_names()
    width = max(map(len, examples))
    write("".join(f"{name:{width}}  {about}\n" for name, about in examples.items()), sys.stdout)
