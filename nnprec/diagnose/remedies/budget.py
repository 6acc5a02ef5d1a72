"""The remedy for a missed budget.

A finding's remedy wins back what a hazard cost. This one is held to the verdict itself, on all the
samples, so it also serves where ordinary rounding is too much.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.intervention import narrower, own_casts, widened
from nnprec.diagnose.ranges import (
    range_hazards,
)
from nnprec.diagnose.remedies.loss_scale import loss_scales, subnormal_gradients, with_scale
from nnprec.diagnose.remedies.settings import NOTHING
from nnprec.diagnose.remedies.trials import References
from nnprec.diagnose.remedies.widening import remedies_for
from nnprec.diagnose.search import fewest_parts, groups_of
from nnprec.engine.effort import Allowance, affordable, is_large
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import BudgetRemedy, Run, Violation
from nnprec.verdict.limits import variance_that_may_stay

_MOST_RUNS = 40
_AIM = 0.8  # of the variance that the budget allows, since shares are estimates
_PASSES = 2  # of the model in each run: the reference, and the simulation

# The run in a precision, if that meets the budget.
Passing = Callable[[ReferenceModel, Precision], Run | None]
# The precision of a dtype, after these values of `--set`.
WithSettings = Callable[[str, Sequence[str]], Precision]


def remedy_for_budget(
    figures: RunFigures,
    run: Run,
    misses: Sequence[Violation],
    passing: Passing,
    with_settings: WithSettings,
) -> BudgetRemedy | None:
    """That of a finding if it is enough, or else the mildest for the fewest layers."""
    table, references = figures.simulation.table, References(figures.reference)
    # A loss scale costs nothing, so one that a finding needs stays while layers are widened.
    scale = next((x.trial.loss_scale for x in run.findings if x.trial), None)

    def passed(options: Sequence[str], loss_scale: float | None) -> Run | None:
        precision = with_settings(run.dtype, options)
        return passing(references.for_judging(precision, loss_scale), precision)

    @cache
    def suffice(wider: Format, layers: frozenset[str]) -> bool:
        precision = widened(table.precision, layers, wider, own_casts(table.graph, wider))
        return passing(references.for_formats([wider], scale), precision) is not None

    def candidates() -> Iterator[tuple[tuple[str, ...], float | None, str]]:
        for finding in run.findings:
            if trial := finding.trial:
                yield trial.settings, trial.loss_scale, finding.remedy
        for larger in loss_scales(figures, subnormal_gradients(figures))[:1]:
            yield (), larger, with_scale(table, NOTHING, larger).words
        limits = range_hazards(figures.reference, table, figures.measurement)
        overflows = [hazard for hazard in limits if hazard.too_large]
        room = _AIM * min(map(variance_that_may_stay, misses))
        for wider in _wider_formats(figures):
            likely = _likely_layers(table, run, wider, room)
            for names in map(set, _enough_layers(figures, likely, partial(suffice, wider))):
                layers = [layer.name for layer in table.graph.layers if layer.name in names]
                for remedy in remedies_for(figures, layers, wider, overflows):
                    remedy = with_scale(table, remedy, scale)
                    yield remedy.options, scale, remedy.words

    failed: set[tuple[tuple[str, ...], float | None]] = set()
    for options, loss_scale, advice in candidates():
        if (options, loss_scale) not in failed and (after := passed(options, loss_scale)):
            return BudgetRemedy(
                settings=options,
                loss_scale=loss_scale,
                digits=after.output.digits or 0.0,
                advice=advice,
                bytes=after.bytes,
            )
        failed.add((options, loss_scale))
    return None


def _wider_formats(figures: RunFigures) -> list[Format]:
    """A recipe's own storage comes first: it only takes the scaled formats away."""
    reference, layers = figures.reference, figures.simulation.table.layers
    formats = [*(keys.storage for keys in layers if keys.scaled or keys.cache), FLOAT32]
    if not (is_large(reference.program) or reference.graph.original):
        formats.append(FLOAT64)
    return [*dict.fromkeys(formats)]


def _likely_layers(table: Table, run: Run, wider: Format, room: float) -> list[list[str]]:
    """Those with the largest shares, until under `room` of the variance is left; and then all."""
    shares = {layer.name: layer.error_share or 0.0 for layer in run.layers}

    def share(group: Sequence[str]) -> float:
        return sum(shares.get(name, 0.0) for name in group)

    layers = sorted(narrower(table, wider), key=lambda name: -share([name]))
    if not layers:
        return []
    largest: list[str] = []
    for group in sorted(groups_of(table.graph, layers), key=share, reverse=True):
        if share(largest) < 1 - room:
            largest += group
    return [largest, layers] if 0 < len(largest) < len(layers) else [layers]


def _enough_layers(
    figures: RunFigures, likely: list[list[str]], suffice: Callable[[frozenset[str]], bool]
) -> list[list[str]]:
    """The fewest whose widening meets the budget, and then more, should no settings state those.

    Where no search can be afforded, the `likely` ones are taken on trust until they are tried.
    """
    reference = figures.reference
    work = _PASSES * reference.program.batch_work(reference.model.evaluations)
    runs = affordable(Allowance.REMEDY_SEARCH, work, _MOST_RUNS)
    if runs < len(likely):
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
        return likely
    if (pool := next((x for x in likely if suffice(frozenset(x))), None)) is None:
        return []
    groups, cut_short = fewest_parts(reference.graph, pool, suffice, runs)
    if cut_short:
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
    return [[name for group in groups for name in group], pool, likely[-1]]
