"""The kinds of rounding that a step can suffer, and those that a value has been through."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nnprec.graph.nodes import LazyArray, Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format, ieee
from nnprec.numerics.rules import Accumulator, Rounding
from nnprec.numerics.scaled import E8M0, TENSOR, ScaledFormat
from nnprec.numerics.scaling import (
    Scales,
    Tile,
    given_scales,
    group_peaks,
    group_scales,
    outer_scale,
)

_INFINITIES = Rounding(ieee(2, 1))  # the least format that has them

# The roundings that a value's elements are known to come from, or None if they may be anything.
# Knowing them spares casts that would change nothing.
RoundedBy = frozenset[Rounding] | None


@dataclass(frozen=True)
class Round:
    """Rounds a cast's operand, or an elementwise step's exact result."""

    rounding: Rounding
    needs_pairs: bool = False  # rounding the float64 result might differ from rounding the true one
    extreme: float = 0.0  # a constant of this magnitude becomes the format's lowest or largest
    instead: float | None = None  # the value, whatever the operand
    stepwise: int = 0  # where values overlap, it rounds runs of so many terms, and each total


@dataclass(frozen=True, eq=False)
class Quantize:
    rounding: Rounding  # of the elements
    format: ScaledFormat
    scale: Array | float | None  # the tensor's, or each channel's. None: from the values in hand
    zero: Array | float = 0.0  # the zero point that goes with a static scale

    @property
    def is_fixed(self) -> bool:
        """Whether no scale follows the values, which may therefore be clipped."""
        return self.scale is not None and not self.format.tensor_scale

    def grouped(self, cast: Node, value: Array) -> Scales:
        format, tile = self.format, tile_of(cast, self.format)
        if self.is_fixed:
            return given_scales(format, tile, np.asarray(self.scale), np.asarray(self.zero))
        outer = self.scale
        if format.tensor_scale and outer is None:
            outer = outer_scale(format, _of_tensor(cast, np.abs(value)))

        def peaks(part: Array) -> Array:
            found = group_peaks(part, tile, format.signed_scale)
            return _of_tensor(cast, found) if format.group == TENSOR else found

        peak = peaks(np.maximum(value, 0) if format.zero_point else value)
        low = -peaks(np.minimum(value, 0)) if format.zero_point else np.zeros(())
        return group_scales(format, tile, peak, low, 1.0 if outer is None else outer)

    def scales(self, cast: Node, value: Array) -> Array:
        """Each element's: its group's scale, times any of the tensor's."""
        found = self.grouped(cast, value)
        return found.spread(found.step, value)


@dataclass(frozen=True, eq=False)
class LookUp(Quantize):
    """Takes an activation's input to that of its table's entry. The scale is the table's step."""


@dataclass(frozen=True, eq=False)
class Shifted(Quantize):
    """Fixed point with a binary point for each feature. The scales are powers of two."""

    cancel: bool = True  # the input's and its weights' do, in each product

    @property
    def powers(self) -> Array:
        return np.asarray(self.scale)


@dataclass(frozen=True, eq=False)
class UnitOperand:
    """One operand of a product, as a GPU's matrix unit takes it."""

    format: Format  # of the elements
    scaling: Quantize | None = None
    cast: Node | None = None  # for which `scaling` gives the scales

    @property
    def block(self) -> int:
        """The terms of a sum that share a scale, or 0 if all of them do."""
        return self.scaling.format.block if self.scaling else 0

    @property
    def scaled_inside(self) -> bool:
        """Whether its scales are MX's, which the unit adds to the exponents."""
        return bool(self.scaling and self.block == 32 and self.scaling.format.scale == E8M0)


@dataclass(frozen=True, eq=False)
class Accumulate:
    accumulator: Accumulator
    native: bool = False  # the CPU's own fused multiply-add does exactly this
    scales: tuple[Array | float, ...] = ()  # both operands', where integers are summed exactly
    channels: int = 1  # the terms are an image's, whose channels are added pixel by pixel
    operands: tuple[UnitOperand, ...] = ()  # both, where the accumulator is a matrix unit
    before_bias: Rounding | None = None  # of the product, where another kernel adds the bias
    stored_every: tuple[int, Rounding] | None = None  # so many terms, the total is rounded so

    @property
    def rounding(self) -> Rounding:
        return self.accumulator.rounding


Rule = Round | Quantize | Accumulate


def with_rounding(rule: Rule, rounding: Rounding) -> Rule:
    if isinstance(rule, Accumulate):
        accumulator = rule.accumulator.rounded_to(rounding)
        return replace(rule, accumulator=accumulator, native=False, scales=(), channels=1)
    return replace(rule, rounding=rounding)


def tile_of(cast: Node, format: ScaledFormat) -> Tile:
    """The group's extent along the last two axes, of which the cast says which is summed."""
    group = format.group if cast.attrs.get("axis", -1) == -1 else format.group[::-1]
    lengths = (1, 1, *cast.shape)[-2:]
    height, width = (size or max(n, 1) for size, n in zip(group, lengths, strict=True))
    return height, width


def _of_tensor(cast: Node, sizes: Array) -> Array:
    """The largest. Each evaluation has its own."""
    axes = tuple(range(-min(len(cast.shape), sizes.ndim), 0))
    return np.asarray(sizes.max(axes, keepdims=True, initial=0), np.float64)


def rounded_by(node: Node, rule: Rule | None, operands: list[RoundedBy]) -> RoundedBy:
    if node.op == "constant" and (format := node.attrs.get("format")) and node.size > 1:
        return frozenset({Rounding(format)})
    if node.op == "constant":
        return _of_constant(node.attrs["value"])
    if node.integer or node.op in ("input", "noise"):
        return frozenset({Rounding(FLOAT64)}) if node.integer else None
    if isinstance(rule, Quantize):
        return frozenset({Rounding(FLOAT64 if isinstance(rule, Shifted) else FLOAT32)})
    if isinstance(rule, Accumulate) and rule.scales:
        return frozenset({Rounding(FLOAT64)})
    if rule:
        return frozenset({rule.rounding})
    known = [sources for sources in operands if sources is not None]
    if len(known) < len(operands):
        return None
    sources = frozenset().union(*known)
    if node.kind in (Kind.SIGN, Kind.STAIRCASE) and not all(_is_roomy(x.format) for x in sources):
        return frozenset({Rounding(FLOAT64)})
    return sources


def _of_constant(value: object) -> RoundedBy:
    if not isinstance(value, np.ndarray | LazyArray) or value.dtype.kind == "c":
        return None
    fillers = 0, math.inf, -math.inf  # of padding and masks
    if isinstance(value, np.ndarray) and value.size == 1 and value.item() in fillers:
        return frozenset({_INFINITIES} if value.any() else ())
    return frozenset({Rounding(FLOAT32 if value.dtype == np.float32 else FLOAT64)})


def _is_roomy(format: Format) -> bool:
    """Fixed point does not hold -(-128), nor float6_e2m3fn rint(7.5), nor fnuz -(0)."""
    return format.signed_zero and format.largest.is_integer()


def fits(sources: RoundedBy, format: Format) -> bool:
    return sources is not None and all(format.holds(source.format) for source in sources)


def changes_nothing(rounding: Rounding, sources: RoundedBy) -> bool:
    if sources is not None and sources <= {rounding}:
        return True
    keeps_extremes = rounding.format.beyond == "infinity" and not rounding.saturate
    return keeps_extremes and not rounding.flush and fits(sources, rounding.format)
