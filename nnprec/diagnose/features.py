"""The finding for features of an output that keep far fewer digits than the output as a whole."""

from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.harm import APART, FLOOR
from nnprec.measure.features import WeakFeatures, weak_features
from nnprec.numerics.arrays import Array
from nnprec.results import Finding, Harm, OutputResult, Run


@dataclass(frozen=True)
class LostFeatures:
    output: int  # among the reference's
    against: Array  # the norm that each lost feature's error is held against, and else infinity
    finding: Finding


def lost_features_of(figures: RunFigures, run: Run, ordinary: float) -> list[LostFeatures]:
    """`ordinary` is the digits that one rounding leaves."""
    reference, outputs = figures.reference, figures.errors.outputs if figures.errors else []
    found = []
    for position, (output, stats) in enumerate(zip(run.outputs, outputs, strict=False)):
        sizes = figures.measurement.features[position]
        features = weak_features(reference, position, output, ordinary, stats.feature_errors, sizes)
        if features and (lost := _lost(features, position, output)):
            found.append(lost)
    return found


def _lost(features: WeakFeatures, position: int, output: OutputResult) -> LostFeatures | None:
    """Terms that cancel cost any feature a digit now and then. That alone is no finding."""
    kept, whole = features.digits, features.whole
    unusual = (kept < FLOOR) | (kept <= whole - 2 * APART) | (features.uncancelled <= whole - APART)
    lost, matters = features.apart & unusual, features.apart & unusual & features.used_alone
    if not lost.any():
        return None
    chosen = matters if matters.any() else lost
    worst, axis = features.worst(chosen)
    count = int(chosen[axis.part].sum())
    others = f", and {count - 1:,} more of the {axis.length:,} fall short too" if count > 1 else ""
    finding = Finding(
        code="feature_lost",
        severity="error" if matters.any() else "info",
        layer=output.name,
        message=f"{worst.name.capitalize()} keeps {worst.digits:.1f} digits, "
        f"while the output as a whole keeps {output.digits:.1f}{others}.",
        remedy="None is needed, unless something depends on these small values.",
        harm=Harm(part="feature", digits=worst.digits) if matters.any() else None,
    )
    return LostFeatures(position, np.where(matters, features.against, np.inf), finding)
