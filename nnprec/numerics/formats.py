"""Number formats as frozen values. Importing this loads neither NumPy nor numba."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from nnprec.errors import UserError, nearest

# One rounding of log-uniform values has a relative RMS error of 2^-p / 10^0.37.
_TYPICAL_GAIN = 0.37


@dataclass(frozen=True)
class Format:
    """The values m * 2^(max(e, min_exponent) - precision + 1) from `lowest` to `largest`.

    Fixed point is the case in which every value is subnormal.
    """

    name: str
    bits: int
    precision: int
    min_exponent: int
    largest: float
    beyond: Literal["infinity", "nan", "saturate"] = "infinity"
    signed_zero: bool = True
    fixed: bool = False
    least: float | None = None  # the lowest value, where it is not the usual one

    @property
    def digits(self) -> float:
        """What one rounding leaves of typical values. In fixed point, of those that fill it."""
        return self.precision * math.log10(2) + _TYPICAL_GAIN

    @property
    def smallest(self) -> float:
        return math.ldexp(1, self.min_exponent - self.precision + 1)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def lowest(self) -> float:
        if self.least is not None:
            return self.least
        return -self.largest - self.smallest if self.fixed else -self.largest

    @property
    def fraction_bits(self) -> int:
        """In fixed point."""
        return self.precision - 1 - self.min_exponent

    @property
    def integer_bits(self) -> int:
        """In fixed point, with any sign bit."""
        return self.bits - self.fraction_bits

    @property
    def is_coarse(self) -> bool:
        """Its errors are too large for a slope to carry them."""
        return self.digits < 2.6

    @property
    def needs_pairs(self) -> bool:
        """Its errors are too small for float64 to show them."""
        return self.precision > 36 and self != EXACT

    def holds(self, other: "Format") -> bool:
        """Whether every finite value of `other` is one of ours."""
        return (
            self.precision >= other.precision
            and self.largest >= other.largest
            and self.lowest <= other.lowest
            and self.smallest <= other.smallest
        )


def ieee(exponent_bits: int, mantissa_bits: int, name: str | None = None) -> Format:
    bias = 2 ** (exponent_bits - 1) - 1
    return Format(
        name or f"e{exponent_bits}m{mantissa_bits}",
        bits=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        min_exponent=1 - bias,
        largest=math.ldexp(2 - 2.0**-mantissa_bits, bias),
    )


def fixed_point(
    integer_bits: int, fraction_bits: int, name: str | None = None, *, signed: bool = True
) -> Format:
    """Where the binary point lies outside the word, the name is HLS's."""
    bits, letter = integer_bits + fraction_bits, "" if signed else "u"
    inside = integer_bits >= signed and fraction_bits >= 0
    usual = f"q{integer_bits}.{fraction_bits}" if inside else f"fixed<{bits},{integer_bits}>"
    return Format(
        name or letter + usual,
        bits=bits,
        precision=bits - signed,
        min_exponent=integer_bits - signed - 1,
        largest=2.0 ** (integer_bits - signed) - 2.0**-fraction_bits,
        beyond="saturate",
        signed_zero=False,
        fixed=True,
        least=None if signed else 0.0,
    )


FLOAT64 = ieee(11, 52, "float64")
EXACT = ieee(11, 52, "exact")  # rounds nothing: a table has no rule where it is the format
FLOAT32 = ieee(8, 23, "float32")
FLOAT16 = ieee(5, 10, "float16")
BFLOAT16 = ieee(8, 7, "bfloat16")
TF32 = replace(ieee(8, 10, "tf32"), bits=32)  # it lives in float32's words
INT32 = fixed_point(32, 0, "int32")

FORMATS = {
    format.name: format
    for format in (
        FLOAT64,
        FLOAT32,
        FLOAT16,
        BFLOAT16,
        Format("float8_e4m3fn", 8, 4, -6, 448.0, "nan"),
        ieee(5, 2, "float8_e5m2"),
        Format("float8_e4m3fnuz", 8, 4, -7, 240.0, "nan", signed_zero=False),
        Format("float8_e5m2fnuz", 8, 3, -15, 57344.0, "nan", signed_zero=False),
        Format("float6_e2m3fn", 6, 4, 0, 7.5, "saturate"),
        Format("float6_e3m2fn", 6, 3, -2, 28.0, "saturate"),
        Format("float4_e2m1fn", 4, 2, 0, 6.0, "saturate"),
    )
}

_ALIASES = {
    alias: name
    for name, aliases in {
        "float64": "fp64 f64 double",
        "float32": "fp32 f32 float single",
        "float16": "fp16 f16 half",
        "bfloat16": "bf16",
        "tf32": "tensorfloat32",
        "float8_e4m3fn": "e4m3fn fp8_e4m3 fp8_e4m3fn",
        "float8_e5m2": "fp8_e5m2",
        "float8_e4m3fnuz": "e4m3fnuz",
        "float8_e5m2fnuz": "e5m2fnuz",
        "float6_e2m3fn": "e2m3fn fp6_e2m3",
        "float6_e3m2fn": "e3m2fn fp6_e3m2",
        "float4_e2m1fn": "e2m1fn fp4_e2m1 fp4",
        "int8-dynamic": "int8_dynamic",
        "fp8-dynamic": "fp8_dynamic",
        "fp8-block": "fp8_block",
        "q1.7": "q7",
        "q1.15": "q15",
        "q1.31": "q31",
    }.items()
    for alias in aliases.split()
}


def canonical(name: str) -> str:
    """The spelling that reports use for a format or recipe."""
    name = name.strip().lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


def parse_format(text: str) -> Format:
    """A format without scales, by any of its names."""
    name = canonical(text)
    if name in FORMATS:
        return FORMATS[name]
    if name in (TF32.name, EXACT.name):
        return TF32 if name == TF32.name else EXACT
    if match := re.fullmatch(r"e(\d{1,4})m(\d{1,4})", name):
        exponent_bits, mantissa_bits = map(int, match.groups())
        if not (2 <= exponent_bits <= 11 and 1 <= mantissa_bits <= 52):
            raise UserError(f"'{text}' needs 2 to 11 exponent bits and 1 to 52 mantissa bits")
        return ieee(exponent_bits, mantissa_bits)
    if match := re.fullmatch(r"(u?)q(\d{1,4})\.(\d{1,4})", name):
        integer_bits, fraction_bits = map(int, match.groups()[1:])
        if integer_bits < (not match[1]) or not 2 <= integer_bits + fraction_bits <= 53:
            raise UserError(f"'{text}' needs an integer bit for any sign, and 2 to 53 bits in all")
        return fixed_point(integer_bits, fraction_bits, signed=not match[1])
    if match := re.fullmatch(r"(?:ap_)?(u?)fixed<(\d{1,4}),(-?\d{1,4})>", name.replace(" ", "")):
        bits, integer_bits = map(int, match.groups()[1:])
        if not (2 <= bits <= 53 and abs(integer_bits) <= 200):
            raise UserError(f"'{text}' needs 2 to 53 bits, and from -200 to 200 integer bits")
        return fixed_point(integer_bits, bits - integer_bits, signed=not match[1])
    if name.startswith(("ap_fixed<", "ap_ufixed<")):
        advice = "modes belong in the dtype, or in `rounding` and `overflow`"
        raise UserError(f"'{text}' is not a format such as ap_fixed<16,6>", hint=advice)
    from nnprec.numerics.scaled import SCALED_FORMATS  # which is built on this file

    if name in SCALED_FORMATS:
        raise UserError(f"'{text}' has scales, so only `weights` and `operands` can take it")
    hint = nearest(name, [*FORMATS, *SCALED_FORMATS, *_ALIASES, "tf32", "w4a16", "exact"])
    raise UserError(f"unknown format '{text}'", hint=hint or "`nnprec formats` lists them")
