"""Blames what a quantised or converted file fixes, and no setting changes: scales and weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.diagnose import wording
from nnprec.diagnose.checks import harmed_features
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.intervention import Excerpt, keeping_only
from nnprec.diagnose.ranges import peak_at
from nnprec.diagnose.search import Search
from nnprec.diagnose.severity import breaks, first_error, is_harmed, weighed, worst_sample_digits
from nnprec.diagnose.tensors import causes_of_harm, checkpoint_findings
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.tiles import whole_results
from nnprec.harm import MOST, SMALL, stands_out
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms, peak
from nnprec.reference.masks import VANISHING, Masks
from nnprec.reference.yardstick import held_against
from nnprec.results import Code, Finding, Harm, Run, SourceShare

_LOWER = 0.25  # the quantile that stands for the small values


def with_conversion(
    figures: RunFigures, run: Run, findings: list[Finding], sources: Sequence[SourceShare]
) -> list[Finding]:
    """Explains the errors that no wider format cures, and finds those that only the file causes."""
    converted = _codes(figures) or figures.reference.graph.original
    curable = any(finding.blamed for finding in findings if finding.severity == "error")
    model = figures.reference.model
    if not (figures.errors and converted) or curable:
        return [*findings, *checkpoint_findings(figures, sources)]
    error = first_error(findings)
    harm = error.harm if error else _breakage(run)
    if model.tensors and harm:  # they were compared one by one, so no experiment is needed
        return [*(weighed(run, x) for x in causes_of_harm(figures, run, sources, harm)), *findings]
    findings = [*findings, *checkpoint_findings(figures, sources)]
    if model.tensors:
        return findings
    if cause := _cause(figures, run, sources, harm):
        findings = _explained_by(cause, error, findings) if error else [cause, *findings]
    if harm and (mask := _quantised_mask(figures, sources)):
        words = wording.quantised_mask(mask)
        if error := first_error(findings):
            findings = [replace(x, remedy=words.remedy) if x is error else x for x in findings]
        else:
            findings = [words.finding("underflow", "error", sources[0].layer, harm), *findings]
    return [weighed(run, finding) for finding in findings]


def _codes(figures: RunFigures) -> list[int]:
    nodes = figures.reference.graph.nodes
    return [index for index in figures.simulation.table.rules if nodes[index].role == Role.CODES]


def _breakage(run: Run) -> Harm | None:
    """A broken output, or a broken sample that stands out from the rest."""
    whole, worst = run.output.digits or 0.0, worst_sample_digits(run)
    if breaks(run, harm := Harm(part="output", digits=whole)):
        return harm
    if stands_out(worst, whole) and breaks(run, harm := Harm(part="sample", digits=worst)):
        return harm
    return None


def _explained_by(cause: Finding, error: Finding, findings: list[Finding]) -> list[Finding]:
    """A symptom gains the cause. Any other error is the same cause, found in other words."""
    if not cause.harm:
        return findings
    others = [finding for finding in findings if finding is not error]
    if error.code not in ("feature_lost", "decision_flip"):
        return findings if cause.code == "conversion" else [cause, *others]
    message = wording.caused_by(error, cause)
    return [replace(error, message=message, remedy=cause.remedy, blamed=[cause.layer]), *others]


def _cause(
    figures: RunFigures, run: Run, sources: Sequence[SourceShare], harm: Harm | None
) -> Finding | None:
    """With no harm, the layer that has most of the error may still be worth a warning."""
    graph = figures.reference.graph
    dominant = sources[0].layer if sources and sources[0].share >= MOST else None
    if not (harm or (dominant and graph.original)):
        return None
    features, worst = harmed_features(figures, run), figures.worst_samples()[0][1] // graph.rows
    with Excerpt(
        figures, figures.worst_evaluations() if features else [worst], features
    ) as excerpt:
        if harm and (codes := _harmful_codes(excerpt)):
            return _coarse_scale(excerpt, codes, harm)
        if finding := _changed_layer(excerpt, harm, dominant):
            return finding
    if not harm or harm.part != "sample":  # the digits show a loss that all samples share
        return None
    layer = sources[0].layer if sources else run.output.name
    return wording.spread_out(harm).finding("conversion", "error", layer, harm)


def _harmful_codes(excerpt: Excerpt) -> Node | None:
    """The first rounding to codes that does most of the harm, with the others taken away."""
    figures = excerpt.figures
    if not (codes := _codes(figures)):
        return None

    def errors(kept: frozenset[int]) -> Array:
        return excerpt.part_errors(keeping_only(figures.simulation, kept, codes))

    before = excerpt.part_errors(excerpt.unchanged)
    harmed = is_harmed(before, np.maximum(errors(frozenset()), excerpt.usual_errors()))
    if not harmed.any():
        return None
    worst = int(np.where(harmed, before, 0).argmax())
    search = Search[int](lambda kept: errors(kept)[worst] ** 2 > MOST * before[worst] ** 2)
    culprit = search.tipping_point(codes)
    return figures.reference.graph.nodes[culprit] if search.suffices(frozenset([culprit])) else None


def _coarse_scale(excerpt: Excerpt, codes: Node, harm: Harm) -> Finding:
    graph, sizes = excerpt.figures.reference.graph, np.abs(excerpt.trace(codes.args[0]).real)
    lost = ((sizes > 0) & (sizes <= 0.5)).sum() / max(int((sizes > 0).sum()), 1)
    return _finding(wording.coarse_scale(graph, codes, lost), "underflow", graph, codes, harm)


def _changed_layer(excerpt: Excerpt, harm: Harm | None, dominant: str | None) -> Finding | None:
    """The twin that departs most from the original, given the original's inputs."""
    graph, measurement = excerpt.figures.reference.graph, excerpt.figures.measurement
    kept = _digits_of_twins(excerpt)
    named = [twin for twin in kept if graph.layers[twin.layer].name == dominant]
    candidates = named if named and not harm else kept
    if (twin := min(candidates, key=kept.__getitem__, default=None)) is None:
        return None
    if harm and twin not in named and kept[twin] > (harm.digits or 0) - math.log10(MOST):
        return None
    if codes := _coarsest_codes(excerpt, twin):
        true, own = _unmasked(excerpt, twin)
        step = codes.attrs.get("scale", ("", 0.0))[1]
        if peak(own - true) <= step:  # a range ends within a step of what it was fitted to
            return _coarse_scale(excerpt, codes, harm) if harm else None
        clipped = np.clip(true, own.min() - step, own.max() + step) - true
        if norms(clipped)[0] ** 2 > MOST * norms(own - true)[0] ** 2:
            reach = (
                peak(true) if twin.index in measurement.masked else measurement.peaks[twin.index]
            )
            words = wording.narrow_scale(graph, codes, reach, own.min(), own.max())
            return _finding(words, "saturation", graph, codes, harm)
    if not harm:
        return None
    words = wording.changed_layer(graph, twin, kept[twin], quantised=bool(codes))
    return _finding(words, "conversion", graph, twin, harm)


def _digits_of_twins(excerpt: Excerpt) -> dict[Node, float]:
    """A result that is near zero by chance is held against its usual size, as the output is."""
    reference = excerpt.figures.reference
    # That is smaller for samples that are small throughout.
    usual = norms(np.minimum(excerpt.against / reference.pilot.output_scales, 1.0).min(0))[0]
    points = {index: point for point in reference.points.layers for index in point.nodes}
    graph, kept = reference.graph, {}
    every = [x.index for x in graph.nodes if x.role == Role.TWIN and not x.integer]
    # A layer's tiles follow one another only among its own twins. The worst stands for them all.
    for twins in whole_results(graph, sorted(every, key=lambda index: graph.nodes[index].layer)):
        pairs = (_unmasked(excerpt, graph.nodes[index]) for index in twins)
        sizes, errors = np.array([(norms(x)[0], norms(own - x)[0]) for x, own in pairs]).T
        typical = reference.pilot.scale(points[twins[0]]) if twins[0] in points else 0.0
        against = float(held_against(norms(sizes)[0], usual * typical))
        kept[graph.nodes[twins[errors.argmax()]]] = digits(norms(errors)[0], against, math.inf)
    return kept


def _unmasked(excerpt: Excerpt, twin: Node) -> tuple[Array, Array]:
    """The original's values and the converted model's, with 0 for a mask, which dwarfs the rest."""
    true, own = (np.nan_to_num(excerpt.trace(i).real) for i in (twin.index, twin.args[0]))
    if twin.index not in excerpt.figures.measurement.masked:
        return true, own
    live = true > -VANISHING
    return np.where(live, true, 0.0), np.where(live, own, 0.0)


def _coarsest_codes(excerpt: Excerpt, twin: Node) -> Node | None:
    """Of the roundings to codes since the last twins, that whose small values have fewest steps."""

    def steps(codes: Node) -> float:
        sizes = np.abs(excerpt.trace(codes.args[0]).real)
        return float(np.quantile(sizes[sizes > 0], _LOWER)) if sizes.any() else 0.0

    graph = excerpt.figures.reference.graph
    twins = {node.index for node in graph.nodes if node.role == Role.TWIN}
    since = reversed(graph.ancestors(twin.args, twins))
    return min((x for x in since if x.role == Role.CODES and x.size > 1), key=steps, default=None)


def _quantised_mask(figures: RunFigures, sources: Sequence[SourceShare]) -> float:
    """The size of an attention mask that is quantised with its scores, or else 0.

    The scale must then span the mask's constant, which leaves the scores no levels at all. It
    counts only if the softmax and the steps before it make most of the error.
    """
    reference, graph = figures.reference, figures.reference.graph
    steps = set(Masks(reference.program, set()).carrying)
    restored = (graph.nodes[i] for i in sorted(steps) if Trait.RESTORED in graph.nodes[i].traits)
    sizes = {x.index: peak_at(reference, figures.measurement.peaks, x) for x in restored}
    if not (large := {index: size for index, size in sizes.items() if size > VANISHING}):
        return 0.0
    for node in reversed(graph.nodes):  # back to the product that gives the scores
        if node.index in steps and node.op != "dot":
            steps.update(node.args)
    layers = (graph.layers[graph.nodes[index].layer] for index in steps)
    names = {layer.part_of or layer.name for layer in layers}
    if sum(source.share for source in sources if source.layer in names) < MOST:
        return 0.0
    with Excerpt(figures, figures.worst_evaluations()) as excerpt:
        # Scores that are merely large reach as far on both sides of zero.
        masks = [size for i, size in large.items() if excerpt.trace(i).real.max() < SMALL * size]
    return max(masks, default=0.0)


def _finding(
    words: wording.Words, code: Code, graph: Graph, node: Node, harm: Harm | None
) -> Finding:
    return words.finding(code, "error" if harm else "warning", graph.layers[node.layer].name, harm)
