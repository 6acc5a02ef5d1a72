"""`nnprec plan`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.options import Budget, Everything, Json, MinDigits, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options()
def plan(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    min_digits: MinDigits = None,
    budget: Budget = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Write the plan, for --precision.")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="Write the mixed ONNX model.")
    ] = None,
    **options: Any,
) -> None:
    """What is the cheapest mix of dtypes that meets the budget?

    --dtype lists the candidates; float16 and float32 by default. The exit status is 1 if no mix
    of them meets the budget.
    """
    with progress() as update:
        report = nnprec.plan(
            model,
            min_digits=min_digits,
            budget=budget,
            out=out,
            export=export,
            progress=update,
            **options,
        )
    show(report, json, everything)
    if report.plan is None:
        raise Exit(FAILED)
