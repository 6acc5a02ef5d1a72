"""`nnprec plan`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.options import Budget, Everything, Json, MinDigits, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options(without=("original",))
def plan(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    min_digits: MinDigits = None,
    budget: Budget = None,
    max_bits: Annotated[
        float | None,
        Option(metavar="B", help="Find the most accurate mix with at most B bits a weight."),
    ] = None,
    word_lengths: Annotated[
        str | None, Option(metavar="8,16,32", help="With --dtype fixed: use only these.")
    ] = None,
    out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write the plan: .yaml for --precision, .json for hls4ml."),
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="Write the mixed ONNX model.")
    ] = None,
    **options: Any,
) -> None:
    """What is the cheapest mix of dtypes that meets the budget?

    --dtype lists the candidates; float16 and float32 by default, and with --max-bits also q8_0,
    q4_0 and w4a16. --dtype fixed chooses each layer's word length and binary point. The exit
    status is 1 if no mix meets the budget.
    """
    with progress() as update:
        report = nnprec.plan(
            model,
            min_digits=min_digits,
            budget=budget,
            max_bits=max_bits,
            word_lengths=word_lengths,
            out=out,
            export=export,
            progress=update,
            **options,
        )
    show(report, json, everything)
    if report.plan is None:
        raise Exit(FAILED)
