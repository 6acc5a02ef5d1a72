"""The `input:` block."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from nnprec.config.features import ByFeature
from nnprec.config.in_memory import as_array, is_array
from nnprec.config.input_error import NoiseConfig, QuantizeConfig
from nnprec.config.section import Section
from nnprec.config.values import (
    WHOLE,
    Count,
    Counts,
    Magnitude,
    Names,
    Number,
    Word,
    file_name,
    numbers,
)
from nnprec.limits import MAX_SAMPLES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array

Data = Path | Array | Mapping[str, Array]


def data_or_file(value: Any, info: ValidationInfo) -> Data:
    """A few samples may be written out, and Python callers may give arrays or tensors."""
    if isinstance(value, list):
        return numbers(value)
    if isinstance(value, Mapping) and all(map(is_array, value.values())):
        return {str(name): as_array(array) for name, array in value.items()}
    return as_array(value) if is_array(value) else file_name(value, info)


DataOrFile = Annotated[Data, PlainValidator(data_or_file, json_schema_input_type=str | list[Any])]

TextSource = Path | tuple[str, ...]


def _text_or_file(value: Any, info: ValidationInfo) -> TextSource:
    if isinstance(value, str | Path) and value != "":
        return file_name(value, info)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return tuple(map(str, value))
    raise ValueError("a file name, or a list of strings")


TextOrFile = Annotated[
    TextSource, PlainValidator(_text_or_file, json_schema_input_type=str | list[str])
]


class Spread(Section):
    """A distribution: a normal one has `mean` and `std`, and a uniform one `low` and `high`."""

    shorthand = "type"

    type: str

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        own = {"normal": {"mean", "std"}, "uniform": {"low", "high"}}.get(self.type, set())
        if stray := sorted(self.model_fields_set - own - {"type"}):
            hint = f"it takes {' and '.join(sorted(own, reverse=True))}" if own else None
            raise self.mistake(stray[0], f"'{self.type}' has no `{stray[0]}`", hint)
        return self


class Distribution(Spread):
    """What inputs are drawn from."""

    type: Word[Literal["normal", "uniform"]] = Field(description="normal or uniform")
    mean: ByFeature[Number] = Field(0.0, description="Of a normal distribution.")
    std: ByFeature[Magnitude] = Field(
        1.0, description="Standard deviation of a normal distribution."
    )
    low: ByFeature[Number] = Field(0.0, description="Lower end of a uniform distribution.")
    high: ByFeature[Number] = Field(1.0, description="Upper end of a uniform distribution.")

    def __str__(self) -> str:
        if self.type == "uniform":
            return f"a uniform distribution from {_shown(self.low)} to {_shown(self.high)}"
        return f"a normal distribution with mean {_shown(self.mean)} and std {_shown(self.std)}"


def _shown(value: float | list[float] | dict[str, float]) -> str:
    if isinstance(value, dict):
        items = [f"{name}: {number:g}" for name, number in value.items()]
    elif isinstance(value, list):
        items = [f"{number:g}" for number in value]
    else:
        return f"{value:g}"
    return f"[{', '.join(items[:6])}{', ...' * (len(items) > 6)}]"


class InputConfig(Section):
    """The samples to run: from a file, or drawn."""

    shorthand = "shape"
    spellings: ClassVar = {
        "exclude": "exclude_columns",
        "column": "columns",
        "quantise": "quantize",
    }

    shape: Counts | None = Field(None, description="One sample's shape, with no batch axis.")
    data: DataOrFile | None = Field(
        None,
        description="An .npy, .npz, .safetensors or .csv file, relative to this one; or a list.",
    )
    text: TextOrFile | None = Field(
        None,
        description="For a model with a tokenizer: a file with one sample a line; or a list.",
    )
    tokens: Count | None = Field(
        None, description="Cuts the text into samples of this many tokens, instead of into lines."
    )
    calibration: DataOrFile | None = Field(
        None, description="Other samples, read as `data` is, that static scales are taken from."
    )
    distribution: Distribution | None = Field(
        None, description="Draws the inputs where there is no data. Default: standard normal."
    )
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES), WHOLE] | None = Field(
        None, description="Default: the whole data file, or 256 drawn."
    )
    batch: Count | None = Field(
        None, description="Samples that an imported model takes at once, if it leaves that open."
    )
    noise: NoiseConfig | None = Field(None, description="Measurement noise.")
    quantize: QuantizeConfig | None = Field(
        None, description="The input's own resolution: a converter's levels, or typed digits."
    )
    columns: Names = Field(
        (),
        description="The CSV columns to read, in this order. Default: all. "
        "With a `distribution`, the features' names.",
    )
    exclude_columns: Names = Field((), description="CSV columns to leave out, such as labels.")
    header: bool | None = Field(
        None, description="Whether a CSV file names its columns, where that is ambiguous."
    )
    decimal: Word[Literal["point", "comma"]] | None = Field(
        None, description="A CSV file's decimal mark, where that is ambiguous."
    )

    @property
    def text_key(self) -> str | None:
        """The key that asks for a tokenizer, if any does."""
        return next((key for key in ("text", "tokens") if getattr(self, key) is not None), None)

    def refuse_text(self) -> None:
        """For a model that has no tokenizer."""
        if self.text_key:
            hint = "only a Hugging Face model has one: give this one arrays, with --data"
            raise self.mistake(self.text_key, "the model has no tokenizer", hint)

    def refuse_mixed_sources(self) -> None:
        for other in ("data", "distribution") if self.text_key else ():
            if getattr(self, other) is not None:
                raise self.mistake(self.text_key, f"give `{self.text_key}` or `{other}`, not both")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.refuse_mixed_sources()
        if self.data is not None and self.distribution:
            raise self.mistake("distribution", "give `data` or `distribution`, not both")
        if (size := math.prod(self.shape or ())) > MAX_VALUES_PER_SAMPLE:
            cause = f"a sample of {size:,} values is past the limit of {MAX_VALUES_PER_SAMPLE:,}"
            raise self.mistake("shape", cause)
        return self
