"""`nnprec analyze`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import nnprec
from nnprec.cli.options import Everything, Json, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options()
def analyze(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    no_measure: Annotated[bool, Option("--no-measure", help="Predict only.")] = False,
    dump: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Write each layer's simulated and reference values."),
    ] = None,
    **options: Any,
) -> None:
    """How many digits does each layer keep and lose, and why?"""
    with progress() as update:
        report = nnprec.analyze(
            model, measure=not no_measure, dump=dump, progress=update, **options
        )
    show(report, json, everything)
