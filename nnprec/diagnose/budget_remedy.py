"""Finds a few settings with which a run that misses its budget meets all of it.

A finding's remedy wins back what a hazard cost. This one is held to the verdict itself, on all the
samples, so it also serves where ordinary rounding is too much.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.ranges import range_hazards
from nnprec.diagnose.remedies import remedies_for
from nnprec.diagnose.search import Group, LayerSearch, groups_of
from nnprec.diagnose.variations import able_to_judge, narrower, widened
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
    reference, table = figures.reference, figures.simulation.table

    @cache
    def judge(wider: Format) -> ReferenceModel:
        return able_to_judge(reference, wider)

    @cache
    def tried(settings: tuple[str, ...], advice: str, wider: Format) -> BudgetRemedy | None:
        after = passing(judge(wider), with_settings(run.dtype, settings))
        if after is None:
            return None
        digits = after.output.digits or 0.0
        return BudgetRemedy(settings=settings, digits=digits, advice=advice, bytes=after.bytes)

    @cache
    def is_enough(wider: Format, layers: frozenset[str]) -> bool:
        return passing(judge(wider), widened(table.precision, layers, wider)) is not None

    for trial, advice in ((x.trial, x.remedy) for x in run.findings if x.trial):
        wider = FLOAT64 if any(x.endswith(FLOAT64.name) for x in trial.settings) else FLOAT32
        if found := tried(trial.settings, advice, wider):
            return found
    hazards = [x for x in range_hazards(reference, table, figures.measurement) if x.too_large]
    room = _AIM * min(map(variance_that_may_stay, misses))
    for wider in _wider_formats(figures):
        likely = _likely_layers(table, run, wider, room)
        for names in map(set, _enough_layers(figures, likely, partial(is_enough, wider))):
            layers = [layer.name for layer in table.graph.layers if layer.name in names]
            for remedy in remedies_for(figures, layers, wider, hazards):
                if found := tried(tuple(map(str, remedy.settings)), remedy.words, wider):
                    return found
    return None


def _wider_formats(figures: RunFigures) -> list[Format]:
    """A recipe's own storage comes first: it only takes the scaled formats away."""
    reference, layers = figures.reference, figures.simulation.table.layers
    formats = [*(keys.storage for keys in layers if keys.scaled), FLOAT32]
    if not (is_large(reference.program) or reference.graph.original):
        formats.append(FLOAT64)
    return [*dict.fromkeys(formats)]


def _enough_layers(
    figures: RunFigures, likely: Sequence[Group], is_enough: Callable[[frozenset[str]], bool]
) -> Iterator[Group]:
    """The fewest whose widening meets the budget, and then more, should no settings state those.

    Where no search can be afforded, the `likely` ones are taken on trust until they are tried.
    """
    reference = figures.reference
    work = _PASSES * reference.program.batch_work(reference.model.evaluations)
    runs = affordable(Allowance.REMEDY_SEARCH, work, _MOST_RUNS)
    if runs < len(likely):
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
        yield from likely
        return
    if (pool := next((x for x in likely if is_enough(frozenset(x))), None)) is None:
        return
    search = LayerSearch(is_enough, runs)
    fewest = search.fewest(pool, reference.graph.modules)
    if search.cut_short:
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
    yield from ([name for group in fewest for name in group], pool, likely[-1])


def _likely_layers(table: Table, run: Run, wider: Format, room: float) -> list[Group]:
    """Those with the largest shares, until under `room` of the variance is left; and then all."""
    shares = {layer.name: layer.error_share or 0.0 for layer in run.layers}

    def share(group: Group) -> float:
        return sum(shares.get(name, 0.0) for name in group)

    layers = sorted(narrower(table, wider), key=lambda name: -share([name]))
    largest: list[str] = []
    for group in sorted(groups_of(layers, table.graph.modules), key=share, reverse=True):
        if share(largest) < 1 - room:
            largest += group
    return [largest, layers] if 0 < len(largest) < len(layers) else [layers] if layers else []
