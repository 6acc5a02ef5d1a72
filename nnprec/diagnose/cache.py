"""Channels of the cached keys or values that are so large that a shared scale ruins the others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnprec.diagnose import wording
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.remedies.cache import wider_caches
from nnprec.diagnose.remedies.trials import tried
from nnprec.diagnose.severity import breaks, is_harmed
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.rounder import exact_inputs
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Node
from nnprec.harm import MOST, SMALL
from nnprec.measure.measurement import RunErrors
from nnprec.measure.vectors import Figure
from nnprec.numerics.arrays import Array
from nnprec.precision.rules import Quantize
from nnprec.results import Finding, Harm, Run, Severity

_MOST_CACHES, _MOST_EVALUATIONS = 4, 16  # that are looked at
_COSTLY = 2  # times the error that the other channels would have by themselves


def outlier_channels(
    figures: RunFigures, run: Run, loss: Harm | None, trials: bool
) -> Iterator[Finding]:
    """One finding, for the cache with the largest share among those that have any."""
    graph, variances = figures.reference.graph, figures.variances
    total, casts = sum(variances.values()), [x for x in caches(graph) if variances.get(x.index)]
    shares = {cast: variances[cast.index] / total for cast in casts}
    whole = sum(shares.values())
    if not whole >= SMALL:
        return
    scaled = [x for x in casts if isinstance(figures.simulation.table.rules[x.index], Quantize)]
    for cast, values in _written(figures, sorted(scaled, key=lambda x: -shares[x])[:_MOST_CACHES]):
        if found := _outliers(figures, cast, values):
            words = wording.outlier_channels(figures.simulation.table, found, shares[cast], whole)
            layer = graph.layers[cast.owner].name
            if whole < MOST:
                yield words.finding("outlier_channels", "info", layer)
                return
            severity: Severity = "error" if loss and breaks(run, loss) else "warning"
            finding = words.finding("outlier_channels", severity, layer, loss)
            yield _with_remedy(figures, finding, whole, trials)
            return


def _written(figures: RunFigures, casts: list[Node]) -> Iterator[tuple[Node, Array]]:
    """What the simulation writes to each, on the first samples."""
    reference, simulation = figures.reference, figures.simulation
    count = affordable(Allowance.WIDENING, reference.program.work, _MOST_EVALUATIONS, 1)
    feed = exact_inputs(reference.model.feed(range(min(count, reference.model.evaluations))))
    values = simulation.compute(feed, [cast.args[0] for cast in casts], simulation.seed)
    return ((cast, values[cast.args[0]].real.astype(float)) for cast in casts)


@np.errstate(all="ignore")
def _outliers(figures: RunFigures, cast: Node, values: Array) -> wording.Outliers | None:
    """In the head that they cost most. The cost is found by rounding the head without them."""
    tokens, width = cast.shape[-2:]
    heads = max(cast.size // (tokens * width * figures.reference.graph.rows), 1)
    values = np.nan_to_num(values, posinf=0.0, neginf=0.0)
    by_head = values.reshape(-1, heads, tokens, width)

    def sizes(x: Array) -> Array:
        return np.asarray(np.sqrt((x.reshape(by_head.shape) ** 2).mean((0, 2))))

    def errors_of_others(x: Array) -> Array:
        error = figures.simulation.simulator.round(cast, x) - x
        return np.asarray(np.linalg.norm(np.where(large, 0.0, sizes(error)), axis=1))

    own = sizes(values)
    median = np.median(own, 1, keepdims=True)
    large = is_harmed(own, median)
    without = np.where(large[:, None], 0.0, by_head).reshape(values.shape)
    actual, alone = errors_of_others(values), errors_of_others(without)
    head = int(np.where(actual > _COSTLY * alone, actual, 0.0).argmax())
    if not actual[head] > _COSTLY * alone[head] > 0:
        return None
    channels = sorted(np.flatnonzero(large[head]).tolist(), key=lambda x: -own[head, x])
    peak, ratio = np.abs(by_head[:, head, :, channels]).max(), own[head].max() / median[head, 0]
    return wording.Outliers(cast, head, channels, peak, ratio, actual[head] / alone[head])


def _with_remedy(figures: RunFigures, finding: Finding, share: float, trials: bool) -> Finding:
    """The mildest that is measured to remove half of what the cache is predicted to cost."""
    remedies = wider_caches(figures)
    if not (trials and figures.errors):
        return replace(finding, remedy=remedies[0].words if remedies else "")
    before = _loss(figures, figures.errors)
    for remedy in remedies:
        errors, trial = tried(figures, remedy)
        if (after := _loss(figures, errors)) <= before * (1 - share / 2):
            words = wording.with_wider_cache(remedy.words, after / before, _by_kl(figures))
            return replace(finding, remedy=words, trial=trial, blamed=[finding.layer])
    return replace(finding, remedy=wording.NO_CURE)


def _by_kl(figures: RunFigures) -> bool:
    points = figures.reference.points
    return len(points.logits) == len(points.outputs)


def _loss(figures: RunFigures, errors: RunErrors) -> float:
    """What the shares are of."""
    if _by_kl(figures):
        return sum(stats.mean(Figure.LOSS) for stats in errors.vectors.values())
    return float((figures.output_errors(errors) ** 2).sum())
