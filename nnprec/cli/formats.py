"""`nnprec formats`."""

import sys
from json import dumps
from typing import Annotated

from typer import Argument

from nnprec.cli.options import Json
from nnprec.cli.output import show_document, write


def formats(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these, such as e3m4 or h100.")
    ] = None,
    json: Json = False,
) -> None:
    """Which formats, recipes and devices exist, with their digits and range?"""
    from nnprec.precision.keys import parse_dtype
    from nnprec.report import devices
    from nnprec.report.formats import catalogue, document

    dtypes, gpus = devices.split_names(names or [])
    entries = catalogue([parse_dtype(name) for name in dtypes])
    if gpus and not dtypes:
        entries = {key: [] for key in entries}
    entries["devices"] = devices.catalogue(gpus if names else None)
    if json:
        write(dumps(entries, indent=2) + "\n", sys.stdout)
    else:
        show_document(document(entries) + devices.document(entries["devices"]))
