"""A scaled format, as a mapping under `weights:` or `operands:`."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from nnprec.config.section import Section
from nnprec.config.values import Word
from nnprec.numerics.scaled import ScaleRounding
from nnprec.precision.mappings import parse_element, parse_group, parse_like, parse_scale, spelt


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
