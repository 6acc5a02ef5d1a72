"""The features of an output, and which of them keep a digit fewer than the output as a whole.

A feature is one position on any axis but the batch's: a column, a channel, a pixel's row. Huge
values, such as a mask's, may also move from sample to sample. So the values that are dwarfed by
others in their own sample count as one more feature, which comes last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.harm import APART, SMALL
from nnprec.numerics.arrays import Array, spread
from nnprec.numerics.digits import digits_of
from nnprec.numerics.norms import axis_norms, norms
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import FEW_VALUES
from nnprec.reference.yardstick import FeatureSizes
from nnprec.results import LayerResult, LostFeature


@dataclass(frozen=True)
class FeatureAxis:
    axis: int | None  # None for the dwarfed values
    length: int
    last: bool
    part: slice  # of an array with a figure for every feature, axis after axis

    def name(self, position: int) -> str:
        if self.axis is None:
            return "the part that far larger values dwarf"
        return f"feature {position}" if self.last else f"position {position} of axis {self.axis}"


def feature_axes(node: Node, rows: int) -> list[FeatureAxis]:
    """Those that have several positions, less a leading one for the batch. A gradient has none."""
    axes, stop = [], 0
    for axis, length in enumerate(() if node.is_gradient else node.shape):
        if length > 1 and (axis, length) != (0, rows):
            last = axis == len(node.shape) - 1
            axes.append(FeatureAxis(axis, length, last, slice(stop, stop + length)))
            stop += length
    return axes


_DWARFED = FeatureAxis(None, 1, False, slice(-1, None))


def feature_norms(truth: JudgedValues, values: Array, rows: int, count: int) -> Array:
    """Over the first `count` samples, since any others only fill a fixed batch size.

    A tile's are those of its whole output, with 0 at the other positions.
    """
    node = truth.node
    if node.is_gradient:
        return np.zeros(1)
    if count < truth.samples and truth.order is not None and not node.constant:
        filling = truth.by_sample(np.arange(values.size).reshape(values.shape))[count:]
        values = values.copy()
        values.flat[filling] = 0.0
    by_axis, dwarfed = axis_norms(values, spread(truth.dwarfed, values.shape))
    found = []
    for each in feature_axes(truth.whole, rows):
        assert each.axis is not None
        axis, placed = each.axis - len(node.shape), np.zeros(each.length)
        placed[truth.tile.rows if truth.tile and axis == -2 else ...] = by_axis[axis]
        found.append(placed)
    return np.concatenate([*found, [dwarfed]])


def feature_sizes(
    truth: JudgedValues, sizes: Sequence[Array], rows: int, count: int
) -> FeatureSizes:
    """Of the reference, given its two `Sizes`."""
    own, unswitched, terms = (
        feature_norms(truth, x, rows, count) for x in (truth.live_reference, *sizes)
    )
    counts = np.count_nonzero(truth.by_sample(truth.dwarfed), 1)
    limits = np.repeat(truth.dwarfing, len(counts) // len(truth.dwarfing))
    roots = np.sqrt(counts[:count])
    return FeatureSizes(own, unswitched, terms, norms(roots * limits[:count]), norms(roots))


@dataclass(frozen=True)
class WeakFeatures:
    """Arrays are by feature, axis after axis, and end with the dwarfed values."""

    axes: Sequence[FeatureAxis]
    whole: float  # the output's digits, and at most those of one rounding
    against: Array  # the norm that each one's error is held against
    digits: Array
    uncancelled: Array  # its digits if its terms did not cancel
    apart: Array  # it stands out
    used_alone: Array  # and not only as a part of a whole vector

    def worst(self, among: Array) -> tuple[LostFeature, FeatureAxis]:
        """One on an axis, if any is: that says more than "the dwarfed values"."""
        digits = np.where(among, self.digits, np.inf)
        worst = int((digits[:-1] if among[:-1].any() else digits).argmin())
        axis = next((axis for axis in self.axes if worst < axis.part.stop), _DWARFED)
        name = axis.name(worst - axis.part.start)
        return LostFeature(name=name, digits=float(self.digits[worst])), axis

    def lost(self) -> LostFeature | None:
        """The one that keeps the fewest digits, of those that stand out and matter."""
        among = self.apart & self.used_alone
        least = among & (self.digits == self.digits[among].min(initial=np.inf))
        return self.worst(least)[0] if among.any() else None


def weak_features(
    reference: ReferenceModel,
    output: int,
    result: LayerResult,
    ordinary: float,
    errors: Array,
    sizes: FeatureSizes,
) -> WeakFeatures | None:
    """`ordinary` is the digits of one rounding."""
    point = reference.points.outputs[output]
    axes = feature_axes(reference.graph.nodes[point.node], reference.graph.rows)
    if not axes or result.digits is None or result.nonfinite_samples:
        return None
    against = sizes.against_allowing_for_chance([axis.part for axis in axes], point.values)
    kept, whole = digits_of(errors, against, np.inf), min(result.digits, ordinary)
    apart, used_alone = kept <= whole - APART, np.ones(len(kept), bool)
    # Values that scatter about zero fill the range up to their limit. A separate kind leaves a gap.
    apart[-1] &= sizes.own[-1] < SMALL * sizes.dwarfing[-1] and sizes.dwarfed[-1] ** 2 > FEW_VALUES
    if axes[-1].last and _is_direction(reference, output, axes[-1]):
        used_alone[axes[-1].part] = False
        used_alone[-1] = point.kind == "logits"
    uncancelled = digits_of(errors, np.maximum(sizes.terms, against), np.inf)
    return WeakFeatures(axes, whole, against, kept, uncancelled, apart, used_alone)


def _is_direction(reference: ReferenceModel, output: int, axis: FeatureAxis) -> bool:
    """Embeddings and logits are used as whole vectors, and trained ones do have dead features."""
    wide_norm = axis.length > FEW_VALUES and reference.sizes[output].normalised
    return wide_norm or reference.points.outputs[output].kind != "values"
