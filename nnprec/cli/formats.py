"""`nnprec formats`."""

import sys
from json import dumps
from typing import Annotated

from typer import Argument

from nnprec.cli.options import Json
from nnprec.cli.output import show_document, write


def formats(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these, such as e3m4 or q8.8.")
    ] = None,
    json: Json = False,
) -> None:
    """Which formats and recipes exist, with their digits and range?"""
    from nnprec.precision.keys import parse_dtype
    from nnprec.report.formats import catalogue, document

    entries = catalogue([parse_dtype(name) for name in names or ()])
    if json:
        write(dumps(entries, indent=2) + "\n", sys.stdout)
    else:
        show_document(document(entries))
