"""The `input:` block."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from nnprec.config.in_memory import as_array, is_array
from nnprec.config.section import Section
from nnprec.config.values import (
    WHOLE,
    Counts,
    Magnitude,
    Names,
    Number,
    Word,
    file_name,
    numbers,
)
from nnprec.graph.nodes import Noise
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


class Spread(Section):
    """The parameters of a normal or uniform distribution."""

    shorthand = "type"

    type: str
    mean: Number = Field(0.0, description="Of a normal distribution.")
    std: Magnitude = Field(1.0, description="Standard deviation of a normal distribution.")
    low: Number = Field(0.0, description="Lower end of a uniform distribution.")
    high: Number = Field(1.0, description="Upper end of a uniform distribution.")

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        own = {"normal": {"mean", "std"}, "uniform": {"low", "high"}}.get(self.type, set())
        if stray := sorted(self.model_fields_set - own - {"type"}):
            hint = f"it takes {' and '.join(sorted(own, reverse=True))}" if own else None
            raise self.mistake(stray[0], f"'{self.type}' has no `{stray[0]}`", hint)
        if self.low > self.high:
            raise self.mistake("low", f"`low` ({self.low:g}) is above `high` ({self.high:g})")
        return self

    def __str__(self) -> str:
        if self.type == "uniform":
            return f"a uniform distribution from {self.low:g} to {self.high:g}"
        return f"a normal distribution with mean {self.mean:g} and std {self.std:g}"


class Distribution(Spread):
    """What inputs are drawn from."""

    type: Word[Literal["normal", "uniform"]] = Field(description="normal or uniform")


class NoiseConfig(Section):
    """Gaussian measurement noise on the input."""

    shorthand = "std"

    std: Magnitude = Field(0.0, description="Its standard deviation.")
    relative: Magnitude = Field(0.0, description="Its standard deviation as a part of each value.")


class InputConfig(Section):
    """The samples to run: from a file, or drawn."""

    shorthand = "shape"
    spellings: ClassVar = {"exclude": "exclude_columns", "column": "columns"}

    shape: Counts | None = Field(None, description="One sample's shape, with no batch axis.")
    data: DataOrFile | None = Field(
        None,
        description="An .npy, .npz, .safetensors or .csv file, relative to this one; or a list.",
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
    noise: NoiseConfig | None = Field(None, description="Measurement noise.")
    columns: Names = Field((), description="The CSV columns to read, in this order. Default: all.")
    exclude_columns: Names = Field((), description="CSV columns to leave out, such as labels.")
    header: bool | None = Field(
        None, description="Whether a CSV file names its columns, where that is ambiguous."
    )
    decimal: Word[Literal["point", "comma"]] | None = Field(
        None, description="A CSV file's decimal mark, where that is ambiguous."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data is not None and self.distribution:
            raise self.mistake("distribution", "give `data` or `distribution`, not both")
        if (size := math.prod(self.shape or ())) > MAX_VALUES_PER_SAMPLE:
            cause = f"a sample of {size:,} values is past the limit of {MAX_VALUES_PER_SAMPLE:,}"
            raise self.mistake("shape", cause)
        return self

    @property
    def measurement_noise(self) -> Noise | None:
        """As `Builder.input` takes it."""
        noise = self.noise
        return Noise(noise.std, noise.relative) if noise and (noise.std or noise.relative) else None
