"""The `train:` block."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from nnprec.config.document import from_option, is_array
from nnprec.config.input import DataOrFile, InputConfig
from nnprec.config.precision import StepFormat
from nnprec.config.section import WHOLE, Count, Magnitude, Names, Positive, Section, Word, spelled

_MAX_EPOCHS = 1_000_000
_MAX_REPLICATES = 10_000
_MAX_PROBES = 1_000_000
_MAX_SAMPLINGS = 32

_OWN_KEYS = {
    "sgd": ("learning_rate", "momentum"),
    "adam": ("learning_rate", "betas", "eps"),
    "conjugate_gradient": (),
}
_NUMBER = re.compile(r"|[-+]?([\d.]+(e[-+]?\d+)?|\.?(inf|nan))", re.IGNORECASE)

Decay = Annotated[float, Field(ge=0, lt=1)]


def _form(given: Any) -> str:
    return "mapping" if isinstance(given, Mapping) else "word" if isinstance(given, str) else "list"


# Told apart by form, so that a mistake is explained in terms of the form that was meant.
Sampling = Annotated[
    Annotated[Literal["balanced"], Tag("word")]
    | Annotated[tuple[Magnitude, ...], Tag("list")]
    | Annotated[dict[str, Magnitude], Tag("mapping")],
    Discriminator(_form),
]


def _samplings(given: Any) -> Any:
    """Always a list of samplings: [0.3, 0.7] becomes [[0.3, 0.7]]."""
    if not isinstance(given, list | tuple):
        return [spelled(given)]
    several = any(
        isinstance(item, list | tuple | Mapping) or spelled(item) == "balanced" for item in given
    )
    return [spelled(item) for item in given] if several else [given]


def _class_names(given: Any) -> Any:
    """A list of words, with no number among them."""
    words = isinstance(given, list) and given and all(isinstance(item, str) for item in given)
    return np.array(given) if words and not any(map(_NUMBER.fullmatch, given)) else given


class Targets(Section):
    """What the network should answer to each sample."""

    shorthand = "data"
    spellings: ClassVar = {"column": "columns", "file": "data"}

    data: Annotated[DataOrFile | None, BeforeValidator(_class_names)] = Field(
        None,
        description="An .npy, .npz, .safetensors or .csv file, or a list with a row a sample.",
    )
    columns: Names = Field((), description="The CSV columns that hold them. Default: all.")
    header: bool | None = Field(
        None, description="Whether a CSV file of their own names its columns, if that is ambiguous."
    )

    @property
    def file(self) -> Path | None:
        return self.data if isinstance(self.data, Path) else None

    def share_file(self, input: InputConfig) -> bool:
        with suppress(OSError):  # which is reported where the file is read
            if self.file and isinstance(input.data, Path):
                return self.file.samefile(input.data)
        return False

    def withheld_from(self, input: InputConfig) -> InputConfig:
        """A column of the inputs' own file that is a target is never an input."""
        new = tuple(name for name in self.columns if name not in input.exclude_columns)
        if not (new and self.share_file(input)):
            return input
        return input.model_copy(update={"exclude_columns": input.exclude_columns + new})


def _named_arrays(given: Any) -> Any:
    """A mapping of arrays is the data itself, not the keys of the block."""
    named = isinstance(given, Mapping) and given and all(map(is_array, given.values()))
    return {"data": given} if named else given


class OptimizerConfig(Section):
    """How a gradient becomes a step."""

    shorthand = "type"
    spellings: ClassVar = {"lr": "learning_rate", "epsilon": "eps"}

    type: Word[Literal["sgd", "adam", "conjugate_gradient"]] = Field(
        description="sgd, adam or conjugate_gradient"
    )
    learning_rate: Magnitude | None = Field(
        None, description="Default: 0.01 for sgd, and 0.001 for adam."
    )
    momentum: Decay = Field(0.0, description="Of sgd: the part of the last step that is kept.")
    betas: tuple[Decay, Decay] = Field((0.9, 0.999), description="Of adam: its moments' decay.")
    eps: Magnitude = Field(1e-8, description="Of adam: added to the step's denominator.")

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        own = _OWN_KEYS[self.type]
        if stray := sorted(self.model_fields_set - {"type", *own}):
            hint = f"it takes {', '.join(own)}" if own else "a line search sets its steps"
            raise self.mistake(stray[0], f"'{self.type}' has no `{stray[0]}`", hint)
        return self

    @property
    def rate(self) -> float:
        default = 0.001 if self.type == "adam" else 0.01
        return default if self.learning_rate is None else self.learning_rate

    def __str__(self) -> str:
        values = {**vars(self), "learning_rate": self.rate, "betas": list(self.betas)}
        keys = ", ".join(f"{key}={values[key]}" for key in _OWN_KEYS[self.type])
        return f"{self.type} ({keys})" if keys else self.type


class Gradient(Section):
    """How the gradient is found."""

    shorthand = "type"

    type: Word[Literal["backprop", "snr"]] = Field(description="backprop or snr")
    probes: Annotated[int, Field(ge=1, le=_MAX_PROBES), WHOLE] = Field(
        64, description="Of snr: the draws of noise in each step."
    )
    std: Positive = Field(0.01, description="Of snr: the noise's standard deviation.")

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        if self.type == "backprop" and (stray := sorted(self.model_fields_set - {"type"})):
            raise self.mistake(stray[0], f"'backprop' has no `{stray[0]}`")
        return self


class Bootstrap(Section):
    """Training again on resamples of the training set."""

    shorthand = "replicates"

    replicates: Annotated[int, Field(ge=2, le=_MAX_REPLICATES), WHOLE] = Field(
        50, description="The number of resamples."
    )
    proportions: Annotated[
        tuple[Sampling, ...],
        Field(max_length=_MAX_SAMPLINGS),
        BeforeValidator(_samplings, json_schema_input_type=Sampling | list[Sampling]),
    ] = Field(
        (),
        description="Also resample to these class shares: a list, a mapping, balanced, or several.",
    )


class TrainConfig(Section):
    """How `nnprec train` trains the network."""

    spellings: ClassVar = {"optimiser": "optimizer", "labels": "targets"}

    targets: Annotated[Targets, BeforeValidator(_named_arrays)] = Field(
        default_factory=Targets.empty,
        description="A file, or a list with a row for each sample.",
    )
    loss: Word[Literal["mse", "cross_entropy"]] = Field(
        "mse", description="mse is the mean over all elements; cross_entropy takes logits."
    )
    epochs: Annotated[int, Field(ge=1, le=_MAX_EPOCHS), WHOLE] = Field(
        100, description="Passes over the training set."
    )
    batch_size: Count | None = Field(None, description="Samples in a step. Default: all.")
    shuffle: bool = Field(True, description="Whether each epoch draws its batches in a new order.")
    optimizer: OptimizerConfig = Field(
        default_factory=lambda: OptimizerConfig.model_validate("adam")
    )
    gradient: Gradient = Field(default_factory=lambda: Gradient.model_validate("backprop"))
    master_weights: StepFormat = Field(
        "storage", description="Format of the optimiser's own copy of the weights, and its state."
    )
    loss_scale: Positive = Field(
        1.0, description="Multiplies the loss before the backward pass, and divides the gradient."
    )
    bootstrap: Annotated[
        Bootstrap | None,
        BeforeValidator(lambda given: {"true": {}, "false": None}.get(_word(given), given)),
    ] = None

    def with_options(
        self, *, targets: object = None, learning_rate: object = None, **options: object
    ) -> Self:
        """`targets` is only a keyword of the API, and `learning_rate` is the optimiser's key."""
        config = super().with_options(**options)
        if targets is not None:
            option = from_option("targets", "targets", targets)
            config = config.overridden(self.model_validate(option))
        if learning_rate is not None:
            option = from_option("--learning-rate", "learning_rate", learning_rate)
            option["type"] = self.optimizer.type
            optimizer = self.optimizer.overridden(OptimizerConfig.model_validate(option))
            config = config.model_copy(update={"optimizer": optimizer})
        return config


def _word(given: Any) -> str:
    return "" if isinstance(given, Mapping) else str(given).lower()
