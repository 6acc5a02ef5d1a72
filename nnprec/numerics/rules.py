"""How to round and in which order to add, as frozen values."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from nnprec.errors import UserError
from nnprec.numerics.formats import Format

Mode = Literal[
    "nearest_even",
    "nearest_up",
    "nearest_down",
    "nearest_zero",
    "nearest_away",
    "toward_zero",
    "up",
    "down",
    "stochastic",
]


@dataclass(frozen=True)
class Rounding:
    """A format, and what becomes of values between, above and below its own."""

    format: Format
    mode: Mode = "nearest_even"
    saturate: bool = False
    flush: bool = False
    wrap: bool = False  # as two's complement does. Only fixed point can.

    @property
    def directed(self) -> bool:
        return self.mode in ("toward_zero", "up", "down")

    @property
    def saturates(self) -> bool:
        return (self.saturate or self.format.beyond == "saturate") and not self.wrap


@dataclass(frozen=True)
class Order:
    """Terms are added one by one in runs, and then the runs in sequence or as a tree."""

    name: str
    run: int
    tree: bool = False


@dataclass(frozen=True)
class MatrixUnit:
    """How a GPU's matrix unit adds products of one kind. `unit_product.py` has the rule."""

    terms: int  # in a block
    fraction_bits: int  # that each term keeps below the block's largest power of two
    least_exponent: int  # of that power of two
    result: Rounding  # of each block's sum


@dataclass(frozen=True)
class Accumulator:
    """With a `unit`, that adds each run of terms, and `rounding` is of all that follows."""

    rounding: Rounding
    order: Order
    fused: bool = True
    bias_first: bool = False
    unit: MatrixUnit | None = None

    def rounded_to(self, rounding: Rounding) -> "Accumulator":
        """A unit keeps its digits, and takes the new range."""
        if not self.unit:
            return replace(self, rounding=rounding)
        own = self.unit.result
        result = replace(own, format=replace(rounding.format, precision=own.format.precision))
        return replace(self, rounding=rounding, unit=replace(self.unit, result=result))


@dataclass(frozen=True)
class KernelArithmetic:
    """Where a kernel does not compute in the usual way. A format may be the word `storage`."""

    numbers: str = ""  # the format of the layer's own constants
    steps: str = ""  # of each elementwise step
    sums: str = ""  # of the running sum in a reduction, but not in a dot product
    order: str = ""  # of those sums
    products: str = ""  # of a dot product's weights and operands
    bias_apart: bool = False  # a product is stored, and then another kernel adds the bias
    stored_every: int = 0  # terms of a product or a scatter are summed, and added to the result


def parse_order(text: str) -> Order:
    name = text.lower().replace(" ", "")
    if name == "sequential":
        return Order(name, run=2**62)
    if name == "pairwise":
        return Order(name, run=2, tree=True)
    if match := re.fullmatch(r"blocked:([1-9]\d{0,11})", name):
        return Order(name, run=int(match[1]))
    raise UserError(f"unknown order '{text}'", hint="use blocked:N, sequential or pairwise")
