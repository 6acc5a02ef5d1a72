"""The report of `formats`. It loads neither NumPy nor numba."""

from collections.abc import Sequence
from typing import Any

from nnprec.numerics.formats import FORMATS, Format, parse_format
from nnprec.numerics.scaled import E8M0, ROW, TENSOR, ScaledFormat
from nnprec.precision.devices import DEVICES, UnitRow, find_device
from nnprec.precision.hls import is_hls
from nnprec.precision.keys import RECIPES, Resolved, parse_dtype, resolve
from nnprec.report.document import Bullets, Cell, Column, Document, Heading, TableBlock

_KEYS = ("storage", "weights", "operands", "accumulate")
_RECIPE_NOTES = (
    "Scaled formats leave alone a language model's head, and products without weights unless "
    "attention=true.",
    "`weights` and `operands` also take a format of your own: {element: int4, group: 32}.",
)


Entry = dict[str, Any]
Catalogue = dict[str, list[Entry]]


def catalogue(names: Sequence[str]) -> Catalogue:
    """The formats, recipes and devices with these names, or else all of them."""
    dtypes, devices = [*FORMATS, *RECIPES], [*DEVICES.values()]
    if names:
        dtypes = [parse_dtype(name) for name in names if not find_device(name)]
        devices = [*dict.fromkeys(filter(None, map(find_device, names)))]
    return {
        "formats": [_format(name) for name in dtypes if name not in RECIPES],
        "recipes": [_recipe(name) for name in dtypes if name in RECIPES],
        "devices": [
            {"name": x.name, "products": [*x.products], "units": [*map(_unit, x.rows)]}
            for x in devices
        ],
    }


def catalogue_document(entries: Catalogue) -> Document:
    return _dtype_blocks(entries) + _device_blocks(entries["devices"])


def _dtype_blocks(entries: Catalogue) -> Document:
    blocks: Document = []
    if formats := entries["formats"]:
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
    if recipes := entries["recipes"]:
        styles = {"name": "", "bits": ".4g", "digits": ".2f", **dict.fromkeys(_KEYS, "")}
        blocks += [
            Heading(
                "Recipes", "they narrow dot products' operands; bits and digits are a weight's"
            ),
            _table([recipe | recipe["precision"] for recipe in recipes], styles),
            Bullets([*(f"{x['name']}: {x['description']}." for x in recipes), *_RECIPE_NOTES]),
        ]
    return blocks


def _table(entries: list[Entry], styles: dict[str, str]) -> TableBlock:
    """`styles` has the format specification of each column's key."""
    columns = []
    for key, style in styles.items():
        cells = [Cell(format(entry[key], style)) for entry in entries]
        text = isinstance(entries[0][key], str)
        columns.append(Column(key.removeprefix("smallest_"), cells, "text" if text else "number"))
    return TableBlock(columns)


def _format(name: str) -> Entry:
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


def _recipe(name: str) -> Entry:
    resolved = resolve({"dtype": name})
    return {
        "name": name,
        "bits": resolved.weights.bits,
        "digits": resolved.weights.digits,
        "description": _describe(resolved),
        "precision": resolved.keys(),
    }


def _describe(keys: Resolved) -> str:
    format, operands = keys.weights, keys.operands
    if isinstance(format, Format):
        return f"{format.precision} significand bits, ties away from zero, and no scale"
    element = format.element
    name = f"{element.bits}-bit integers" if element.fixed else element.name
    name = f"{len(format.levels)} levels" if format.levels else name
    kind = "power-of-two" if format.scale == E8M0 else format.scale.name
    if format.signed_scale:
        kind = f"signed {kind}"
    text = f"{name} with a {kind} scale per "
    if not isinstance(operands, ScaledFormat):
        return f"{text}{_group(format, 'channel')}, for weights only"
    text += _group(format, "channel")
    if _group(operands, "token") != _group(format, "channel"):
        text += f" of weights, and per {_group(operands, 'token')} of other operands"
    if format.scale == E8M0:
        text += f", rounded {'up' if format.scale_rounding == 'up' else 'down'}"
    if format.tensor_scale:
        return f"{text}, and a calibrated one per tensor"
    return f"{text}, calibrated" if operands.static else text


def _group(format: ScaledFormat, row: str) -> str:
    rows, terms = format.group
    block = f"{rows} x {terms} values" if rows > 1 else f"{terms} values"
    return {TENSOR: "tensor", ROW: row}.get(format.group, block)


def _unit(row: UnitRow) -> Entry:
    return {
        "operands": [*row.operands],
        "terms": row.terms,
        "fraction_bits": row.fraction_bits,
        "accumulate": ["float32", "float16"] if row.float16_sums else ["float32"],
        "confirmed": row.recorded != "no",
        "recorded": row.recorded,
    }


def _device_blocks(devices: Sequence[Entry]) -> Document:
    if not devices:
        return []
    rows = [(device["name"], unit) for device in devices for unit in device["units"]]
    columns = [
        Column("device", [Cell(name) for name, _ in rows], "text"),
        Column("operands", [Cell(_families(x["operands"])) for _, x in rows], "text"),
        Column("terms", [Cell(str(x["terms"])) for _, x in rows]),
        Column("bits", [Cell(str(x["fraction_bits"])) for _, x in rows]),
        Column("confirmed by recorded data", [Cell(x["recorded"]) for _, x in rows], "text"),
    ]
    return [
        Heading("Devices", "a matrix unit adds so many terms at once, each cut to so many bits"),
        TableBlock(columns),
        Bullets([f"{x['name']}: {', '.join(x['products'])}." for x in devices]),
    ]


def _families(formats: Sequence[str]) -> str:
    """float8_e4m3fn and float8_e5m2 are both float8."""
    return ", ".join(dict.fromkeys(name.partition("_")[0] for name in formats))
