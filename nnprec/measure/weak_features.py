"""Which features of an output stand out, by keeping a digit fewer than the output as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.harm import APART, SMALL
from nnprec.measure.features import DWARFED, FeatureAxis, feature_axes
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import FEW_VALUES
from nnprec.reference.yardstick import FeatureSizes
from nnprec.results import LayerResult, LostFeature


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
        named = np.where(among, self.digits, np.inf)[: -1 if among[:-1].any() else None]
        worst = int(named.argmin())
        axis = next((axis for axis in self.axes if worst < axis.part.stop), DWARFED)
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
    node = reference.graph.nodes[reference.points.outputs[output].nodes[0]]
    axes = feature_axes(node, reference.graph.rows)
    if not axes or result.digits is None or result.nonfinite_samples:
        return None
    values = reference.points.outputs[output].values
    against = sizes.against_allowing_for_chance([axis.part for axis in axes], values)
    kept, whole = digits_of(errors, against, np.inf), min(result.digits, ordinary)
    apart, used_alone = kept <= whole - APART, np.ones(len(kept), bool)
    # Values that scatter about zero fill the range up to their limit. A separate kind leaves a gap.
    apart[-1] &= sizes.own[-1] < SMALL * sizes.dwarfing[-1] and sizes.dwarfed[-1] ** 2 > FEW_VALUES
    if axes[-1].last and _is_direction(reference, output, axes[-1]):
        used_alone[axes[-1].part] = False
        used_alone[-1] = reference.points.outputs[output].kind == "logits"
    uncancelled = digits_of(errors, np.maximum(sizes.terms, against), np.inf)
    return WeakFeatures(axes, whole, against, kept, uncancelled, apart, used_alone)


def _is_direction(reference: ReferenceModel, output: int, axis: FeatureAxis) -> bool:
    """Embeddings and logits are used as whole vectors, and trained ones do have dead features."""
    wide_norm = axis.length > FEW_VALUES and reference.sizes[output].normalised
    return wide_norm or reference.points.outputs[output].kind != "values"
