"""`nnprec train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import nnprec
from nnprec.cli.options import Everything, Json, Model, shared_options
from nnprec.cli.output import show
from nnprec.cli.progress import progress


@shared_options(
    without=(
        "original",
        "reference",
        "dps",
        "calibration",
        "output_kind",
        "scheduler",
        "text",
        "tokens",
    )
)
def train(
    model: Model,
    json: Json = False,
    everything: Everything = False,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the training set.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="X", help="Of sgd or adam.")] = None,
    master_weights: Annotated[
        str | None, Option(metavar="FORMAT", help="Of the optimiser's weights and state.")
    ] = None,
    loss_scale: Annotated[
        float | None, Option(metavar="X", help="Multiplies the loss before the backward pass.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.safetensors", help="Write the trained weights.")
    ] = None,
    **options: Any,
) -> None:
    """Does this network still learn in this dtype?

    It trains as the file's `train:` block says, beside a float64 run from the same start and
    batches. For an example: nnprec init train-stall > net.yaml
    """
    with progress() as update:
        report = nnprec.train(
            model,
            epochs=epochs,
            learning_rate=learning_rate,
            master_weights=master_weights,
            loss_scale=loss_scale,
            save=save,
            progress=update,
            **options,
        )
    show(report, json, everything)
