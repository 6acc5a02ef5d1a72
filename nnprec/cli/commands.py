"""The commands: parse, call, show, exit. Each imports what it needs only when it runs.

An option is a row of `_OPTIONS`, whose name is the API's keyword.
"""

import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from json import dumps
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Exit, Option

import nnprec
from nnprec.cli.failures import FAILED
from nnprec.cli.output import progress, show, show_document, write

_Command = TypeVar("_Command", bound=Callable[..., None])

_Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        readable=False,
        help="A YAML, .onnx or .gguf file, FILE.py:NAME, or hf:NAME.",
    ),
]
_Json = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]


def _keyword(annotation: Any, default: object) -> Parameter:
    return Parameter("unnamed", Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _option(kind: Any, metavar: str, help: str, default: object = None) -> Parameter:
    option = Option(metavar=metavar, readable=False, help=help)
    return _keyword(Annotated[kind | None, option], default)


def _flag(name: str, help: str) -> Parameter:
    return _keyword(Annotated[bool, Option(name, help=help)], False)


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
_OPTIONS = _SHARED | {
    "json": _keyword(_Json, False),
    "everything": _flag("--all", "Show every layer and finding."),
    "no_measure": _flag("--no-measure", "Predict only."),
    "gradients": _flag("--gradients", "Judge a training step: the loss, and each gradient."),
    "train": _option(list[str], "KEY=VALUE", "A `train:` key; repeatable."),
    "dump": _option(Path, "FILE.npz", "Write each layer's simulated and reference values."),
    "min_digits": _option(float, "D", "The least digits that every output must keep."),
    "budget": _option(
        list[str], "KEY=VALUE", "A `budget:` key, or layers.GLOB.KEY=VALUE; repeatable."
    ),
    "vary": _option(list[str], "KEY=A,B,C", "One run for each value of a YAML key; repeatable."),
    "baseline": _option(Path, "REPORT.json", "An earlier report to compare with."),
    "max_drop": _option(float, "D", "How far digits may fall from the baseline; 0.1 by default."),
    "max_bits": _option(float, "B", "Find the most accurate mix with at most B bits a weight."),
    "max_bytes": _option(str, "SIZE", "The same for a GGUF file of at most this size, as 4.5GB."),
    "word_lengths": _option(str, "8,16,32", "With --dtype fixed: use only these."),
    "accumulator_bits": _option(int, "N", "With --dtype fixed: no product or sum needs more."),
    "out": _option(list[Path], "FILE", "Write the plan: .yaml for --precision, .json for hls4ml."),
    "export": _option(Path, "FILE", "Write NAME.c for fixed point or, from plan, .onnx or .gguf."),
    "outputs": _option(
        Path,
        "FILE",
        "What the runtime gave for the same inputs, with any inner layers by name; "
        "or file.py:name, the deployed PyTorch module to run.",
        default=Parameter.empty,
    ),
    "epochs": _option(int, "N", "Passes over the training set."),
    "learning_rate": _option(float, "X", "Of sgd, adam or adamw."),
    "master_weights": _option(str, "FORMAT", "Of the optimiser's weights and state."),
    "loss_scale": _option(str, "X", "Multiplies the loss: a number, or dynamic."),
    "save": _option(Path, "FILE.safetensors", "Write the trained weights."),
}


def _takes(own: str, without: str = "") -> Callable[[_Command], _Command]:
    """Tells typer what a command's `**options` stands for: the shared ones, and then its own."""
    names = [name for name in _SHARED if name not in without.split()] + own.split()

    def declare(command: _Command) -> _Command:
        model = signature(command).parameters["model"]
        options = [_OPTIONS[name].replace(name=name) for name in names]
        vars(command)["__signature__"] = Signature([model, *options])
        return command

    return declare


def _shown(name: str, model: Path, *, json: bool, everything: bool, **options: Any) -> Any:
    """The report of the API's function of this name, once it has been printed."""
    with progress() as update:  # loading the API is part of the wait
        report = getattr(nnprec, name)(model, progress=update, **options)
    show(report, json, everything)
    return report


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


@_takes("gradients train json everything no_measure dump min_digits budget")
def analyze(model: _Model, **options: Any) -> None:
    """How many digits does each layer keep and lose, and why?

    Given an input error and a budget, from the file, --min-digits or --budget, it also finds the
    fewest converter bits that meet the budget.
    """
    measure = not options.pop("no_measure")
    _shown("analyze", model, measure=measure, **options)


@_takes("gradients train json everything min_digits budget vary")
def compare(model: _Model, **options: Any) -> None:
    """Which dtype can I afford?

    Without --dtype it tries those that suit the model, from the widest down. With a budget, from
    the file, --min-digits or --budget, it names the cheapest that meets it.

    With --vary, as in --vary input.noise.std=0.01,0.1, it tries each value in the dtypes that
    analyze would use, and names the values that meet the budget.
    """
    _shown("compare", model, **options)


@_takes("gradients train json everything min_digits budget baseline max_drop export")
def check(model: _Model, **options: Any) -> None:
    """Is the precision budget still met?

    The exit status is 0 if it is, 1 if it is not, 2 for bad input and 3 for a fault in nnprec.
    """
    if not _shown("check", model, **options).passed:
        raise Exit(FAILED)


@_takes(
    "json everything min_digits budget max_bits max_bytes word_lengths accumulator_bits out export",
    without="original",
)
def plan(model: _Model, **options: Any) -> None:
    """What is the cheapest mix of dtypes that meets the budget?

    --dtype lists the candidates; float16 and float32 by default, and with --max-bits also q8_0
    and q4_0. --dtype fixed chooses each layer's word length and binary point. Given a size, a GGUF
    file gets one of llama.cpp's types for each tensor. The exit status is 1 if no mix meets the
    budget.
    """
    if _shown("plan", model, **options).plan is None:
        raise Exit(FAILED)


@_takes("outputs json everything", without="original scheduler")
def verify(model: _Model, **options: Any) -> None:
    """Is my runtime's error ordinary rounding, or a bug?

    The exit status is 0 if it is rounding, 1 if not, 2 for bad input and 3 for a fault in nnprec.
    """
    if not _shown("verify", model, **options).passed:
        raise Exit(FAILED)


@_takes(
    "train json everything epochs learning_rate master_weights loss_scale save",
    without="original reference dps calibration output_kind scheduler",
)
def train(model: _Model, **options: Any) -> None:
    """Does this network still learn in this dtype?

    It trains as the file's `train:` block says, beside a float64 run from the same start and
    batches. A PyTorch model takes a few steps, which show what a long run will do. For an
    example: nnprec init train-stall > net.yaml
    """
    _shown("train", model, **options)


def formats(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these, such as e3m4 or h100.")
    ] = None,
    json: _Json = False,
) -> None:
    """Which formats, recipes and devices exist, with their digits and range?"""
    from nnprec.report.formats import catalogue, catalogue_document

    entries = catalogue(names or [])
    if json:
        write(dumps(entries, indent=2) + "\n", sys.stdout)
    else:
        show_document(catalogue_document(entries))
