"""`nnprec verify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.options import Everything, Json, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options(without=("original", "scheduler"))
def verify(
    model: Model,
    outputs: Annotated[
        Path,
        Option(
            metavar="FILE",
            readable=False,
            help="What the runtime gave for the same inputs, with any inner layers by name; "
            "or file.py:name, the deployed PyTorch module to run.",
        ),
    ],
    json: Json = False,
    everything: Everything = False,
    **options: Any,
) -> None:
    """Is my runtime's error ordinary rounding, or a bug?

    The exit status is 0 if it is rounding, 1 if not, 2 for bad input and 3 for a fault in nnprec.
    """
    with progress() as update:
        report = nnprec.verify(model, outputs=outputs, progress=update, **options)
    show(report, json, everything)
    if not report.passed:
        raise Exit(FAILED)
