"""Finds the features of an output that keep far fewer digits than the output as a whole."""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.measure.features import DWARFED, FeatureAxis, feature_axes, unless_switched_off_by_axis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits_of
from nnprec.numerics.norms import norms
from nnprec.reference.model import ReferenceModel
from nnprec.reference.sizes import FEW_VALUES, SMALL
from nnprec.results import Finding, Harm, OutputResult, Run

_FEW_TO_AVERAGE = 8
# Of n sums that scatter about zero, the least is under c / n of its terms with a chance near c.
_CHANCE_AMONG_MANY, _CHANCE_AMONG_FEW = 0.1, 0.002


@dataclass(frozen=True)
class LostFeatures:
    output: int  # among the reference's
    against: Array  # the norm that each lost feature's error is held against, and else infinity
    finding: Finding


def lost_features(
    reference: ReferenceModel,
    output: int,
    result: OutputResult,
    ordinary: float,
    errors: Array,
    sizes: Array,
) -> LostFeatures | None:
    """`ordinary` is the digits that one rounding leaves, and `sizes` is as in `Sweep.features`."""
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
    # Terms that cancel cost any feature a digit now and then. Two, or all, are too many.
    uncancelled = digits_of(errors, np.maximum(terms, against), np.inf)
    lost = (kept <= whole - 1) & ((kept < 1) | (kept <= whole - 2) | (uncancelled <= whole - 1))
    # Values that scatter about zero fill the range up to their limit. A separate kind leaves a gap.
    lost[-1] &= own[-1] < SMALL * dwarfing[-1] and ones[-1] ** 2 > FEW_VALUES
    matters = lost.copy()
    if axes[-1].last and _is_direction(reference, output, axes[-1]):
        matters[axes[-1].part] = False
        matters[-1] &= reference.kind(reference.outputs[output]) == "logits"
    chosen = matters if matters.any() else lost
    if not chosen.any():
        return None
    worst = int(np.where(chosen, kept, np.inf)[: -1 if chosen[:-1].any() else None].argmin())
    axis = next((axis for axis in axes if worst < axis.part.stop), DWARFED)
    name = axis.name(worst - axis.part.start).capitalize()
    count = int(chosen[axis.part].sum())
    others = f", and {count - 1:,} more of the {axis.length:,} fall short too" * (count > 1)
    finding = Finding(
        code="feature_lost",
        severity="error" if matters.any() else "info",
        layer=result.name,
        message=f"{name} keeps {kept[worst]:.1f} digits, "
        f"while the output as a whole keeps {result.digits:.1f}{others}.",
        remedy="None is needed, unless something depends on these small values.",
        harm=Harm(part="feature", digits=float(kept[worst])) if matters.any() else None,
    )
    return LostFeatures(output, np.where(matters, against, np.inf), finding)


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


def lost_features_of(figures: RunFigures, run: Run, ordinary: float) -> list[LostFeatures]:
    reference, outputs = figures.reference, figures.errors.outputs if figures.errors else []
    each = enumerate(zip(run.outputs, outputs, figures.measurement.features, strict=False))
    lost = (
        lost_features(reference, position, output, ordinary, stats.feature_errors, sizes)
        for position, (output, stats, sizes) in each
    )
    return list(filter(None, lost))
