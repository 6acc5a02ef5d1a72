"""The kinds of rounding that a step can suffer."""

from dataclasses import dataclass, replace

import numpy as np

from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format, ScaledFormat
from nnprec.numerics.rules import Accumulator, Rounding
from nnprec.numerics.scaling import block_scales, outer_scale


@dataclass(frozen=True)
class Round:
    """Rounds a cast's operand, or an elementwise step's exact result."""

    rounding: Rounding
    needs_pairs: bool = False  # rounding the float64 result might differ from rounding the true one
    extreme: float = 0.0  # a constant of this magnitude becomes the format's lowest or largest
    instead: float | None = None  # the value, whatever the operand


@dataclass(frozen=True, eq=False)
class Quantize:
    rounding: Rounding  # of the elements
    format: ScaledFormat
    scale: Array | float | None  # the tensor's, or each channel's. None: from the values in hand

    def tensor_scale(self, cast: Node, value: Array) -> Array:
        if self.scale is not None:
            return np.asarray(self.scale)
        return outer_scale(self.format, scale_peak(cast, value, is_by_channel(cast, self.format)))

    def scales(self, cast: Node, value: Array) -> Array:
        """Each element's: its block's scale, times its tensor's or its channel's."""
        axis = cast.attrs.get("axis", -1)
        return block_scales(value, self.format, axis, self.tensor_scale(cast, value))


@dataclass(frozen=True, eq=False)
class LookUp(Quantize):
    """Takes an activation's input to that of its table's entry. The scale is the table's step."""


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
        return bool(self.scaling and self.block and not self.scaling.format.block_scale)


@dataclass(frozen=True, eq=False)
class Accumulate:
    accumulator: Accumulator
    native: bool = False  # the CPU's own fused multiply-add does exactly this
    scales: tuple[Array | float, ...] = ()  # both operands', where integers are summed exactly
    channels: int = 1  # the terms are an image's, whose channels are added pixel by pixel
    operands: tuple[UnitOperand, ...] = ()  # both, where the accumulator is a matrix unit

    @property
    def rounding(self) -> Rounding:
        return self.accumulator.rounding


Rule = Round | Quantize | Accumulate


def with_rounding(rule: Rule, rounding: Rounding) -> Rule:
    if isinstance(rule, Accumulate):
        return Accumulate(rule.accumulator.rounded_to(rounding), operands=rule.operands)
    return replace(rule, rounding=rounding)


def scale_peak(cast: Node, value: Array, by_channel: bool) -> Array:
    """max |x| over each channel, or over the whole tensor. Each evaluation has its own."""
    axes = cast.attrs["axis"] if by_channel else tuple(range(-len(cast.shape), 0))
    return np.asarray(np.abs(value).max(axes, keepdims=True, initial=0), np.float64)


def is_by_channel(cast: Node, format: ScaledFormat) -> bool:
    return format.channel_scale and cast.role == Role.WEIGHTS
