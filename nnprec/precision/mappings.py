"""A scaled format that the user states as a mapping.

Among the keys it is text in YAML's one-line form, `{element: int4, group: 32}`. That is its name
too, so whatever a report prints can be given back.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from nnprec.errors import UserError, nearest
from nnprec.numerics.formats import FLOAT32, FORMATS, Format, canonical, parse_format
from nnprec.numerics.scaled import (
    E8M0,
    NF4,
    OPERAND_GROUPS,
    ROW,
    SCALED_FORMATS,
    TENSOR,
    Group,
    ScaledFormat,
    ScaleRounding,
    integers,
)

_GROUPS = {"tensor": TENSOR, "channel": ROW, "token": ROW}
_MOST_BITS = 16  # elements and their products with a scale pass through float32


def spelt(fields: Mapping[str, object]) -> str:
    return "{" + ", ".join(f"{key}: {str(x).lower()}" for key, x in fields.items()) + "}"


def fields_of(name: str) -> dict[str, str]:
    """Of a `spelt` mapping. Any other name has none."""
    return dict(re.findall(r"(\w+): (.+?)(?:, |\}$)", name))


def overlaid(old: str, new: str) -> str:
    """A mapping that is not a whole format changes the scaled format that it replaces."""
    fields = fields_of(new)
    if not fields or _is_whole(fields):
        return new
    return spelt(({"like": old} if old in SCALED_FORMATS else fields_of(old)) | fields)


def _is_whole(fields: Mapping[str, str]) -> bool:
    return "like" in fields or fields.keys() >= {"element", "group"}


def parse_like(text: str) -> str:
    if (name := canonical(text)) in SCALED_FORMATS:
        return name
    hint = nearest(name, SCALED_FORMATS) or f"they are {', '.join(SCALED_FORMATS)}"
    raise UserError(f"'{text}' is not a scaled format", hint=hint)


def parse_element(text: str) -> Format:
    name = canonical(text)
    if match := re.fullmatch(r"(u?)int(\d{1,4})", name):
        if not 2 <= int(match[2]) <= _MOST_BITS:
            raise UserError(f"an element has 2 to {_MOST_BITS} bits, so it cannot be '{text}'")
        return replace(integers(int(match[2]), signed=not match[1]), name=name)
    if name in SCALED_FORMATS and name != NF4.name:
        hint = f"write `like: {name}`, or an element such as int4, float8_e4m3fn or nf4"
        raise UserError(f"'{text}' has scales of its own, so it cannot be an element", hint=hint)
    element = NF4 if name == NF4.name else _plain(text, "intN, uintN, nf4")
    if element.bits > _MOST_BITS or element.largest > FORMATS["float16"].largest:
        raise UserError(f"an element has at most float16's bits and range, unlike '{text}'")
    return element


def parse_scale(text: str) -> Format:
    scale = E8M0 if canonical(text) == E8M0.name else _plain(text, "e8m0")
    if scale.fixed or not FLOAT32.holds(scale):
        hint = "use float32, float16, bfloat16, float8_e4m3fn, or e8m0 for a power of two"
        raise UserError(f"a scale cannot be in '{text}'", hint=hint)
    return scale


def _plain(text: str, others: str) -> Format:
    try:
        return parse_format(text)
    except UserError as error:
        error.hint = nearest(text, FORMATS) or f"use {others} or a floating-point format"
        raise


def parse_group(text: str) -> Group:
    if text in _GROUPS:
        return _GROUPS[text]
    if match := re.fullmatch(r"(?:([1-9]\d{0,8})x)?([1-9]\d{0,8})", text):
        return Group(int(match[1] or 1), int(match[2]))
    hint = "use tensor, channel, token, a block's length such as 32, or its shape such as 128x128"
    raise UserError(f"unknown group '{text}'", hint=hint)


@cache
def operand_format(
    name: str, key: str = "weights", scale_rounding: ScaleRounding | None = None
) -> Format | ScaledFormat:
    """What a name means under the key `weights`, `operands` or `kv_cache`."""
    fields = fields_of(name)
    like = fields.get("like", canonical(name))
    if like in SCALED_FORMATS:
        format = SCALED_FORMATS[like]
        if key == "kv_cache" and format.group == ROW:  # each token has its own scale
            format = replace(format, static=False)
        elif key != "weights":
            format = replace(format, group=OPERAND_GROUPS.get(like, format.group))
    elif not fields:
        return parse_format(name)
    elif _is_whole(fields):
        element = parse_element(fields["element"])
        unsigned = element.lowest == 0
        format = ScaledFormat(name, element, static=True, zero_point=unsigned)
        format = replace(format, quotient="reciprocal" if element.fixed else "divide")
    else:
        missing = " and ".join(f"`{x}`" for x in ("element", "group") if x not in fields)
        hint = "as in {element: int4, group: 32}; or `like: NAME` changes a named scaled format"
        raise UserError(f"`{key}` needs {missing}", hint=hint)
    format = replace(format, scale_rounding=scale_rounding or format.scale_rounding)
    return _changed(replace(format, name=name), fields, key) if fields else format


def _changed(format: ScaledFormat, fields: Mapping[str, str], key: str) -> ScaledFormat:
    parsers = {"element": parse_element, "group": parse_group, "scale": parse_scale}
    changes: dict[str, Any] = {
        field: parsers[field](x) if field in parsers else {"true": True, "false": False}.get(x, x)
        for field, x in fields.items()
        if field != "like"
    }
    format = replace(format, **changes)
    if format.zero_point:  # it takes the place of any other way to use the whole range
        format = replace(format, signed_scale=False)
    # Only what spans a whole sum, and is the same for every sample, can be calibrated.
    fixed_groups = (TENSOR, ROW) if key == "weights" else (TENSOR,)
    calibrable = format.tensor_scale or format.group in fixed_groups
    whole = format.element.fixed and format.element.smallest == 1
    faults = {
        "only a scale for the whole tensor can be `static`": (
            changes.get("static") and not calibrable
        ),
        "a `zero_point` needs an integer element": format.zero_point and not whole,
        "a `zero_point` cannot go with an e8m0 scale or a `tensor_scale`": (
            format.zero_point and (format.scale == E8M0 or format.tensor_scale)
        ),
        "an unsigned element has no negative values, so weights need a `zero_point`": (
            key == "weights" and format.element.lowest == 0 and not format.zero_point
        ),
        "`full_range` needs a signed integer element and no `zero_point`": (
            changes.get("full_range")
            and (format.zero_point or not whole or format.element.lowest == 0)
        ),
        "`scale_rounding` is for a power of two, `scale: e8m0`": (
            "scale_rounding" in changes and format.scale != E8M0
        ),
        "a `tensor_scale` is for blocks whose own `scale` has a narrow range, as float8_e4m3fn's": (
            format.tensor_scale and (not format.block or format.scale.largest > 2**16)
        ),
        "this format's signed scale needs a signed integer element, in blocks of a float scale": (
            format.signed_scale
            and (not whole or format.scale == E8M0 or format.tensor_scale or not format.block)
        ),
    }
    if cause := next((cause for cause, found in faults.items() if found), None):
        raise UserError(f"`{key}` cannot be {format.name}: {cause}")
    least = 0.0 if "scale" in changes else format.least_scale
    return replace(format, static=format.static and calibrable, least_scale=least)
