"""The options that mean the same in every command. Their names are the API's keywords."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

Command = TypeVar("Command", bound=Callable[..., None])

Model = Annotated[
    Path,
    Argument(
        metavar="MODEL", readable=False, help="A YAML or .onnx file, FILE.py:NAME, or hf:NAME."
    ),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]
Everything = Annotated[bool, Option("--all", help="Show every layer and finding.")]
MinDigits = Annotated[
    float | None, Option(metavar="D", help="The least digits that every output must keep.")
]
Budget = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="A `budget:` key, or layers.GLOB.KEY=VALUE; repeatable."),
]


def _option(kind: Any, metavar: str, help: str) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, readable=False, help=help)]


_SHARED = {
    "dtype": _option(list[str], "NAME", "A format or recipe; repeatable or comma-separated."),
    "set": _option(list[str], "KEY=VALUE", "A `precision:` key, or layers.GLOB=DTYPE; repeatable."),
    "device": _option(
        str, "NAME", "Compute as this device does: a GPU such as h100, or cpu or cuda."
    ),
    "precision": _option(Path, "FILE", "A YAML file whose `precision:` block is used."),
    "original": _option(Path, "MODEL", "The model that MODEL was converted or quantised from."),
    "data": _option(Path, "FILE", "The samples: .npy, .npz, .safetensors or .csv."),
    "text": _option(Path, "FILE", "Text for a Hugging Face model: one sample a line."),
    "tokens": _option(int, "N", "Cut the text into samples of N tokens, instead of into lines."),
    "calibration": _option(Path, "FILE", "Other samples, from which static scales are taken."),
    "exclude_columns": _option(list[str], "NAME", "A CSV column to leave out; repeatable."),
    "weights": _option(Path, "FILE", "The weights: .safetensors, their index or folder, or .npz."),
    "output_kind": _option(list[str], "KIND", "values, logits or embedding; or NAME=KIND."),
    "samples": _option(int, "N", "How many samples to run."),
    "seed": _option(int, "N", "Seeds all that is drawn."),
    "reference": _option(str, "KIND", "auto (the default), float64, double-double or mpmath."),
    "dps": _option(int, "N", "mpmath's digits; 50 by default."),
    "scheduler": _option(str, "ADDRESS", "Run the batches on the Dask cluster at this address."),
    "report": _option(
        list[Path], "FILE", "Also write .json, .md, .csv, .html or .xml; repeatable."
    ),
}


def shared_options(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Tells typer that a command's `**options` stands for the shared ones, each None by default."""

    def extend(command: Command) -> Command:
        model, *own, _ = inspect.signature(command).parameters.values()
        shared = [
            model.replace(name=name, kind=model.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in _SHARED.items()
            if name not in without
        ]
        own = [parameter.replace(kind=model.KEYWORD_ONLY) for parameter in own]
        vars(command)["__signature__"] = inspect.Signature([model, *shared, *own])
        return command

    return extend
