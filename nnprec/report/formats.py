"""The report of `formats`. It loads neither NumPy nor numba."""

from typing import Any

from nnprec.numerics.formats import FORMATS, Format, ScaledFormat, parse_format
from nnprec.precision.hls import is_hls
from nnprec.precision.keys import RECIPES, resolve
from nnprec.report.document import Bullets, Cell, Column, Document, Heading, TableBlock

_KEYS = ("storage", "weights", "operands", "accumulate")


def catalogue(names: list[str]) -> dict[str, list[dict[str, Any]]]:
    """The formats and recipes with these canonical names, or else all of them."""
    names = names or [*FORMATS, *RECIPES]
    return {
        "formats": [_format(name) for name in names if name not in RECIPES],
        "recipes": [_recipe(name) for name in names if name in RECIPES],
    }


def document(catalogue: dict[str, list[dict[str, Any]]]) -> Document:
    blocks: Document = []
    if formats := catalogue["formats"]:
        styles = {"name": "", "bits": "", "digits": ".2f", "smallest": ".3g"}
        styles |= {"smallest_normal": ".3g", "largest": ".5g", "overflow": ""}
        blocks += [
            Heading("Formats", "digits are what one rounding leaves of typical values"),
            _table(formats, styles),
            Bullets(
                [
                    "eXmY is any IEEE-style format with X exponent and Y mantissa bits.",
                    "qI.F is fixed point with I integer bits, the sign among them, and F more.",
                    "uqI.F has no sign, and q15 is q1.15. Their digits are those of a full range.",
                    "ap_fixed<W,I> and ap_ufixed<W,I> compute as hls4ml does, in W bits.",
                    "`--dtype declared` takes each layer's format from an ONNX model's own file.",
                    "`--dtype exact` rounds nothing, so that only the input's own error is left.",
                ]
            ),
        ]
    if recipes := catalogue["recipes"]:
        styles = {"name": "", "bits": "g", "digits": ".2f", **dict.fromkeys(_KEYS, "")}
        blocks += [
            Heading(
                "Recipes", "they narrow dot products' operands; bits and digits are a weight's"
            ),
            _table([recipe | recipe["precision"] for recipe in recipes], styles),
            Bullets([f"{recipe['name']}: {recipe['description']}." for recipe in recipes]),
        ]
    return blocks


def _table(entries: list[dict[str, Any]], styles: dict[str, str]) -> TableBlock:
    """`styles` has the format specification of each column's key."""
    columns = []
    for key, style in styles.items():
        cells = [Cell(format(entry[key], style)) for entry in entries]
        text = isinstance(entries[0][key], str)
        columns.append(Column(key.removeprefix("smallest_"), cells, "text" if text else "number"))
    return TableBlock(columns)


def _format(name: str) -> dict[str, Any]:
    keys = resolve({"dtype": name}) if is_hls(name) else None
    format = keys.storage if keys else parse_format(name)
    return {
        "name": name,
        "bits": format.bits,
        "digits": format.digits,
        "smallest": format.smallest,
        "smallest_normal": format.smallest_normal,
        "largest": format.largest,
        "overflow": "wrap" if keys and keys.wrap else format.beyond,
    }


def _recipe(name: str) -> dict[str, Any]:
    resolved = resolve({"dtype": name})
    return {
        "name": name,
        "bits": resolved.weights.bits,
        "digits": resolved.weights.digits,
        "description": _describe(resolved.weights),
        "precision": resolved.keys(),
    }


def _describe(format: Format | ScaledFormat) -> str:
    if isinstance(format, Format):
        return f"{format.precision} significand bits, ties away from zero, and no scale"
    scales = []
    if format.block:
        kind = format.block_scale.name if format.block_scale else "power-of-two"
        scales.append(f"a {kind} scale per {format.block} values")
    if format.channel_scale:
        scales.append("a scale per channel of weights")
    if format.tensor_scale:
        scales.append("one per tensor" if scales else "a scale per tensor")
    element = format.element
    name = f"{element.bits}-bit integers" if element.fixed else element.name
    return f"{name} with {', and '.join(scales)}"
