"""`nnprec compare`."""

from typing import Any

import nnprec
from nnprec.cli.options import Budget, Everything, Json, MinDigits, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options()
def compare(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    min_digits: MinDigits = None,
    budget: Budget = None,
    **options: Any,
) -> None:
    """Which dtype can I afford?

    Without --dtype it tries the usual ones, from the widest down. With a budget, from the file,
    --min-digits or --budget, it names the cheapest that meets it.
    """
    with progress() as update:
        report = nnprec.compare(
            model, min_digits=min_digits, budget=budget, progress=update, **options
        )
    show(report, json, everything)
