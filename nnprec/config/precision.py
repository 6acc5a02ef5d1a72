"""The `precision:` block, with the mappings that define scaled formats."""

import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from nnprec.config.document import place_of, read_value
from nnprec.config.section import Section, Word, spelled
from nnprec.numerics.formats import Format, parse_format
from nnprec.numerics.rules import Mode, parse_order
from nnprec.numerics.scaled import ScaledFormat, ScaleRounding
from nnprec.precision.cache import spelt_cache
from nnprec.precision.devices import parse_device
from nnprec.precision.keys import FINEST_STEP, OVERLAYS, Keys, Precision, merged, parse_dtype
from nnprec.precision.mappings import (
    operand_format,
    parse_element,
    parse_group,
    parse_like,
    parse_scale,
    spelt,
)

_TABLE_STEPS = [Fraction(1, 2**bits) for bits in range(FINEST_STEP + 1)]


def _group(value: Any) -> str:
    """`32`, `128 x 128` or `[128, 128]`."""
    parts = value if isinstance(value, list | tuple) else [value]
    text = re.sub(r"\s", "", "x".join(map(str, parts))).lower()
    parse_group(text)
    return text


class ScaledConfig(Section):
    """Without `like`, or `element` and `group`, it changes the format that it replaces."""

    spellings = {"scale_format": "scale", "group_size": "group", "block": "group"}  # noqa: RUF012

    like: Annotated[str, AfterValidator(parse_like)] | None = Field(
        None, description="A named scaled format, which the other keys change."
    )
    element: Annotated[str, AfterValidator(lambda text: parse_element(text).name)] | None = Field(
        None, description="intN, uintN, nf4, or a floating-point format of up to 16 bits."
    )
    group: (
        Annotated[str, BeforeValidator(_group, json_schema_input_type=str | int | list[int])] | None
    ) = Field(None, description="What shares a scale: tensor, channel, token, N terms, or MxN.")
    scale: Annotated[str, AfterValidator(lambda text: parse_scale(text).name)] | None = Field(
        None, description="The scale's format. e8m0 is a power of two. Default: float32."
    )
    scale_rounding: Word[ScaleRounding] | None = Field(None, description="Of an e8m0 scale.")
    tensor_scale: bool | None = Field(
        None, description="true gives the blocks' scales a float32 scale of their own."
    )
    static: bool | None = Field(
        None, description="false takes a tensor's scale from the values in hand, not calibration."
    )
    zero_point: bool | None = Field(
        None, description="true spans each group from its least value to its largest."
    )
    full_range: bool | None = Field(
        None, description="true maps the largest magnitude to 127.5, say, rather than to 127."
    )

    @property
    def name(self) -> str:
        if fields := {key: value for key, value in self if value is not None}:
            return spelt(fields)
        raise self.mistake(None, "the mapping is empty", "as in {element: int4, group: 32}")


def _or_storage(parse: Callable[[str], Format | ScaledFormat]) -> AfterValidator:
    return AfterValidator(lambda text: _named(text, parse))


def _named(text: str, parse: Callable[[str], Format | ScaledFormat]) -> str:
    return "storage" if spelled(text) == "storage" else parse(text).name


def _unspelt(value: Any) -> Any:
    """A mapping may come as text, from an option or a report."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return read_value(value, place_of(value) or "precision")[0]
    return value


def _operand_format(value: Any) -> str:
    """A name, or a mapping."""
    if isinstance(value := _unspelt(value), Mapping):
        return ScaledConfig.model_validate(value).name
    if not isinstance(value, str):
        raise ValueError("a format's name, or a mapping such as {element: int4, group: 32}")
    return _named(value, operand_format)


def _table_step(value: Any) -> str:
    """`1/32` or 0.03125."""
    for step in _TABLE_STEPS:
        if not isinstance(value, bool) and value in (step, str(step), str(float(step))):
            return str(step)
    raise ValueError(f"a power of two from {_TABLE_STEPS[-1]} to 1, such as 1/32")


def _shifts(value: Any) -> str:
    """A list, or the text `13, -4`."""
    words = [*map(str, value)] if isinstance(value, list | tuple) else str(value).split(",")
    if not words or not all(re.fullmatch(r"\s*-?[0-9]{1,2}\s*", word) for word in words):
        raise ValueError("a whole number from -99 to 99 for each feature, such as [13, -4]")
    return ", ".join(str(int(word)) for word in words)


def _split(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("a format or recipe, or a list of them")
    return [name for item in items for name in re.split(r",(?![^<]*>)", item) if name.strip()]


Dtype = Annotated[str, AfterValidator(parse_dtype)]
Dtypes = Annotated[
    tuple[Dtype, ...],
    Field(min_length=1),
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
    BeforeValidator(_split, json_schema_input_type=str | list[str]),
]
FormatName = Annotated[str, AfterValidator(lambda text: parse_format(text).name)]
StepFormat = Annotated[str, _or_storage(parse_format)]
OperandFormat = Annotated[
    str, PlainValidator(_operand_format, json_schema_input_type=str | ScaledConfig)
]
OrderName = Annotated[str, AfterValidator(lambda text: parse_order(text).name)]
TableStep = Annotated[str, PlainValidator(_table_step, json_schema_input_type=str | float)]
Shifts = Annotated[str, PlainValidator(_shifts, json_schema_input_type=str | int | list[int])]
DeviceName = Annotated[str, AfterValidator(parse_device)]


class CacheConfig(Section):
    """A part that is not named keeps the format that it has, or else is not rounded."""

    spellings = {"key": "keys", "k": "keys", "value": "values", "v": "values"}  # noqa: RUF012

    keys: OperandFormat | None = Field(None, description="Of the keys, after their rotary step.")
    values: OperandFormat | None = Field(None, description="Of the values.")


def _cache_format(value: Any) -> str:
    """One format for both parts, or a mapping by part."""
    value = _unspelt(value)
    if not isinstance(value, Mapping) or all(map(is_of_scaled_format, value)):
        return _operand_format(value)
    config = CacheConfig.model_validate(value)
    if parts := {part: name for part, name in vars(config).items() if name}:
        return spelt_cache(parts)
    raise config.mistake(None, "the mapping is empty", "as in {keys: q8_0, values: q4_0}")


def is_of_scaled_format(key: str) -> bool:
    return ScaledConfig.key_for(key) in ScaledConfig.model_fields


CacheFormat = Annotated[
    str, PlainValidator(_cache_format, json_schema_input_type=str | CacheConfig | ScaledConfig)
]


class _Keys(Section):
    shorthand = "dtype"

    storage: FormatName | None = Field(
        None, description="Format of inputs, parameters and each layer's result."
    )
    weights: OperandFormat | None = Field(
        None, description="Format of a dense, conv or matmul's constant operand."
    )
    operands: OperandFormat | None = Field(
        None, description="Format of a dense, conv or matmul's other operands."
    )
    attention: bool | None = Field(
        None, description="true applies scaled formats to products without weights too."
    )
    kv_cache: CacheFormat | None = Field(
        None, description="Format of attention's keys and values, or {keys: ..., values: ...}."
    )
    scale_rounding: Word[ScaleRounding] | None = Field(
        None, description="Of a scale that is a power of two. Default: up in mxfp8, else floor."
    )
    compute: StepFormat | None = Field(None, description="Format of every step inside a layer.")
    accumulate: StepFormat | None = Field(
        None, description="Format of the running sum in dot products and reductions."
    )
    constants: StepFormat | None = Field(
        None, description="Format of a layer's biases, statistics and numbers, but not weights."
    )
    table_step: TableStep | None = Field(
        None, description="In fixed point, tanh, sigmoid and softmax interpolate in such a table."
    )
    shifts: Shifts | None = Field(
        None, description="In fixed point, the input's feature i is held as x / 2^shifts[i]."
    )
    order: OrderName | None = Field(
        None, description="Order of summation: blocked:N, sequential or pairwise."
    )
    fma: bool | None = Field(None, description="false rounds each product before adding it.")
    rounding: Word[Mode] | None = Field(None, description="The rounding mode.")
    weight_rounding: Word[Mode] | None = Field(
        None, description="For parameters. Default: nearest_even in fixed point, else `rounding`."
    )
    bias_first: bool | None = Field(None, description="true starts a dot product from its bias.")
    overflow: Word[Literal["ieee", "saturate", "wrap"]] | None = Field(
        None, description="What becomes of values past the format's range. wrap needs fixed point."
    )
    subnormals: Word[Literal["keep", "flush"]] | None = Field(
        None, description="Whether subnormal values are flushed to zero."
    )
    clamp_constants: bool | None = Field(
        None, description="Clamp out-of-range constants to the format's range."
    )

    device: DeviceName | None = Field(
        None,
        description="The GPU whose matrix unit adds dot products, such as h100 or RTX 4090. "
        "cuda (the default) and cpu choose a PyTorch module's kernels and autocast policy.",
    )

    def overridden(self, other: Self) -> Self:
        both = merged(self.given(), other.given())
        formats = {key: both[key] for key in OVERLAYS if key in other.given()}
        return super().overridden(other).model_copy(update=formats)

    def given(self) -> Keys:
        """The keys that were set, besides `dtype` and `layers`."""
        return {k: v for k in _Keys.model_fields if (v := getattr(self, k)) is not None}


class LayerPrecision(_Keys):
    """The keys for the layers that one glob matches."""

    dtype: Dtype | None = Field(None, description="A format or recipe.")

    def given(self) -> Keys:
        return {"dtype": self.dtype, **super().given()} if self.dtype else super().given()


class PrecisionConfig(_Keys):
    """The arithmetic to simulate."""

    dtype: Dtypes | None = Field(None, description="A format or recipe, or a list: one run each.")
    layers: dict[str, LayerPrecision] | None = Field(
        None, description="For layers by glob: a dtype, or these keys. The last match wins."
    )

    def precisions(self, default: Sequence[str]) -> list[Precision]:
        """One for each dtype that is chosen here, or else for each default one."""
        rules = {glob: rule.given() for glob, rule in (self.layers or {}).items()}
        if self.storage and not self.dtype:
            return [Precision(self.given(), rules)]
        return [Precision({"dtype": x, **self.given()}, rules) for x in self.dtype or default]
