"""The findings that need no search for a cause. To add one, write a function and list it in CHECKS.

Their words are in `wording.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from nnprec.diagnose import step_wording, wording
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.intervention import Excerpt, Features, keeping_only, with_rules
from nnprec.diagnose.ranges import fixed_format, is_bounded, range_hazards
from nnprec.diagnose.remedies.trials import tried
from nnprec.diagnose.remedies.widening import widening
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import (
    WARNING,
    breaks,
    is_biased,
    is_harmed,
    large_loss,
    nonfinite_samples,
    weighed,
)
from nnprec.graph.flow import origin
from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.graph.primitives import Kind
from nnprec.harm import APART, FLOOR, LEAST_AGREEMENT, is_broken, is_usable
from nnprec.measure.features import WeakFeatures, weak_features
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.precision.rules import LookUp, Round, with_rounding
from nnprec.predict.probes import TAIL
from nnprec.reference.sizes import FEW_VALUES
from nnprec.results import Finding, Harm, LayerResult, OutputResult, Run, Severity

# Findings that the figures alone show

_GAP = 0.15  # digits. One layer in twenty misses its interval by chance, so a miss must be large


def _changed_integers(figures: RunFigures, run: Run) -> Iterator[Finding]:
    for output in run.integer_outputs:
        if not is_usable(output):
            harm = Harm(part="labels" if output.digits is None else "output", digits=output.digits)
            words = wording.changed_integers(output)
            yield words.finding("decision_flip", "error", output.name, harm)


def _lowest_constants(figures: RunFigures, run: Run) -> Iterator[Finding]:
    """One finding for them all, since an exporter may write the same mask in every block."""
    table = figures.simulation.table
    replaced = [
        (table.graph.nodes[index], rule)
        for index, rule in table.rules.items()
        if isinstance(rule, Round) and rule.extreme > rule.rounding.format.largest
    ]
    if replaced:
        (node, rule), others = replaced[0], len({node.layer for node, _ in replaced}) - 1
        words = wording.lowest_constant(table.graph, node, rule, others)
        yield words.finding("constant_out_of_range", "info", table.graph.layers[node.layer].name)


def _lost_features(
    figures: RunFigures, run: Run, ordinary: float | None = None
) -> Iterator[Finding]:
    for position, features, lost in _features_apart(figures, run, ordinary):
        output, matters = run.outputs[position], lost & features.used_alone
        chosen = matters if matters.any() else lost
        worst, axis = features.worst(chosen)
        words = wording.lost_feature(output, worst, int(chosen[axis.part].sum()), axis.length)
        if matters.any():
            harm = Harm(part="feature", digits=worst.digits)
            yield words.finding("feature_lost", "error", output.name, harm)
        else:
            yield words.finding("feature_lost", "info", output.name)


def _telling_gradients(figures: RunFigures, run: Run) -> dict[int, OutputResult]:
    """By position, those that are not 0, and have values enough to tell a pattern from chance."""
    return {
        position: run.outputs[position]
        for position, point in enumerate(figures.reference.points.outputs)
        if point.is_gradient and point.values >= FEW_VALUES and not figures.exempt[position]
    }


def _biased_gradients(figures: RunFigures, run: Run) -> Iterator[Finding]:
    """Training averages noise away, but not a bias."""
    if not (figures.errors and figures.is_step):
        return
    errors = figures.output_errors(figures.errors)
    biased = [
        output
        for position, output in _telling_gradients(figures, run).items()
        if is_biased(output, errors[position], beside_noise=True)
    ]
    if biased:
        biased.sort(key=lambda output: -abs(1 - (output.gain or 0.0)))
        harm = Harm(part="output", digits=biased[0].digits)
        yield step_wording.biased(biased).finding("biased_gradient", "error", biased[0].name, harm)


def _of_the_file(figures: RunFigures, run: Run) -> Iterable[Finding]:
    return figures.reference.model.findings


def _missed_prediction(figures: RunFigures, run: Run) -> Iterable[Finding]:
    return filter(None, [mismatch(figures, run)])


# These run for every analysis, so they must be cheap. A finding with a `harm` is a symptom: the
# diagnosis finds the layers to blame for it, and tries a remedy. Any other is listed as it is.
CHECKS: Sequence[Callable[[RunFigures, Run], Iterable[Finding]]] = (
    _changed_integers,
    _lowest_constants,
    _lost_features,
    _biased_gradients,
    _of_the_file,
    _missed_prediction,
)


def mismatch(figures: RunFigures, run: Run) -> Finding | None:
    if figures.is_step:
        # The reports give a step's gradients. One that is harmed has a finding of its own.
        held = [x for x in _telling_gradients(figures, run).values() if is_usable(x)]
        missed = _missed(held, _widening_for(len(held)))
    else:
        missed = _missed(run.layers)
    if not missed:
        return None
    first, measured, predicted = missed[0]
    overrated = (run.output.predicted_digits or 0) - (run.output.digits or 0) > WARNING
    words = wording.missed_prediction(predicted, measured, len(missed) - 1)
    # First order knows nothing of slopes that flip, which do a gradient no harm.
    severity: Severity = "warning" if overrated and not figures.is_step else "info"
    return words.finding("model_mismatch", severity, first)


def _missed(layers: Iterable[LayerResult], widening: float = 1.0) -> list[tuple[str, float, float]]:
    """Names, with the measured and the predicted digits. `widening` is of the intervals."""
    missed = []
    for layer in layers:
        measured, predicted, ends = layer.digits, layer.predicted_digits, layer.predicted_interval
        if measured is None or predicted is None or ends is None:
            continue
        if layer.nonfinite_samples:  # which has a finding of its own
            continue
        low, high = (widening * (end - predicted) for end in ends)
        if not min(low, -_GAP) <= measured - predicted <= max(high, _GAP):
            missed.append((layer.name, measured, predicted))
    return missed


def _widening_for(count: int) -> float:
    """So that this many intervals all hold as often as one does, by Bonferroni's rule."""
    quantile = NormalDist().inv_cdf
    return quantile(TAIL / max(count, 1)) / quantile(TAIL)


def harmed_features(figures: RunFigures, run: Run) -> Features:
    """Those that `feature_lost` errors are about, for experiments to follow."""
    return {
        position: np.where(lost & features.used_alone, features.against, np.inf)
        for position, features, lost in _features_apart(figures, run)
        if (lost & features.used_alone).any()
    }


def _features_apart(
    figures: RunFigures, run: Run, ordinary: float | None = None
) -> Iterator[tuple[int, WeakFeatures, Array]]:
    """Each output's lost ones. Terms that cancel cost any feature a digit now and then."""
    if not figures.errors:
        return
    ordinary = figures.ordinary_digits if ordinary is None else ordinary
    for position, (output, stats) in enumerate(
        zip(run.outputs, figures.errors.outputs, strict=True)
    ):
        sizes, errors = figures.measurement.features[position], stats.errors.features
        features = weak_features(figures.reference, position, output, ordinary, errors, sizes)
        if features:
            kept, whole = features.digits, features.whole
            unusual = (kept < FLOOR) | (kept <= whole - 2 * APART)
            lost = features.apart & (unusual | (features.uncancelled <= whole - APART))
            if lost.any():
                yield position, features, lost


def input_harms(figures: RunFigures, run: Run) -> list[Finding]:
    """What the input's `noise` and `quantize` do by themselves, from a run in exact arithmetic.

    Parts of an output are held against the whole.
    """
    whole, found = run.output.digits or 0.0, [*_changed_integers(figures, run)]
    if nonfinite_samples(run):
        words = wording.nonfinite_layer(run, figures.reference.model.samples.count)
        found.append(words.finding("input_error", "error", "", Harm(part="sample", digits=0.0)))
    elif (loss := large_loss(run, whole)) and breaks(run, loss):
        found.append(wording.lost_sample(loss, whole).finding("input_error", "error", "", loss))
    found += [finding for finding in _lost_features(figures, run, whole) if finding.harm]
    return [
        wording.from_the_input(x.message).finding("input_error", x.severity, INPUT_LAYER, x.harm)
        for x in (weighed(run, finding) for finding in found)
    ]


# Limits of range that are passed at no measured cost, or nearly reached

_MOST_OF_A_KIND = 3
_NEAR_UNDERFLOW = 1e3  # times the format's smallest value, for a layer's first percentile


def untested_limits(figures: RunFigures) -> list[Finding]:
    hazards = range_hazards(figures.reference, figures.simulation.table, figures.measurement)
    return _limits(figures, hazards, tested=False)


def harmless_limits(figures: RunFigures, causes: Iterable[Hazard]) -> list[Finding]:
    """Of the kinds that are none of the `causes`."""
    hazards = range_hazards(figures.reference, figures.simulation.table, figures.measurement)
    wraps, named = [*_hidden_wraparound(figures, hazards)], {cause.code for cause in causes}
    if wraps:
        named.add("saturation")
    roots = [] if figures.is_step else _vanished_roots(figures)  # a step shows what they cost
    unnamed = [x for x in [*hazards, *roots] if x.code not in named]
    return wraps + _limits(figures, unnamed, tested=True)


def _limits(figures: RunFigures, hazards: Iterable[Hazard], tested: bool) -> list[Finding]:
    """The first in each layer, for a few layers of each kind."""
    table, findings = figures.simulation.table, list[Finding]()
    for hazard in hazards:
        layer = table.graph.layers[hazard.node.layer].name
        alike = [finding.layer for finding in findings if finding.code == hazard.code]
        if layer in alike or len(alike) == _MOST_OF_A_KIND:
            continue
        if hazard.node.index in figures.scaled and not hazard.too_large:
            continue  # the range of safe loss scales says how near either limit it is
        if hazard.code == "low_headroom":
            finding = wording.low_headroom(table, hazard).finding(hazard.code, "warning", layer)
        else:
            finding = wording.passed_limit(table, hazard, tested).finding(
                hazard.code, "info", layer
            )
        findings.append(finding)
    return findings


def _hidden_wraparound(figures: RunFigures, hazards: Sequence[Hazard]) -> Iterator[Finding]:
    """Saturation can hide an overflow, as before a ReLU, that most hardware would not forgive."""
    table, graph = figures.simulation.table, figures.reference.graph

    def could_wrap(node: Node) -> bool:
        return bool(fixed_format(table, node)) and not is_bounded(graph, node)

    clamped = next((x for x in hazards if x.code == "saturation" and could_wrap(x.node)), None)
    if not clamped or not (offenders := figures.offenders()):
        return
    rules = dict(table.rules)
    for index, rule in rules.items():
        if could_wrap(graph.nodes[index]) and not graph.nodes[index].constant:
            rules[index] = with_rounding(rule, replace(rule.rounding, wrap=True))
    with Excerpt(figures, (sample // graph.rows for _, sample in offenders)) as excerpt:
        wrapped = excerpt.sample_errors(with_rules(figures.simulation, rules)).max()
        actual = excerpt.sample_errors(excerpt.unchanged).max()
    if is_harmed(wrapped, actual):
        words = wording.hidden_wraparound(table, clamped, wrapped)
        yield words.finding("wraparound", "warning", graph.layers[clamped.node.layer].name)


def _vanished_roots(figures: RunFigures) -> list[Hazard]:
    """Layers' results that underflow to 0 and go into a square root, whose slope is infinite."""
    reference, table = figures.reference, figures.simulation.table
    roots = {}
    for node in reference.program.live:
        if _is_root(table.graph, node) and not node.constant:
            result = origin(table.graph, node.args[0])
            result = origin(table.graph, result.args[0]) if result.role == Role.READ else result
            low, _ = reference.pilot.quantiles.get(result.index) or (math.inf, 0)
            if low < _NEAR_UNDERFLOW * table.layers[result.layer].storage.smallest:
                roots[node] = result
    if not roots:
        return []
    hazards = []
    with Excerpt(figures, figures.worst_evaluations()) as excerpt:
        values = excerpt.run(excerpt.unchanged, [root.args[0] for root in roots])
        for root, result in roots.items():
            true = excerpt.trace(root.args[0]).real
            if (lost := true[(values[root.args[0]] == 0) & (true > 0)]).size:
                hazards.append(Hazard("underflow", result, float(lost.min()), pole=root))
    return hazards


def _is_root(graph: Graph, node: Node) -> bool:
    if node.op == "pow":
        exponent = graph.nodes[node.args[1]]
        while exponent.op in ("cast", "broadcast", "reshape"):
            exponent = graph.nodes[exponent.args[0]]
        return exponent.op == "constant" and exponent.size == 1 and 0 < exponent.value < 1
    return node.op == "sqrt"


# Harm that no hazard explains


def coarse_table(figures: RunFigures, loss: Harm) -> Iterator[Finding]:
    """A wider format leaves a lookup table as it is."""
    table = figures.simulation.table
    lookups = [index for index, rule in table.rules.items() if isinstance(rule, LookUp)]
    if not lookups:
        return
    with Excerpt(figures, figures.worst_evaluations()) as excerpt:

        def error(kept: Iterable[int]) -> float:
            change = keeping_only(figures.simulation, kept, lookups)
            return float(excerpt.sample_errors(change).max())

        actual, without = error(lookups), error(())
        if not is_harmed(actual, without):
            return
        search = Search[int](lambda kept: bool(is_harmed(error(kept), without)))
        node = table.graph.nodes[search.tipping_point(lookups)]
    severity: Severity = "error" if is_broken(loss.digits) else "warning"
    words = wording.coarse_table(table, node, actual, without)
    yield words.finding("underflow", severity, table.graph.layers[node.layer].name, loss)


def _may_follow_saturation(node: Node) -> bool:
    """A sigmoid that is spelt out, as 1 / (1 + exp(-x)), already saturates in its sum."""
    step = node.primitive
    return step.copies or (step.elementwise and step.kind in (Kind.ADDITION, Kind.PRODUCT))


def tied_scores(figures: RunFigures, run: Run, trials: bool) -> Iterator[Finding]:
    """Scores that keep their digits and lose their order, because many round to exactly 1.

    It is a warning, since the graph does not show whether anything ranks them.
    """
    for position, output in enumerate(run.outputs):
        reaches_one = output.magnitudes is not None and 0.5 < output.magnitudes.high <= 1
        if reaches_one and output.agreement is not None and output.agreement < LEAST_AGREEMENT:
            yield from _tied(figures, position, output.agreement, trials)


def _tied(figures: RunFigures, position: int, agreement: float, trials: bool) -> Iterator[Finding]:
    graph, table = figures.reference.graph, figures.simulation.table
    index = figures.reference.points.outputs[position].nodes[0]  # a tile stands for the rest
    chain = [node.index for node in graph.lineage(index, _may_follow_saturation)][::-1]
    with Excerpt(figures, figures.worst_evaluations()) as excerpt:
        values = excerpt.run(excerpt.unchanged, chain)
        true, found = excerpt.judged[index].reference.real, values[index].real
        ones = [int(((values[i] == 1) & (excerpt.trace(i) != 1)).sum()) for i in chain]
    changed = (true.argmax(-1) != found.argmax(-1)) & ((found == 1).sum(-1) > 1)
    if not ones[-1] or true.min() < 0 or 1 - changed.mean() >= LEAST_AGREEMENT:
        return
    start = next(place for place, count in enumerate(ones) if 2 * count >= ones[-1])
    layers = [*dict.fromkeys(graph.layers[graph.nodes[i].layer].name for i in chain[start:])]
    format = table.layers[graph.nodes[chain[start]].layer].storage
    wider = FLOAT64 if format.holds(FLOAT32) else FLOAT32
    remedy, blamed, trial = widening(table, layers, wider), layers, None
    advice = remedy.words
    if trials:
        after, trial = tried(figures, remedy)
        estimate = after.outputs[position].agreement.estimate("values")
        assert estimate
        if 1 - estimate.value <= (1 - agreement) / 2:
            advice = wording.untied(remedy.words, estimate.value)
        else:
            advice, blamed, trial = wording.still_tied(wider), [], None
    words = wording.tied_scores(float((found == 1).mean()), format, agreement, advice)
    yield replace(words.finding("saturation", "warning", layers[0]), blamed=blamed, trial=trial)
