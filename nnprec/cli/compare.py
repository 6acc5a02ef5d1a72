"""`nnprec compare`."""

from typing import Annotated, Any

from typer import Option

import nnprec
from nnprec.cli.options import Budget, Everything, Json, MinDigits, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress

Vary = Annotated[
    list[str] | None,
    Option(metavar="KEY=A,B,C", help="One run for each value of a YAML key; repeatable."),
]


@shared_options()
def compare(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    min_digits: MinDigits = None,
    budget: Budget = None,
    vary: Vary = None,
    **options: Any,
) -> None:
    """Which dtype can I afford?

    Without --dtype it tries those that suit the model, from the widest down. With a budget, from
    the file, --min-digits or --budget, it names the cheapest that meets it.

    With --vary, as in --vary input.noise.std=0.01,0.1, it tries each value in the dtypes that
    analyze would use, and names the values that meet the budget.
    """
    with progress() as update:
        report = nnprec.compare(
            model, min_digits=min_digits, budget=budget, vary=vary, progress=update, **options
        )
    show(report, json, everything)
