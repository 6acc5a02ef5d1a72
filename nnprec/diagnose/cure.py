"""Looks for the layers to blame and a remedy, and holds the remedy to all the samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.diagnose.ablation import ABLATION_WORK, Ablation, Blame
from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.experiment import Cause
from nnprec.diagnose.features import LostFeatures
from nnprec.diagnose.remedies import Remedy, choose_remedy
from nnprec.diagnose.variations import Variations
from nnprec.engine.progress import Progress, silent
from nnprec.measure.batches import Reading, sweep
from nnprec.numerics.digits import digits_of, relative_error
from nnprec.numerics.formats import Format
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64
from nnprec.reference.model import ReferenceModel
from nnprec.results import Trial

_ROUNDS = 3  # a cure for some samples may leave others that fail elsewhere
_MOST_EVALUATIONS = 256
_STILL_HARMED = 30  # times the usual error
_HELPED = 2  # times less error


@dataclass(frozen=True)
class Cure:
    blame: Blame
    remedy: Remedy
    trial: Trial | None = None


def find_cure(
    subject: ReferenceModel,
    reading: Reading,
    causes: Sequence[Cause],
    features: Sequence[LostFeatures],
    progress: Progress | None,
    trials: bool,
) -> Cure | None:
    """Without `trials`, it has been tried on the worst samples only."""
    simulation, rows, cure = reading.simulation, subject.graph.rows, None
    variations, unit = Variations(subject.model, simulation), simulation.unit_error
    ordinary = min((cause.ordinary for cause in causes), default=0.0)
    ordinary *= ordinary < 1
    evaluations = _worst_evaluations(subject, reading, [cause.sample for cause in causes])
    for _ in range(_ROUNDS):
        (progress or silent)("Widening layers", 0, 1)
        excerpt = Excerpt(subject, reading.tally.yardstick, sorted(evaluations))
        ablation = Ablation(simulation, variations, excerpt, features, unit, ordinary)
        if not (blame := ablation.blame()):
            break
        remedy = choose_remedy(simulation.table, ablation, blame, [c.hazard for c in causes])
        if not trials:
            return Cure(blame, remedy)
        remedied = variations.simulation(remedy.applied(simulation.table.precision))
        judge = _able_to_judge(subject, blame.wider)
        found = sweep(judge, [remedied], predict=False, progress=progress, stage="Trying a remedy")
        (after,), first = found.readings, len(subject.layers)
        if _helps(subject, reading, after, features):
            error, cap = (
                after.tally.relative_errors()[first:].max(),
                judge.reference.arithmetic.digits,
            )
            settings = tuple(map(str, remedy.settings))
            cure = Cure(
                blame, remedy, Trial(settings=settings, digits=float(digits_of(error, 1.0, cap)))
            )
        errors, samples = (x[first:, 0] for x in after.tally.worst_samples)
        worst = int(samples[errors.argmax()]) // rows
        if errors.max() < min(_STILL_HARMED * max(unit, ordinary), 0.5) or worst in evaluations:
            break
        evaluations.append(worst)
    return cure


def _able_to_judge(subject: ReferenceModel, format: Format) -> ReferenceModel:
    """Against float64, a layer in float64 would seem exact."""
    if not format.needs_pairs or subject.reference.arithmetic is not FLOAT64:
        return subject
    return ReferenceModel(subject.model, subject.program, DOUBLE_DOUBLE, subject.reference.dps)


def _worst_evaluations(
    subject: ReferenceModel, reading: Reading, suspects: Sequence[int]
) -> list[int]:
    """As many as can be afforded: all of them, in a small job."""
    count = min(max(int(ABLATION_WORK / subject.program.work), 1), _MOST_EVALUATIONS)
    if count >= subject.model.evaluations:
        return list(range(subject.model.evaluations))
    errors, samples = (x[len(subject.layers) :].ravel() for x in reading.tally.worst_samples)
    ranked = [*suspects, *samples[(-errors).argsort(kind="stable")].tolist()]
    return list(dict.fromkeys(sample // subject.graph.rows for sample in ranked))[:count]


def _helps(
    subject: ReferenceModel, before: Reading, after: Reading, features: Sequence[LostFeatures]
) -> bool:
    """Some part's error is halved, and the outputs' is neither ruinous nor doubled."""

    def errors(reading: Reading) -> list[float]:
        tally, first = reading.tally, len(subject.layers)
        found = [tally.relative_errors()[first:].max(), tally.worst_samples[0][first:, 0].max()]
        found += [
            relative_error(reading.outputs[x.output].feature_errors, x.against).max()
            for x in features
        ]
        labels = zip(subject.integer_outputs, reading.labels, strict=True)
        found += [tally.harm(point.tensor in subject.model.levels) for point, tally in labels]
        return [min(error, 1.0) for error in found]

    then, now = errors(before), errors(after)
    better = any(_HELPED * new < old for old, new in zip(then, now, strict=True))
    return better and now[0] < min(_HELPED * then[0] + before.simulation.unit_error, 1)
