"""Looks for the layers to blame and a remedy, and holds the remedy to all the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.diagnose.ablation import Ablation, Blame
from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.experiment import Cause
from nnprec.diagnose.features import LostFeatures
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.remedies import Remedy, choose_remedy
from nnprec.diagnose.variations import able_to_judge, varied
from nnprec.measure.measurement import RunErrors, measure
from nnprec.measure.vectors import Figure
from nnprec.numerics.digits import digits, relative_error
from nnprec.numerics.formats import Format
from nnprec.reference.model import ReferenceModel
from nnprec.results import Trial

_ROUNDS = 3  # a cure for some samples may leave others that fail elsewhere
_STILL_HARMED = 30  # times the usual error
_HELPED = 2  # times less error


@dataclass(frozen=True)
class Cure:
    blame: Blame
    remedy: Remedy
    trial: Trial | None = None


def find_cure(
    figures: RunFigures, causes: Sequence[Cause], features: Sequence[LostFeatures], trials: bool
) -> Cure | None:
    """Without `trials` or a measurement, it has been tried on the worst samples only."""
    reference, simulation, before = figures.reference, figures.simulation, figures.errors
    unit, rows, cure = figures.simulation.unit_error, reference.graph.rows, None
    ordinary = min((cause.ordinary for cause in causes), default=0.0)
    ordinary *= ordinary < 1
    evaluations = figures.worst_evaluations([cause.sample for cause in causes])
    for _ in range(_ROUNDS):
        reference.executor.announce("Widening layers")
        excerpt = Excerpt(figures, evaluations)
        ablation = Ablation(simulation, excerpt, features, unit, ordinary)
        if not (blame := ablation.blame()):
            break
        remedy = choose_remedy(figures, ablation, blame, [c.hazard for c in causes])
        excerpt.trace.close()
        if not (trials and before):
            return Cure(blame, remedy)
        (after, trial), first = tried(figures, remedy, blame.wider), len(reference.points.layers)
        if _helps(reference, before, after, features, unit):
            cure = Cure(blame, remedy, trial)
        errors, samples = (x[first:, 0] for x in after.stats.worst_samples)
        worst = int(samples[errors.argmax()]) // rows
        if errors.max() < min(_STILL_HARMED * max(unit, ordinary), 0.5) or worst in evaluations:
            break
        evaluations.append(worst)
    return cure


def tried(figures: RunFigures, remedy: Remedy, wider: Format) -> tuple[RunErrors, Trial]:
    """On all the samples."""
    reference = figures.reference
    remedied = varied(reference, remedy.applied(figures.simulation.table.precision))
    judge = able_to_judge(reference, wider)
    (after,) = measure(judge, [remedied], "Trying a remedy").runs
    error = after.stats.relative_errors()[len(reference.points.layers) :].max()
    kept = digits(error, 1.0, judge.arithmetic.digits)
    return after, Trial(settings=tuple(map(str, remedy.settings)), digits=kept)


def _helps(
    reference: ReferenceModel,
    before: RunErrors,
    after: RunErrors,
    features: Sequence[LostFeatures],
    unit: float,
) -> bool:
    """Some part's error is halved, and the outputs' is neither ruinous nor doubled."""

    def errors(run: RunErrors) -> list[float]:
        stats, first = run.stats, len(reference.points.layers)
        found = [stats.relative_errors()[first:].max(), stats.worst_samples[0][first:, 0].max()]
        found += [
            relative_error(run.outputs[x.output].feature_errors, x.against).max() for x in features
        ]
        found += [math.sqrt(2 * x.mean(Figure.LOSS)) for x in run.vectors.values()]
        labels = zip(reference.points.integer_outputs, run.labels, strict=True)
        found += [stats.harm(point.tensor in reference.model.levels) for point, stats in labels]
        return [min(error, 1.0) for error in found]

    then, now = errors(before), errors(after)
    better = any(_HELPED * new < old for old, new in zip(then, now, strict=True))
    return better and now[0] < min(_HELPED * then[0] + unit, 1)
