"""The devices' table in `nnprec formats`."""

from collections.abc import Sequence
from typing import Any

from nnprec.precision.devices import DEVICES, Device, UnitRow, find_device
from nnprec.report.document import Bullets, Cell, Column, Document, Heading, TableBlock

Entry = dict[str, Any]


def split_names(names: Sequence[str]) -> tuple[list[str], list[Device]]:
    """Those that are no device's, and the devices."""
    found = {name: find_device(name) for name in names}
    return [x for x in names if not found[x]], [*dict.fromkeys(filter(None, found.values()))]


def catalogue(devices: Sequence[Device] | None) -> list[Entry]:
    """None stands for all of them."""
    return [
        {"name": x.name, "products": x.products.split(", "), "units": [*map(_unit, x.rows)]}
        for x in (DEVICES.values() if devices is None else devices)
    ]


def _unit(row: UnitRow) -> Entry:
    return {
        "operands": [*row.operands],
        "terms": row.terms,
        "fraction_bits": row.fraction_bits,
        "accumulate": ["float32", *["float16"] * row.float16_sums],
        "confirmed": row.recorded != "no",
        "recorded": row.recorded,
    }


def document(devices: Sequence[Entry]) -> Document:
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
