"""Says where a run's error arises."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnprec.diagnose.cure import Cure
from nnprec.diagnose.experiment import Cause
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import RANGE_CODES
from nnprec.harm import is_broken
from nnprec.measure.vectors import Figure
from nnprec.predict.shares import shares, with_measured
from nnprec.results import Run, SourceShare


def sources_of(
    figures: RunFigures, run: Run, causes: Sequence[Cause], cure: Cure | None
) -> list[SourceShare]:
    """To first order where that holds, and otherwise as the experiments found."""
    graph, variances = figures.reference.graph, figures.variances
    grave = [cause.hazard for cause in causes if cause.severity == "error"]
    if ranged := [hazard for hazard in grave if hazard.code in RANGE_CODES]:
        share = _beyond_first_order(figures, sum(variances.values()))
        return shares(graph, variances, (ranged[0].node.index, share))
    linear = shares(graph, variances)
    hazards = (cause.hazard for cause in causes)
    nonlinear = any(x.is_stall or x.code in ("decision_flip", "amplification") for x in hazards)
    if cure and (nonlinear or not linear or is_broken(run.output.digits)):
        measured: Counter[str] = Counter()
        for layer in (x for x in graph.layers if x.name in cure.blame.shares):
            measured.update({layer.part_of or layer.name: cure.blame.shares[layer.name]})
        return with_measured(linear, measured)
    return linear


def _beyond_first_order(figures: RunFigures, linear: float) -> float:
    """The part of the measured error that the first-order sum does not account for."""
    reference, total = figures.reference, math.inf
    if figures.errors:
        errors = figures.errors.stats.error[len(reference.points.layers) :]
        with np.errstate(over="ignore"):
            relative = errors / reference.pilot.output_scales
            variances = (relative**2).sum(1) / reference.model.samples.count
        for position in reference.points.logits:  # on the scale of `kl_norms`
            point = reference.points.outputs[position]
            divergence = figures.errors.vectors[position].mean(Figure.LOSS)
            values, scale = point.size / reference.graph.rows, reference.pilot.scale(point)
            variances[position] = 2 * divergence * values / scale / scale
        total = float(variances.sum())
    return max(1 - linear / total, 0.0) if 0 < total < math.inf else 1.0
