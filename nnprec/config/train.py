"""The `train:` block."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, WrapValidator, model_validator

from nnprec.config.document import from_option, from_python, is_array
from nnprec.config.input import DataOrFile, InputConfig
from nnprec.config.precision import StepFormat
from nnprec.config.section import WHOLE, Count, Magnitude, Names, Positive, Section, Word, spelled
from nnprec.errors import OptionPlace, nearest
from nnprec.precision.globs import matches

FIRST_DYNAMIC_SCALE = 2.0**16  # as in PyTorch's GradScaler

_MAX_EPOCHS = 1_000_000
_MAX_STEPS = 10**9
_MAX_ACCUMULATED = 2**16
_MAX_REPLICATES = 10_000
_MAX_PROBES = 1_000_000
_MAX_SAMPLINGS = 32

_OWN_KEYS = {
    "sgd": ("learning_rate", "momentum", "nesterov", "weight_decay", "fused"),
    "adam": ("learning_rate", "betas", "eps", "weight_decay", "fused"),
    "adamw": ("learning_rate", "betas", "eps", "weight_decay", "fused"),
    "conjugate_gradient": (),
}
_OF_GRADIENTS = {"targets", "loss", "batch_size", "loss_scale"}  # the keys that --gradients reads
_UNSAID = ("nesterov", "weight_decay", "fused")  # in an optimiser's description, if they are off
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


def _split(given: Any) -> Any:
    """An option spells a list as 0.9,0.95, with or without brackets."""
    if isinstance(given, str) and "," in given:
        return [part.strip() for part in given.strip("[]()").split(",")]
    return given


class OptimizerSettings(Section):
    """What may differ from one group of parameters to another."""

    spellings: ClassVar = {"lr": "learning_rate", "epsilon": "eps"}

    learning_rate: Magnitude | None = Field(
        None, description="Default: 0.01 for sgd, and 0.001 for adam and adamw."
    )
    momentum: Decay = Field(0.0, description="Of sgd: the part of the last step that is kept.")
    nesterov: bool = Field(False, description="Of sgd: whether its momentum is Nesterov's.")
    betas: Annotated[tuple[Decay, Decay], BeforeValidator(_split)] = Field(
        (0.9, 0.999), description="Of adam: its moments' decay."
    )
    eps: Magnitude = Field(1e-8, description="Of adam: added to the step's denominator.")
    weight_decay: Magnitude | None = Field(None, description="Default: 0.01 for adamw, or else 0.")
    fused: bool = Field(False, description="One kernel, which stores only its results.")


class ParameterGroup(OptimizerSettings):
    """Parameters with settings of their own."""

    parameters: Names = Field(description="Their names, their modules' names, or globs of either.")


def _is_among(name: str, globs: Names) -> bool:
    return name in globs or any(matches(name, glob, name.rpartition(".")[0]) for glob in globs)


class OptimizerConfig(OptimizerSettings):
    """How a gradient becomes a step."""

    shorthand = "type"

    type: Word[Literal["sgd", "adam", "adamw", "conjugate_gradient"]] = Field(
        description="sgd, adam, adamw or conjugate_gradient"
    )
    parameters: Names = Field((), description="Globs of those that it trains. Default: all.")
    groups: tuple[ParameterGroup, ...] = Field((), description="Of several, the last that matches.")

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        self._refuse_stray_keys()
        return self

    def _refuse_stray_keys(self) -> None:
        own = _OWN_KEYS[self.type]
        for each in (self, *self.groups):
            settings = each.model_fields_set & OptimizerSettings.model_fields.keys()
            if stray := sorted(settings - set(own)):
                hint = f"it takes {', '.join(own)}" if own else "a line search sets its steps"
                raise each.mistake(stray[0], f"'{self.type}' has no `{stray[0]}`", hint)

    @property
    def is_adam(self) -> bool:
        return self.type in ("adam", "adamw")

    @property
    def rate(self) -> float:
        default = 0.001 if self.is_adam else 0.01
        return default if self.learning_rate is None else self.learning_rate

    @property
    def decay(self) -> float:
        default = 0.01 if self.type == "adamw" else 0.0
        return default if self.weight_decay is None else self.weight_decay

    def trains(self, name: str) -> bool:
        return not self.parameters or _is_among(name, self.parameters)

    def of(self, name: str) -> Self:
        """As it treats one parameter."""
        group = next((x for x in reversed(self.groups) if _is_among(name, x.parameters)), None)
        own = {key: getattr(group, key) for key in group.model_fields_set} if group else {}
        return self.model_copy(update={**own, "parameters": (), "groups": ()})

    def with_group_rates_times(self, factor: float) -> Self:
        groups = (
            x.model_copy(update={"learning_rate": x.learning_rate * factor})
            if x.learning_rate
            else x
            for x in self.groups
        )
        return self.model_copy(update={"groups": tuple(groups)})

    def refuse_strangers(self, names: Collection[str]) -> None:
        """Each glob must match one of these parameters."""
        sections: list[OptimizerConfig | ParameterGroup] = [self, *self.groups]
        for each in sections:
            for glob in each.parameters:
                if glob not in names and not any(_is_among(name, (glob,)) for name in names):
                    hint = nearest(glob, names) or f"the first is {next(iter(names))}"
                    raise each.mistake("parameters", f"no parameter matches '{glob}'", hint)

    def overridden(self, other: Self) -> Self:
        """Another type keeps only the settings that it takes too."""
        kept = {*_OWN_KEYS[other.type], "parameters", "groups"} & self.model_fields_set
        own = self.model_construct(type=other.type, **{key: getattr(self, key) for key in kept})
        own._places = self._places
        merged = super(OptimizerConfig, own).overridden(other)
        merged._refuse_stray_keys()
        return merged

    def __str__(self) -> str:
        values = {
            **vars(self),
            "learning_rate": self.rate,
            "betas": list(self.betas),
            "weight_decay": self.decay,
        }
        said = (key for key in _OWN_KEYS[self.type] if values[key] or key not in _UNSAID)
        keys = ", ".join(f"{key}={values[key]}" for key in said)
        if self.groups:
            keys += f", and other settings in {len(self.groups)} of its groups"
        return f"{self.type} ({keys})" if keys else self.type


class Average(Section):
    """An exponential moving average of the weights."""

    shorthand = "decay"

    decay: Decay = Field(0.999, description="The part of the average that each step keeps.")
    dtype: StepFormat = Field("storage", description="Its format. Default: that of the weights.")
    update: Word[Literal["lerp", "mul_add"]] = Field(
        "lerp", description="lerp rounds once a step. mul_add, which is mul_ and then add_, twice."
    )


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


def _switched(given: Any) -> Any:
    """`true` is a block with its defaults, and `false` is none."""
    word = "" if isinstance(given, Mapping) else str(given).lower()
    return {"true": {}, "false": None}.get(word, given)


def _scale_or_dynamic(given: Any, number: Callable[[Any], float]) -> Any:
    if isinstance(given, str) and not _NUMBER.fullmatch(given.strip()):
        if spelled(given) != "dynamic":
            raise ValueError("a number, or dynamic")
        return "dynamic"
    return number(given)


if TYPE_CHECKING:
    LossScale = float | Literal["dynamic"]
else:
    LossScale = Annotated[
        Positive,
        WrapValidator(_scale_or_dynamic, json_schema_input_type=Positive | Literal["dynamic"]),
    ]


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
    steps: Annotated[int, Field(ge=1, le=_MAX_STEPS), WHOLE] | None = Field(
        None, description="Steps of the optimiser, in place of `epochs`."
    )
    batch_size: Count | None = Field(None, description="Samples in a batch. Default: all.")
    accumulate_steps: Annotated[int, Field(ge=1, le=_MAX_ACCUMULATED), WHOLE] = Field(
        1, description="The batches, or ranks, whose gradients add up to one step's."
    )
    gradient_dtype: StepFormat = Field("storage", description="Format in which they add up.")
    max_grad_norm: Positive | None = Field(None, description="A longer gradient is cut to this.")
    shuffle: bool = Field(True, description="Whether each epoch draws its batches in a new order.")
    optimizer: OptimizerConfig = Field(
        default_factory=lambda: OptimizerConfig.model_validate("adam")
    )
    gradient: Gradient = Field(default_factory=lambda: Gradient.model_validate("backprop"))
    master_weights: StepFormat = Field(
        "storage", description="Format of the optimiser's own copy of the weights, and its state."
    )
    loss_scale: LossScale = Field(
        1.0, description="Multiplies the loss and divides the gradient: a number, or dynamic."
    )
    ema: Annotated[Average | None, BeforeValidator(_switched)] = None
    bootstrap: Annotated[Bootstrap | None, BeforeValidator(_switched)] = None

    @property
    def first_scale(self) -> float:
        """The loss scale of the first step."""
        return FIRST_DYNAMIC_SCALE if self.loss_scale == "dynamic" else self.loss_scale

    @property
    def is_plain(self) -> bool:
        """Whether the optimiser reads one batch's gradient, just as the backward pass left it."""
        summed = self.accumulate_steps > 1 or self.gradient_dtype != "storage"
        return not (summed or self.max_grad_norm)

    def refuse_idle_keys(self) -> None:
        """For those that only together make no sense, whichever file or option gave each."""
        optimizer = self.optimizer
        if optimizer.nesterov and not any(x.momentum for x in (optimizer, *optimizer.groups)):
            raise optimizer.mistake("nesterov", "`nesterov` needs a `momentum` above 0")
        if optimizer.type != "conjugate_gradient":
            return
        given = {
            "accumulate_steps": self.accumulate_steps > 1,
            "max_grad_norm": self.max_grad_norm,
            "loss_scale": self.loss_scale == "dynamic",
        }
        if key := next(filter(given.get, given), None):
            cause = f"'conjugate_gradient' cannot take `{key}: {getattr(self, key)}`"
            raise self.mistake(key, cause, "its line search needs one batch's own gradient")

    def refuse_beyond_gradients(self) -> None:
        """A file's other keys are meant for `train`, but an option must not go unheeded."""
        for key in filter(self.is_option, sorted(self.model_fields_set - _OF_GRADIENTS)):
            cause = f"--gradients takes one batch's backward pass, which `{key}` does not change"
            raise self.mistake(key, cause, "it is for `nnprec train`")

    def with_options(
        self, *, targets: object = None, learning_rate: object = None, **options: object
    ) -> Self:
        """`targets` is only a keyword of the API.

        `learning_rate` is the optimiser's key. Its groups' rates follow, as under a schedule.
        """
        config = super().with_options(**options)
        if targets is not None:
            option = from_option("targets", "targets", targets)
            config = config.overridden(self.model_validate(option))
        if learning_rate is not None:
            before = config.optimizer.rate
            config = config.with_key("--learning-rate", "learning_rate", learning_rate)
            if before:
                groups = config.optimizer.with_group_rates_times(config.optimizer.rate / before)
                config = config.model_copy(update={"optimizer": groups})
        return config

    def overridden(self, other: Self) -> Self:
        """An option's `epochs` wins over the file's `steps` too."""
        merged, given = super().overridden(other), other.model_fields_set
        in_epochs = "epochs" in given and "steps" not in given
        return merged.model_copy(update={"steps": None}) if in_epochs else merged

    def with_key(self, place: str, key: str, value: object) -> Self:
        """As an option sets it. `ema.decay` is a key of an inner block, which keeps its others.

        The optimiser's keys may stand alone: `weight_decay` is `optimizer.weight_decay`.
        """
        outer, _, inner = key.partition(".")
        if not inner and OptimizerSettings.key_for(outer) in OptimizerSettings.model_fields:
            outer, inner = "optimizer", outer
        outer = self.known_key(from_python(outer, OptionPlace(place)))
        old = getattr(self, outer)
        if inner:
            value = {inner: value}
        if isinstance(value, Mapping) and isinstance(old, OptimizerConfig | Gradient):
            value = {"type": old.type, **value}
        given = self.model_validate(from_option(place, outer, value))
        new = getattr(given, outer)
        if old and new and (inner or isinstance(old, OptimizerConfig)):
            given = given.model_copy(update={outer: old.overridden(new)})
        return self.overridden(given)
