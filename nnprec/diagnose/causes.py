"""Finds the causes of the worst samples' errors: which hazards, left in, do the damage?

With every hazard of a sample repaired, suspects are put back, a kind at a time.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import (
    Hazard,
)
from nnprec.diagnose.intervention import Excerpt
from nnprec.diagnose.origins import origin_of_nonfinite
from nnprec.diagnose.ranges import fixed_format
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import DIGIT, ERROR, WARNING, digits_lost, is_harmed, severity_rank
from nnprec.diagnose.step_causes import causes_in_batch
from nnprec.diagnose.suspects import CLEARLY, Cause, Shared, Suspects
from nnprec.engine.effort import Allowance, affordable
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import Severity

_MOST_SAMPLES = 4  # of the worst
_MOST_ALONE = 6  # steps that stagnate or magnify, each of which takes a run
_RUINED = 10**-WARNING  # a relative error that leaves under half a digit
# In a coarse format, an output of zeros is not a whole digit worse than any other. So an overflow
# is also an error if it leaves a relative error of nearly 1, which is clearly over the ordinary.
_WIPED_OUT = 0.9


def find_causes(figures: RunFigures) -> list[Cause]:
    """The costliest of each kind in each layer, errors first."""
    samples, shared = _suspect_samples(figures), Shared(figures)
    figures.reference.executor.announce("Finding causes")
    causes: list[Cause] = []
    causes_in = causes_in_batch if figures.is_step else _causes_in_sample
    for sample in samples:
        with Excerpt(figures, [sample // figures.reference.graph.rows]) as excerpt:
            causes += causes_in(Suspects(shared, excerpt, sample))
    # No remedy can be tried for any other cause until the formula's own NaNs are gone.
    causes = [cause for cause in causes if cause.hazard.in_reference] or causes
    costliest: dict[tuple[str, int | None], Cause] = {}
    for cause in sorted(causes, key=lambda x: (severity_rank(x.severity), -x.total)):
        # For the one reason, a loop stalls at another step in each sample, and a backward pass
        # fails at another in each batch.
        anywhere = cause.hazard.is_stall or (figures.is_step and not cause.hazard.in_reference)
        layer = None if anywhere else cause.hazard.node.layer
        costliest.setdefault((cause.hazard.code, layer), _with_peak(figures, cause))
    return sorted(
        costliest.values(), key=lambda x: (severity_rank(x.severity), x.hazard.node.index)
    )


def _suspect_samples(figures: RunFigures) -> list[int]:
    """The worst, and the worst in which each limit is passed, if they can be harmed at all."""
    reference, unit = figures.reference, figures.simulation.unit_error
    # A run that was only to be predicted is simulated only if it is plainly wrong.
    usual, most = (unit, _RUINED) if figures.errors else (DIGIT * unit, _WIPED_OUT)
    worst, offenders = (
        [sample for error, sample in pairs if error > most or is_harmed(error, usual)]
        for pairs in (figures.worst_samples()[:_MOST_SAMPLES], figures.offenders())
    )
    count = affordable(Allowance.CAUSES, reference.program.work, _MOST_SAMPLES, 1)
    chosen = [*dict.fromkeys([*worst[:count], *offenders])]
    # Samples take their experiments one by one, so a deep model affords few, however narrow it is.
    count = affordable(Allowance.SUSPECTS, reference.program.batch_work(0), len(chosen), 2)
    kept = [*dict.fromkeys([*worst[:1], *offenders[:1], *chosen])][:count]
    reference.shortcuts.note(Allowance.CAUSES, len(kept), len({*worst, *chosen}))
    return [sample for sample in chosen if sample in kept]


def _with_peak(figures: RunFigures, cause: Cause) -> Cause:
    """Users size a fixed-point format by a hazard's size, so it is the largest of all samples."""
    hazard, table = cause.hazard, figures.simulation.table
    if hazard.negative or not (hazard.too_large and fixed_format(table, hazard.node)):
        return cause
    peak = figures.measurement.peaks.get(hazard.node.index, 0.0)
    return replace(cause, hazard=replace(hazard, size=max(hazard.size, peak)))


def _causes_in_sample(suspects: Suspects) -> list[Cause]:
    figures, total = suspects.excerpt.figures, suspects.total
    without_any = suspects.error_with(())
    repaired = sorted(suspects.repaired.values(), key=lambda x: (x.code != "stagnation", -x.size))
    ordinary = max(without_any, figures.simulation.unit_error)
    if total <= _RUINED and not is_harmed(total, ordinary):
        return []
    values = sum(point.width for point in figures.reference.points.outputs)
    if values < FEW_VALUES and math.isfinite(ordinary):
        ordinary = max(ordinary, suspects.error_by_chance())

    limits, decisions = suspects.watch()
    # An overflow may do its harm through a decision, and a decision flips by errors that grew.
    found = [_cause_among(suspects, kind, ordinary, beside=decisions) for kind in limits]
    found += [_cause_among(suspects, [hazard], ordinary) for hazard in repaired[:_MOST_ALONE]]
    if decisions:
        found.append(_cause_among(suspects, decisions, ordinary, beside=repaired))
    causes = [cause for cause in found if cause]

    beyond_repair = math.isinf(total) or min(total, without_any) > _RUINED
    unexplained = beyond_repair and all(cause.severity != "error" for cause in causes)
    if unexplained and (origin := origin_of_nonfinite(suspects.excerpt)):
        causes.append(Cause(origin, "error", suspects.sample, total, math.inf, total))
    return [replace(causes[0], error=total)] if len(causes) == 1 else causes


def _cause_among(
    suspects: Suspects, kind: Sequence[Hazard], ordinary: float, beside: Sequence[Hazard] = ()
) -> Cause | None:
    """The hazard at which their harm first becomes as severe as that of the whole kind."""

    def error(left_in: Collection[Hazard]) -> float:
        return min(suspects.error_with([*beside, *left_in]), suspects.total)

    if beside:
        ordinary = max(ordinary, error(()))
    # Every network cancels a little, so only what that costs beyond a digit counts.
    magnifies, unit = kind[0].magnifies, suspects.excerpt.figures.simulation.unit_error
    usual = max(ordinary, DIGIT * unit) if magnifies else ordinary

    def harm(left_in: Collection[Hazard]) -> float:
        if kind[0].too_large and error(left_in) > max(_WIPED_OUT, CLEARLY * usual):
            return math.inf
        return float(digits_lost(error(left_in), usual))

    if harm(kind) < WARNING:
        return None
    mild = harm(kind) < ERROR or (magnifies and not is_harmed(kind[0].size, DIGIT))
    level = WARNING if mild else ERROR
    first = Search[Hazard](lambda left_in: harm(left_in) >= level).tipping_point(kind)
    others = len({each.node.layer for each in kind[kind.index(first) :]}) - 1
    severity: Severity = "warning" if mild else "error"
    return Cause(first, severity, suspects.sample, error(kind), ordinary, suspects.total, others)
