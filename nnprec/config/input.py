"""The `input:` block: where the samples come from, and how they were measured.

Many of its numbers may differ by feature, which is a place along a sample's first axis.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationInfo,
    model_validator,
)

from nnprec.config.document import as_array, is_array
from nnprec.config.section import (
    WHOLE,
    Count,
    Counts,
    Magnitude,
    Names,
    Number,
    Positive,
    Section,
    Word,
    file_name,
    numbers,
)
from nnprec.errors import listed, nearest, quoted
from nnprec.graph.noise import Converter
from nnprec.limits import MAX_SAMPLES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.quantizers import Levels, Quantizer, SignificantDigits

T = TypeVar("T")

_KINDS = ("bits", "step", "significant_digits")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return "names"
    return "list" if isinstance(value, list | tuple) else "one"


def _form_of_pairs(value: Any) -> str:
    form = _form(value)
    return "one" if form == "list" and all(_form(item) == "one" for item in value) else form


def _pair(value: Any) -> Any:
    value = _plain(value)
    if _form(value) != "list" or len(value) != 2:
        raise ValueError("two numbers, as in [0, 5], or a list or mapping of such pairs")
    return value


_Forms = (
    Annotated[T, Tag("one")]
    | Annotated[list[T], Field(min_length=1), Tag("list")]
    | Annotated[dict[str, T], Field(min_length=1), Tag("names")]
)
_Pair = Annotated[tuple[Number, Number], BeforeValidator(_pair)]

ByFeature = Annotated[_Forms[T], Discriminator(_form), BeforeValidator(_plain)]
Ranges = Annotated[_Forms[_Pair], Discriminator(_form_of_pairs), BeforeValidator(_plain)]


@dataclass(frozen=True)
class Features:
    """Those of one input, or of what one layer reads."""

    shape: Shape  # one sample's
    names: tuple[str, ...] = ()
    sample: str = "a sample"  # as messages call it
    input: str = ""
    inputs: tuple[str, ...] = ()  # in a model of several inputs, those that take the keys

    @property
    def count(self) -> int:
        return math.prod(self.shape[:1])

    def numbers(self, section: Section, key: str) -> Array | float:
        """A key's one number, or an array that broadcasts against a sample."""
        value = self._in_order(section, key)
        return self.along_first_axis(value) if isinstance(value, list) else float(value)

    def pairs(self, section: Section, key: str) -> tuple[Array | float, Array | float]:
        value = self._in_order(section, key)
        if isinstance(value, list):
            value = map(self.along_first_axis, zip(*value, strict=True))
        first, second = value
        return first, second

    def along_first_axis(self, values: ArrayLike) -> Array:
        return np.array(values, np.float64).reshape(-1, *[1] * (len(self.shape) - 1))

    def name(self, position: int) -> str:
        return f"'{self.names[position]}'" if self.names else f"feature {position}"

    def first_of(self, faulty: Array | bool, *values: Array | float) -> tuple[str, list[float]]:
        """For a message: which feature is the first at fault, and its own of these values."""
        position = int(np.argmax(faulty))
        own = [float(np.broadcast_to(x, np.shape(faulty)).flat[position]) for x in values]
        return f" for {self.name(position)}" if np.ndim(faulty) else "", own

    def _in_order(self, section: Section, key: str) -> Any:
        value = getattr(section, key)
        if isinstance(value, dict) and self.inputs:
            return _by_name(section, key, value, self.inputs, "input")[self.input]
        if isinstance(value, dict) and self.names:
            found = _by_name(section, key, value, self.names, "column")
            return [found[name] for name in self.names]
        if isinstance(value, dict):
            cause = f"`{key}` goes by name, but the features of {self.sample} have no names"
            hint = "give a list; only a CSV header or `input.columns` names the input's features"
            raise section.mistake(key, cause, hint)
        if isinstance(value, list) and (len(value),) != self.shape[:1]:
            cause = f"`{key}` is a list of {len(value):,}, but {self.sample} has the shape"
            hint = "a list has one item for each feature, along the first axis"
            raise section.mistake(key, f"{cause} {list(self.shape)}", hint)
        return value


def _by_name(
    section: Section, key: str, given: Mapping[str, Any], names: tuple[str, ...], kind: str
) -> dict[str, Any]:
    """Letter case counts only where it tells names apart, as in `columns`."""
    found: dict[str, Any] = {}
    for written, value in given.items():
        alike = [name for name in names if name.casefold() == written.casefold()]
        if not alike:
            hint = nearest(written, names) or f"the {kind}s are {quoted(names)}"
            raise section.mistake(key, f"`{key}` names an unknown {kind} '{written}'", hint)
        name = written if written in alike else alike[0]
        if name in found:
            raise section.mistake(key, f"`{key}` names '{name}' twice")
        found[name] = value
    if missing := [f"'{name}'" for name in names if name not in found]:
        raise section.mistake(key, f"`{key}` has nothing for {listed(missing, 5)}")
    return found


class NoiseConfig(Section):
    """Gaussian measurement noise on the input."""

    shorthand = "std"

    std: ByFeature[Magnitude] = Field(0.0, description="Its standard deviation.")
    relative: ByFeature[Magnitude] = Field(
        0.0, description="Its standard deviation as a part of each value."
    )


class QuantizeConfig(Section):
    """The levels that the input is rounded to, after any noise."""

    # The upper limits keep a step well above float64's last place.
    bits: ByFeature[Annotated[int, Field(ge=1, le=48)]] | None = Field(
        None, description="2^bits levels, from the low end of `range` to its high end."
    )
    range: Ranges | None = Field(None, description="[low, high]. Values outside it are clipped.")
    includes_high: bool = Field(
        True, description="false makes the step range / 2^bits, so the top level is a step short."
    )
    step: ByFeature[Positive] | None = Field(None, description="The levels are its multiples.")
    significant_digits: ByFeature[Annotated[int, Field(ge=1, le=15)]] | None = Field(
        None, description="Decimal digits, as in a typed table."
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = [key for key in _KINDS if getattr(self, key) is not None]
        if len(given) > 1:
            raise self.mistake(given[1], f"give `{given[0]}` or `{given[1]}`, not both")
        if self.bits and not self.range:
            raise self.mistake("bits", "`bits` needs a `range`", "as in `range: [0, 5]`")
        if self.range and not self.bits:
            raise self.mistake("range", "`range` goes only with `bits`")
        if "includes_high" in self.model_fields_set and not self.bits:
            raise self.mistake("includes_high", "`includes_high` goes only with `bits`")
        if not given:
            cause = "`quantize` needs `bits` and `range`, or `step`, or `significant_digits`"
            raise self.mistake(None, cause)
        return self

    def rounding(self, features: Features) -> Converter | Quantizer:
        if self.significant_digits:
            return SignificantDigits(features.numbers(self, "significant_digits"))
        if self.step:
            return Levels(features.numbers(self, "step"))
        low, high = features.pairs(self, "range")
        converter = Converter(features.numbers(self, "bits"), low, high, self.includes_high)
        if np.any((step := converter.levels.step) <= 0):
            which, ends = features.first_of(step <= 0, low, high)
            cause = f"`range`{which} must rise from low to high, not [{ends[0]:g}, {ends[1]:g}]"
            raise self.mistake("range", cause)
        return converter


Data = Path | Array | Mapping[str, Array]


def _data_or_file(value: Any, info: ValidationInfo) -> Data:
    """A few samples may be written out, and Python callers may give arrays or tensors."""
    if isinstance(value, list):
        return numbers(value)
    if isinstance(value, Mapping) and all(map(is_array, value.values())):
        return {str(name): as_array(array) for name, array in value.items()}
    return as_array(value) if is_array(value) else file_name(value, info)


DataOrFile = Annotated[Data, PlainValidator(_data_or_file, json_schema_input_type=str | list[Any])]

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


class DistributionKeys(Section):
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


class Distribution(DistributionKeys):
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
    if len(items) > 6:
        items[6:] = ["..."]
    return f"[{', '.join(items)}]"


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
    range: Ranges | None = Field(
        None,
        description="[low, high]: the inputs for which the answer must hold. "
        "Without data, samples are drawn uniformly in it.",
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
        "With a `distribution` or a `range`, the features' names.",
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
        for other in ("data", "distribution", "range"):
            if self.text_key and getattr(self, other) is not None:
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
