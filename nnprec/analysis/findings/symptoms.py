"""Findings that the figures alone show: a lost feature, and a prediction that missed."""

import numpy as np

from nnprec.analysis.digits import digits_of
from nnprec.analysis.measure.outputs import OutputTally
from nnprec.analysis.results import Finding, OutputResult, Run

_NARROW = 16  # features; in wider outputs, such as embeddings, tiny ones are normal
_FEW = 8
_TINY = 1e-3
_GAP = 0.15
_LINEAR = 1.0  # digits under which no first-order prediction is expected to hold


def lost_feature(output: OutputResult, tally: OutputTally) -> Finding | None:
    if output.digits is None or output.nonfinite_samples:
        return None
    kept = digits_of(tally.feature_errors, tally.feature_references, np.inf)
    lost = (kept < 1) & (kept <= output.digits - 1)
    if not lost.any():
        return None
    worst, count = int(kept.argmin()), int(lost.sum())
    matters = len(kept) <= _NARROW and not tally.probabilities
    # Among a few samples, a feature of ordinary size may just happen to be near zero.
    sizes = tally.feature_references
    by_chance = tally.groups.samples < _FEW and sizes[lost].min() > _TINY * sizes.max()
    others = f", as do {count - 1} more of its {len(kept)} features" if count > 1 else ""
    return Finding(
        code="feature_lost",
        severity=("warning" if by_chance else "error") if matters else "info",
        layer=output.name,
        message=f"Feature {worst} keeps under a digit ({kept[worst]:.1f}){others}, "
        f"while the output as a whole keeps {output.digits:.1f}.",
        remedy="Bring the features to like sizes, or keep the last layers in a wider format."
        if matters
        else "None is needed, unless something depends on these small values.",
    )


def mismatch(run: Run) -> Finding | None:
    missed = [
        (layer, layer.digits, layer.predicted_digits)
        for layer in run.layers
        if layer.digits is not None
        and layer.predicted_digits is not None
        and abs(layer.digits - layer.predicted_digits) > _GAP
        and max(layer.digits, layer.predicted_digits) >= _LINEAR
    ]
    if not missed:
        return None
    first, measured, predicted = missed[0]
    later = f"; {len(missed) - 1} later layers differ too" if len(missed) > 2 else ""
    overrated = (run.output.predicted_digits or 0) - (run.output.digits or 0) > 0.5
    return Finding(
        code="model_mismatch",
        severity="warning" if overrated else "info",
        layer=first.name,
        message=f"{predicted:.2f} digits were predicted and {measured:.2f} measured{later}.",
        remedy="Go by the measurement. The prediction is an average to first order: it misses "
        "when a few values carry the error, or when errors are large.",
    )
