"""Blame by experiment: the fewest layers whose widening is measured to cure a run, and a remedy.

First order cannot see across a discrete decision or an overflow, and this can.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.intervention import (
    MOST_USUAL,
    Excerpt,
    Features,
    in_precision,
    narrower,
    own_casts,
    widened,
    with_rules,
)
from nnprec.diagnose.ranges import fixed_format, without_ceiling
from nnprec.diagnose.remedies.loss_scale import loss_scales, with_scale
from nnprec.diagnose.remedies.settings import NOTHING, Remedy
from nnprec.diagnose.remedies.trials import tried
from nnprec.diagnose.remedies.widening import remedies_for
from nnprec.diagnose.search import Group, Search, fewest_parts
from nnprec.diagnose.severity import DIGIT, WARNING, digits_lost, is_harmed
from nnprec.diagnose.suspects import Cause
from nnprec.engine.effort import Allowance, affordable
from nnprec.harm import SMALL, is_broken
from nnprec.measure.measurement import RunErrors
from nnprec.measure.vectors import Figure
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.predict.shares import shares, with_measured
from nnprec.results import Run, SourceShare, Trial

_RECOVERED = 0.8  # of the lost digits, for a cure
_FEWEST_RUNS, _MOST_RUNS = 40, 300  # of the search
_MOST_SHARES = 10  # runs that split the error among the blamed layers
_ROUNDS = 3  # a cure for some samples may leave others that fail elsewhere
_HELPED = 2  # times less error


@dataclass(frozen=True)
class Blame:
    layers: list[str]  # in the model's order
    wider: Format
    goal: Array  # the most error in each part, for a cure
    shares: Mapping[str, float]  # of the outputs' error variance, by layer; empty if that is usual
    first: str  # the layer whose rounding does the most harm
    loss_scale: float | None = None  # that it takes as well, or in place of any layer


@dataclass(frozen=True)
class Cure:
    blame: Blame
    remedy: Remedy
    trial: Trial | None = None


def find_cure(
    figures: RunFigures, causes: Sequence[Cause], features: Features, trials: bool
) -> Cure | None:
    """Without `trials` or a measurement, it has been tried on the worst samples only."""
    reference, cure = figures.reference, None
    # What a harmless cause costs is ordinary too, and no cure need win it back.
    lefts = (x.error if x.severity == "info" else x.ordinary for x in causes)
    ordinary = min((left for left in lefts if left < 1), default=0.0)
    usual = DIGIT * max(figures.simulation.unit_error, ordinary)
    evaluations = figures.worst_evaluations([cause.sample for cause in causes])
    hazards = [cause.hazard for cause in causes]
    for _ in range(_ROUNDS):
        reference.executor.announce("Widening layers")
        with Excerpt(figures, evaluations, features) as excerpt:
            if not (blame := find_blame(excerpt, ordinary, loss_scales(figures, hazards))):
                break
            remedy = _mildest_remedy(excerpt, blame, hazards)
        if not (trials and figures.errors):
            return Cure(blame, remedy)
        after, trial = tried(figures, remedy)
        if _helps(figures, figures.errors, after, features):
            cure = Cure(blame, remedy, trial)
        errors, samples = (x[reference.points.at_outputs, 0] for x in after.stats.worst_samples)
        errors = figures.counted(errors)
        worst = int(samples[errors.argmax()]) // reference.graph.rows
        if worst in evaluations or not is_harmed(errors.max(), min(usual, MOST_USUAL)):
            break
        evaluations.append(worst)
    return cure


def find_blame(excerpt: Excerpt, ordinary: float, scales: Sequence[float] = ()) -> Blame | None:
    """None if no widening helps, as where the fault is in the data or the formula.

    One of the loss `scales` is taken if it leaves fewer layers to widen, or none.
    """
    reference, table = excerpt.figures.reference, excerpt.figures.simulation.table
    before, usual = excerpt.part_errors(excerpt.unchanged), excerpt.usual_errors(ordinary)

    @cache
    def errors(scale: float | None, wider: Format, layers: frozenset[str]) -> Array:
        if not layers:
            return excerpt.at_loss_scale(scale).part_errors(excerpt.unchanged) if scale else before
        precision = widened(table.precision, layers, wider, own_casts(table.graph, wider))
        return excerpt.at_loss_scale(scale).part_errors(in_precision(reference, precision))

    def least(wider: Format) -> Array:
        return np.maximum(errors(None, wider, frozenset(narrower(table, wider))), usual)

    wider, single = FLOAT32, least(FLOAT32)
    if is_harmed(single, usual).any() and is_harmed(single, least(FLOAT64)).any():
        wider = FLOAT64
    floor = least(wider)
    harmed = is_harmed(before, floor)
    goal = np.where(harmed, floor**_RECOVERED * before ** (1 - _RECOVERED), floor * 10**WARNING)
    if excerpt.figures.is_step:  # what can be made to work must be, however few digits that takes
        usable = np.tile(excerpt.usable_errors, 2)
        harmed |= (floor <= usable) & (usable < before)
        goal = np.where(floor <= usable, np.minimum(goal, usable), goal)
    if not harmed.any():
        return None
    if harmed[: excerpt.main_parts].any():
        harmed[excerpt.main_parts :], goal[excerpt.main_parts :] = False, np.inf

    def cure(scale: float | None, layers: frozenset[str]) -> bool:
        return bool((errors(scale, wider, layers) <= goal).all())

    if enough := next((scale for scale in scales if cure(scale, frozenset())), None):
        return Blame([], wider, goal, {}, "", enough)
    work = reference.program.batch_work(excerpt.samples / reference.graph.rows)
    runs = affordable(Allowance.BLAME_SEARCH, work, _MOST_RUNS, _FEWEST_RUNS)
    searches = {
        scale: fewest_parts(table.graph, narrower(table, wider), partial(cure, scale), runs)
        for scale in (None, *scales[:1])
    }
    scale = min(searches, key=lambda scale: sum(map(len, searches[scale][0])))
    groups, cut_short = searches[scale]
    if cut_short:
        reference.shortcuts.note(Allowance.BLAME_SEARCH, runs, runs + 1)
    layers = [name for group in groups for name in group]
    shares, first = _shares(excerpt, groups, partial(errors, scale, wider), harmed)
    return Blame(layers, wider, goal, shares, first, scale)


def _shares(
    excerpt: Excerpt, groups: list[Group], errors: Callable[[frozenset[str]], Array], harmed: Array
) -> tuple[dict[str, float], str]:
    """Narrows the groups again in the model's order, and credits each with what it adds.

    So of a writer and a reader that would round a value alike, the writer is blamed. Layers
    that only move values come last, since in a loop they are read as often as they are written.
    """
    reference, graph = excerpt.figures.reference, excerpt.figures.reference.graph
    steps = (x for x in graph.nodes if not x.primitive.copies and (x.args or x.layer == 0))
    computing = {graph.layers[node.layer].name for node in steps}
    groups = sorted(groups, key=computing.isdisjoint)
    count = min(len(groups), _MOST_SHARES)
    cuts = [len(groups) * step // count for step in range(count + 1)]
    members = [[name for group in groups[a:b] for name in group] for a, b in pairwise(cuts)]
    squares = np.array([errors(frozenset().union(*groups[cut:])) for cut in cuts]) ** 2
    parts = squares[:, harmed] / squares[-1, harmed]
    worst = int(np.diff(parts.sum(1)).argmax())
    first = members[worst][0]
    if excerpt.figures.is_step:  # whose groups are whole modules
        later = frozenset().union(*members[worst:])
        half = parts[worst : worst + 2].sum() / 2

        def harms(narrow: frozenset[str]) -> bool:
            return bool((errors(later - narrow)[harmed] ** 2 / squares[-1, harmed]).sum() >= half)

        first = Search[str](harms).tipping_point(members[worst])
    wholes = slice(len(reference.points.outputs))
    if not harmed[wholes].any():
        return {}, first
    variances = squares[:, wholes].sum(1)
    added = np.diff(np.maximum.accumulate(np.minimum(variances, variances[-1]))) / variances[-1]
    pairs = zip(members, added.tolist(), strict=True)
    return {name: share / len(names) for names, share in pairs for name in names}, first


def _mildest_remedy(excerpt: Excerpt, blame: Blame, hazards: Sequence[Hazard]) -> Remedy:
    """The first that is a cure, or else the first that comes within the fewest whole digits."""
    figures, goal = excerpt.figures, blame.goal
    simulation, table = figures.simulation, figures.simulation.table
    if any(hazard.too_large and fixed_format(table, hazard.node) for hazard in hazards):
        # In fixed point, an overflow's cure need not also win back what rounding costs. It must
        # keep a digit, and lose under one against formats with no ceiling.
        rules = {index: without_ceiling(rule) for index, rule in table.rules.items()}
        roomy = excerpt.part_errors(with_rules(simulation, rules))
        goal = np.maximum(goal, np.minimum(DIGIT * roomy, SMALL))
    found = remedies_for(figures, blame.layers, blame.wider, hazards) if blame.layers else []
    remedies, short = [with_scale(table, x, blame.loss_scale) for x in found or [NOTHING]], []
    excerpt = excerpt.at_loss_scale(blame.loss_scale)
    for remedy in remedies:
        if remedy.widens:  # which the blame has shown to be a cure
            return remedy
        change = in_precision(figures.reference, remedy.applied(table.precision))
        lost = float(digits_lost(excerpt.part_errors(change), goal).max())
        if lost == 0:
            return remedy
        short.append(round(lost))
    return remedies[short.index(min(short))]


def _helps(figures: RunFigures, before: RunErrors, after: RunErrors, features: Features) -> bool:
    """Some part's error is halved, and the outputs' is neither ruinous nor doubled."""
    reference, outputs = figures.reference, figures.reference.points.at_outputs

    def errors(run: RunErrors) -> Array:
        found = [
            figures.output_errors(run).max(),
            figures.counted(run.stats.worst_samples[0][outputs]).max(),
        ]
        for position, against in features.items():
            found.append(relative_error(run.outputs[position].errors.features, against).max())
        found += [math.sqrt(2 * each.mean(Figure.LOSS)) for each in run.vectors.values()]
        for point, stats in zip(reference.points.integer_outputs, run.labels, strict=True):
            found.append(stats.harm(point.tensor in reference.model.levels))
        return np.minimum(found, 1.0)

    then, now = errors(before), errors(after)
    most = min(_HELPED * then[0] + figures.simulation.unit_error, 1)
    return bool((_HELPED * now < then).any() and now[0] < most)


def sources_of(
    figures: RunFigures, run: Run, causes: Sequence[Cause], cure: Cure | None
) -> list[SourceShare]:
    """Where the error arises: to first order where that holds, and else as experiments found."""
    graph, variances = figures.reference.graph, figures.variances
    for cause in causes:
        if cause.severity == "error" and cause.hazard.is_of_range:
            return shares(graph, variances, (cause.hazard.node.index, _beyond_first_order(figures)))
    linear = shares(graph, variances)
    hazards = (cause.hazard for cause in causes)
    nonlinear = any(x.is_stall or x.code in ("decision_flip", "amplification") for x in hazards)
    if not (cure and (nonlinear or not linear or is_broken(run.output.digits))):
        return linear
    measured: Counter[str] = Counter()
    for layer in graph.layers:
        if layer.name in cure.blame.shares:
            measured.update({layer.part_of or layer.name: cure.blame.shares[layer.name]})
    return with_measured(linear, measured)


def _beyond_first_order(figures: RunFigures) -> float:
    """The part of the measured error that the first-order sum does not account for."""
    if not figures.errors:
        return 1.0
    reference, points = figures.reference, figures.reference.points
    with np.errstate(over="ignore"):
        relative = figures.errors.stats.error[points.at_outputs] / reference.pilot.output_scales
        variances = (relative**2).sum(1) / reference.model.samples.count
    for position in points.logits:  # on the scale of `kl_norms`
        divergence = figures.errors.vectors[position].mean(Figure.LOSS)
        scale = reference.pilot.scale(point := points.outputs[position])
        variances[position] = 2 * divergence * point.width / scale / scale
    total = float(figures.counted(variances).sum())
    return max(1 - sum(figures.variances.values()) / total, 0.0) if 0 < total < math.inf else 1.0
