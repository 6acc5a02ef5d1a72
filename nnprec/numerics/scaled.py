"""Formats whose values share a scale, as rows of data. Loads neither NumPy nor numba."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from nnprec.numerics.formats import FLOAT16, FLOAT32, FORMATS, Format, fixed_point

ScaleRounding = Literal["floor", "up"]

E8M0 = Format("e8m0", 8, 1, -127, 2.0**127, "nan")  # a power of two, as the MX formats' scale is
# Its values are `NF4_LEVELS`. These numbers only say how fine it is, and where it ends.
NF4 = replace(fixed_point(1, 3, "nf4"), largest=1.0, least=-1.0)
NF4_LEVELS = (  # quantiles of the normal distribution, in float32
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Group(NamedTuple):
    """The values that share a scale. 0 stands for all that there are."""

    rows: int  # output channels of weights, or tokens of other operands
    terms: int  # along the summed axis


TENSOR, ROW = Group(0, 0), Group(1, 0)


@dataclass(frozen=True)
class ScaledFormat:
    """A value is (element - zero point) x scale, where a group of values shares the last two."""

    name: str
    element: Format
    group: Group = TENSOR
    scale: Format = FLOAT32
    scale_rounding: ScaleRounding = "floor"  # of an `E8M0` scale. Others go to the nearest.
    tensor_scale: bool = False  # the groups' scales share a float32 scale of their own
    static: bool = False  # the outermost scale is calibrated, not taken from the values in hand
    zero_point: bool = False
    full_range: bool = False  # the largest magnitude becomes 127.5, say, rather than 127
    signed_scale: bool = False  # it becomes the lowest element, whatever its sign
    # The rest decides only ties and tiny groups, as the library that defines the format does.
    least_scale: float = 0.0
    # x / scale or x (1 / scale) in float32. ggml takes the latter before it rounds the scale.
    quotient: Literal["exact", "divide", "reciprocal", "ggml"] = "divide"
    ties: Literal["nearest_even", "nearest_away", "nearest_up"] = "nearest_even"

    @property
    def digits(self) -> float:
        return self.element.digits

    @property
    def levels(self) -> tuple[float, ...]:
        """The elements, where they are a codebook."""
        return NF4_LEVELS if self.element == NF4 else ()

    @property
    def block(self) -> int:
        """How many terms of a sum share a scale, or 0 if they all do."""
        return self.group.terms

    @property
    def reach(self) -> float:
        """The element that stands for a group's peak or, with a zero point, for its span."""
        lowest, largest = self.element.lowest, self.element.largest
        if self.zero_point:
            return largest - lowest
        if self.signed_scale:
            return lowest
        return (largest - lowest) / 2 if self.full_range else largest

    @property
    def bits(self) -> float:
        """Of a value in a large matrix, with its part of the scales."""
        shared = math.prod(self.group)
        return self.element.bits + (self._group_bits / shared if shared else 0)

    def scale_bits(self, matrices: int, rows: int, terms: int) -> int:
        """Of all the scales and zero points in a stack of matrices. A short group has its own."""
        counts = (
            -(-n // size) if size else 1 for n, size in zip((rows, terms), self.group, strict=True)
        )
        groups = 1 if self.group == TENSOR else matrices * math.prod(counts)
        return groups * self._group_bits + FLOAT32.bits * self.tensor_scale

    @property
    def _group_bits(self) -> int:
        return self.scale.bits + self.element.bits * self.zero_point


def integers(bits: int, signed: bool = True) -> Format:
    return fixed_point(bits, 0, signed=signed)


_E4M3, _E2M3, _E2M1 = (FORMATS[x] for x in ("float8_e4m3fn", "float6_e2m3fn", "float4_e2m1fn"))
_INT8, _INT4, _OF_32 = integers(8), integers(4), Group(1, 32)

SCALED_FORMATS = {
    format.name: format
    for format in (
        ScaledFormat("fp8", _E4M3, static=True),
        ScaledFormat("fp8-dynamic", _E4M3, ROW),
        ScaledFormat("fp8-block", _E4M3, Group(128, 128)),
        ScaledFormat("mxfp8", _E4M3, _OF_32, E8M0, "up"),
        ScaledFormat("mxfp6", _E2M3, _OF_32, E8M0),
        ScaledFormat("mxfp4", _E2M1, _OF_32, E8M0),
        ScaledFormat(
            "nvfp4",
            _E2M1,
            Group(1, 16),
            _E4M3,
            tensor_scale=True,
            static=True,
            least_scale=_E4M3.smallest_normal,
            quotient="reciprocal",
        ),
        ScaledFormat("int8", _INT8, ROW, static=True, quotient="reciprocal"),
        ScaledFormat(
            "int8-dynamic", _INT8, ROW, full_range=True, least_scale=2**-23, quotient="reciprocal"
        ),
        ScaledFormat("int4", _INT4, Group(1, 128), FLOAT16, quotient="reciprocal"),
        ScaledFormat("nf4", NF4, Group(1, 64), quotient="reciprocal"),
        ScaledFormat("q8_0", _INT8, _OF_32, FLOAT16, quotient="ggml", ties="nearest_away"),
        ScaledFormat(
            "q4_0", _INT4, _OF_32, FLOAT16, signed_scale=True, quotient="ggml", ties="nearest_up"
        ),
    )
}
# Where operands that vary are grouped otherwise than weights.
OPERAND_GROUPS = {"int8": TENSOR, "fp8-block": Group(1, 128)}
