"""`nnprec check`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.options import Budget, Everything, Json, MinDigits, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options()
def check(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    min_digits: MinDigits = None,
    budget: Budget = None,
    baseline: Annotated[
        Path | None, Option(metavar="REPORT.json", help="An earlier report to compare with.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="D", help="How far digits may fall from the baseline; 0.1 by default."),
    ] = None,
    **options: Any,
) -> None:
    """Is the precision budget still met?

    The exit status is 0 if it is, 1 if it is not, 2 for bad input and 3 for a fault in nnprec.
    """
    with progress() as update:
        report = nnprec.check(
            model,
            min_digits=min_digits,
            budget=budget,
            baseline=baseline,
            max_drop=max_drop,
            progress=update,
            **options,
        )
    show(report, json, everything)
    if not report.passed:
        raise Exit(FAILED)
