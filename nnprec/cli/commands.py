"""The commands: parse, call, show, exit. Each imports what it needs only when it runs.

An option's name is the API's keyword.
"""

import inspect
import sys
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.output import progress, show, show_document, write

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


def init(
    example: Annotated[
        str | None, Argument(metavar="[EXAMPLE]", help="One that --list names.")
    ] = None,
    list_examples: Annotated[bool, Option("--list", help="Name the bundled examples.")] = False,
) -> None:
    """Print a commented, runnable YAML file."""
    from nnprec.examples import example_names, example_text

    if not list_examples:
        return write(example_text(example), sys.stdout)
    examples = example_names()
    width = max(map(len, examples))
    write("".join(f"{name:{width}}  {about}\n" for name, about in examples.items()), sys.stdout)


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


def formats(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these, such as e3m4 or h100.")
    ] = None,
    json: Json = False,
) -> None:
    """Which formats, recipes and devices exist, with their digits and range?"""
    from nnprec.report.formats import catalogue, catalogue_document

    entries = catalogue(names or [])
    if json:
        write(dumps(entries, indent=2) + "\n", sys.stdout)
    else:
        show_document(catalogue_document(entries))
