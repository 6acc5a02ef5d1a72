"""The devices that a model can be run on, and their matrix units. Loads neither NumPy nor numba.

The parameters are those of Khattak and Mikaitis's models of tensor cores, and of MMA-Sim.
"""

import re
from dataclasses import dataclass, replace

from nnprec.errors import UserError
from nnprec.numerics.formats import FLOAT16, FLOAT32, Format
from nnprec.numerics.rules import MatrixUnit, Mode, Rounding

PLAIN_DEVICES = ("cuda", "cpu")  # which choose only PyTorch's kernels and autocast policy


@dataclass(frozen=True)
class UnitRow:
    """One kind of product that a device's matrix unit takes."""

    operands: tuple[str, ...]  # formats, of which the two operands may have any
    terms: int
    fraction_bits: int
    recorded: str = "yes"  # whether results from a real GPU confirm the row
    result_bits: int = FLOAT32.precision - 1  # the fraction bits that a float32 result keeps
    float16_sums: bool = False  # whether the result may be float16 instead
    block_scales: bool = False  # whether the unit itself applies MX scales


@dataclass(frozen=True)
class Device:
    name: str
    products: tuple[str, ...]  # some that have this unit, for people to read
    pattern: str  # all of their names, in lower case and with spaces between the words
    rows: tuple[UnitRow, ...]
    tf32_ties: Mode = "nearest_away"  # of the conversion from float32, as CUTLASS does it

    def row_for(self, left: Format, right: Format) -> UnitRow | None:
        return next((x for x in self.rows if {left.name, right.name} <= {*x.operands}), None)

    def unit(self, row: UnitRow, sums: Format) -> MatrixUnit | None:
        """None if the unit cannot keep its sums in that format."""
        width = self.rows[0].fraction_bits  # of the adder, of which fp8 may use only a part
        if sums == FLOAT32:
            kept = Rounding(replace(FLOAT32, precision=row.result_bits + 1), "toward_zero")
            return MatrixUnit(row.terms, row.fraction_bits, -108 - width, kept)
        if sums == FLOAT16 and row.float16_sums:
            return MatrixUnit(row.terms, row.fraction_bits, 4 - width, Rounding(FLOAT16))
        return None


def _float16(terms: int, fraction_bits: int, recorded: str = "yes") -> UnitRow:
    return UnitRow(("float16",), terms, fraction_bits, recorded, float16_sums=True)


_FP8 = UnitRow(("float8_e4m3fn", "float8_e5m2"), 16, 13, result_bits=13, float16_sums=True)
_MX = replace(
    _FP8,
    operands=(*_FP8.operands, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    terms=32,
    fraction_bits=25,
    recorded="no",
    result_bits=23,
    block_scales=True,
)
_AMPERE = (_float16(8, 24), UnitRow(("bfloat16",), 8, 24), UnitRow(("tf32",), 4, 24))
_HOPPER = (
    _float16(16, 25),
    UnitRow(("bfloat16",), 16, 25),
    UnitRow(("tf32",), 8, 25, "only 4 terms"),
)

DEVICES = {
    device.name: device
    for device in (
        Device("v100", ("V100", "Titan V"), r"g?v100s?|titan v|volta", (_float16(4, 23),)),
        Device(
            "t4",
            ("T4", "RTX 20 series"),
            r"t4g?|rtx ?20[6-8]0\w*|titan rtx|quadro rtx|turing",
            (_float16(8, 24, "no"),),
        ),
        Device(
            "a100",
            ("A100", "A10", "A30", "A40", "RTX 30 series", "RTX A6000"),
            r"a(100|800|10g?|16|2|30|40)|rtx ?30[5-9]0\w*|rtx ?a\d{4}|ampere",
            _AMPERE,
        ),
        Device(
            "ada",
            ("L4", "L40", "L40S", "RTX 40 series", "RTX 6000 Ada"),
            r"ada|l(4|20|40s?)|rtx ?40[5-9]0\w*",
            (*_AMPERE, _FP8),
        ),
        Device(
            "h100",
            ("H100", "H200", "H800", "H20", "GH200"),
            r"g?h(100|200|800|20)|hopper",
            (*_HOPPER, replace(_FP8, terms=32, recorded="only from 0")),
            "nearest_even",
        ),
        Device(
            "b200",
            ("B200", "B100", "GB200"),
            r"g?b[12]00|blackwell",
            (*_HOPPER, _MX),
            "nearest_even",
        ),
    )
}


def find_device(text: str) -> Device | None:
    """By a product's name, such as `torch.cuda.get_device_name()` gives."""
    words = " ".join(re.findall(r"[a-z0-9]+", text.lower()))
    found = [x for x in DEVICES.values() if re.search(rf"\b({x.pattern})\b", words)]
    return found[0] if len(found) == 1 else None


def parse_device(text: str) -> str:
    if (name := text.strip().lower()) in PLAIN_DEVICES:
        return name
    if not (device := find_device(text)):
        hint = f"use {', '.join(DEVICES)}, or {' or '.join(PLAIN_DEVICES)} for ordinary sums"
        raise UserError(f"unknown device '{text}'", hint=hint)
    return device.name


def device_of(name: str | None) -> Device | None:
    """None for a name that chooses no matrix unit."""
    return DEVICES.get(name or "")


def tf32_ties(name: str | None) -> Mode:
    """How the GPU's conversion rounds a float32 to tf32."""
    return device.tf32_ties if (device := device_of(name)) else Device.tf32_ties
