"""Which features of an output stand out, by keeping a digit fewer than the output as a whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.measure.features import DWARFED, FeatureAxis, feature_axes, unless_switched_off_by_axis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of
from nnprec.numerics.norms import norms
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import FEW_VALUES, SMALL
from nnprec.results import LayerResult, LostFeature

_FEW_TO_AVERAGE = 8
# Of n sums that scatter about zero, the least is under c / n of its terms with a chance near c.
_CHANCE_AMONG_MANY, _CHANCE_AMONG_FEW = 0.1, 0.002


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
    sizes: Array,
) -> WeakFeatures | None:
    """`ordinary` is the digits of one rounding, and `sizes` is as in `Measurement.features`."""
    node = reference.graph.nodes[reference.outputs[output].nodes[0]]
    axes = feature_axes(node, reference.graph.rows)
    if not axes or result.digits is None or result.nonfinite_samples:
        return None
    (own, _, terms, dwarfing, ones), against = sizes, unless_switched_off_by_axis(axes, sizes)
    values = node.size * reference.model.samples.count / reference.graph.rows
    for axis in axes:
        part = axis.part
        typical = norms(own[part])[0] / math.sqrt(axis.length)
        chance = _small_by_chance(own[part], terms[part], values / axis.length)
        raised = np.maximum(against[part], np.minimum(terms[part], typical))
        against[part] = np.where(chance, raised, against[part])
    kept, whole = digits_of(errors, against, np.inf), min(result.digits, ordinary)
    apart, used_alone = kept <= whole - 1, np.ones(len(kept), bool)
    # Values that scatter about zero fill the range up to their limit. A separate kind leaves a gap.
    apart[-1] &= own[-1] < SMALL * dwarfing[-1] and ones[-1] ** 2 > FEW_VALUES
    if axes[-1].last and _is_direction(reference, output, axes[-1]):
        used_alone[axes[-1].part] = False
        used_alone[-1] = reference.kind(reference.outputs[output]) == "logits"
    uncancelled = digits_of(errors, np.maximum(terms, against), np.inf)
    return WeakFeatures(axes, whole, against, kept, uncancelled, apart, used_alone)


def _small_by_chance(own: Array, terms: Array, values: float) -> Array:
    """Features scatter about zero if each has few values, or hardly varies between samples."""
    with np.errstate(all="ignore"):
        parts = np.nan_to_num(own / terms, nan=1.0)
    if values < _FEW_TO_AVERAGE:
        return np.asarray(parts > _CHANCE_AMONG_FEW / len(own))
    low, median = np.quantile(parts, [0.1, 0.5])
    scattered = len(own) > FEW_VALUES and low < median / 2
    return np.asarray(scattered & (parts > _CHANCE_AMONG_MANY / len(own)))


def _is_direction(reference: ReferenceModel, output: int, axis: FeatureAxis) -> bool:
    """Embeddings and logits are used as whole vectors, and trained ones do have dead features."""
    wide_norm = axis.length > FEW_VALUES and reference.sizes[output].normalised
    return wide_norm or reference.kind(reference.outputs[output]) != "values"
