"""Blames what a quantised or converted file fixes, and no setting changes: scales and weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnprec.diagnose.ablation import Ablation
from nnprec.diagnose.advice import SCALE_ADVICE
from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.features import LostFeatures
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.harm import with_health, worst_sample_digits
from nnprec.diagnose.quantised_masks import mask_advice
from nnprec.diagnose.wording import capitalised, number, scale_name
from nnprec.errors import listed
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.harm import is_breaking, stands_out
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms, peak
from nnprec.reference.masks import VANISHING
from nnprec.results import Code, Finding, Harm, Run, SourceShare

_MOST = 0.5  # the part of an error, or of its variance, that makes a main cause
_LOWER = 0.25  # the quantile that stands for the small values


def with_conversion(
    figures: RunFigures,
    run: Run,
    findings: list[Finding],
    features: Sequence[LostFeatures],
    sources: Sequence[SourceShare],
) -> list[Finding]:
    """Explains the errors that no wider format cures, and finds those that only the file causes."""
    errors = [finding for finding in findings if finding.severity == "error"]
    converted = _codes(figures) or figures.reference.graph.original
    if not (figures.errors and converted) or any(x.blamed for x in errors):
        return findings
    harm = errors[0].harm if errors else _harm(run)
    advice = mask_advice(figures, sources) if harm else ""
    found = _with_cause(figures, run, findings, features, sources, harm)
    if not advice:
        return found
    if first := next((finding for finding in found if finding.severity == "error"), None):
        return [replace(x, remedy=advice) if x is first else x for x in found]
    message = "The scores before a softmax round to zero, beside a scale that spans their mask."
    finding = Finding(
        code="underflow",
        severity="error",
        layer=sources[0].layer,
        message=message,
        remedy=advice,
        harm=harm,
    )
    return [finding, *found]


def _with_cause(
    figures: RunFigures,
    run: Run,
    findings: list[Finding],
    features: Sequence[LostFeatures],
    sources: Sequence[SourceShare],
    harm: Harm | None,
) -> list[Finding]:
    graph = figures.reference.graph
    dominant = sources[0].layer if sources and sources[0].share >= _MOST else None
    if not (harm or (dominant and graph.original)):
        return findings
    worst = figures.worst_samples()[0][1] // graph.rows
    excerpt = Excerpt(figures, figures.worst_evaluations([]) if features else [worst])
    ablation = Ablation(figures.simulation, excerpt, features, figures.simulation.unit_error, 0.0)
    cause: Finding | None
    if harm and (culprit := ablation.harmful_alone(_codes(figures))) is not None:
        cause = _coarse_scale(graph, graph.nodes[culprit], excerpt, harm)
    else:
        cause = _changed_layer(figures, excerpt, harm, dominant) or _spread_out(run, harm, sources)
    excerpt.trace.close()
    if cause is None:
        return findings
    error = next((finding for finding in findings if finding.severity == "error"), None)
    return _explained_by(cause, error, findings) if error else [cause, *findings]


def _codes(figures: RunFigures) -> list[int]:
    nodes = figures.reference.graph.nodes
    return [index for index in figures.simulation.table.rules if nodes[index].role == Role.CODES]


def _explained_by(cause: Finding, error: Finding, findings: list[Finding]) -> list[Finding]:
    """A symptom gains the cause. Any other error is the same cause, found in other words."""
    if not cause.harm:
        return findings
    others = [finding for finding in findings if finding is not error]
    if error.code not in ("feature_lost", "decision_flip"):
        return findings if cause.code == "conversion" else [cause, *others]
    where = f" The cause is in {cause.layer}." * (cause.layer != error.layer)
    message = f"{error.message}{where} {cause.message}"
    return [replace(error, message=message, remedy=cause.remedy, blamed=[cause.layer]), *others]


def _harm(run: Run) -> Harm | None:
    """A broken output, or a broken sample that is a digit worse than the rest."""
    whole, worst = run.output.digits or 0.0, worst_sample_digits(run)
    harms = [Harm(part="output", digits=whole)]
    harms += [Harm(part="sample", digits=worst)] * stands_out(worst, whole)
    return next((harm for harm in harms if is_breaking(with_health(run, harm))), None)


def _coarse_scale(graph: Graph, codes: Node, excerpt: Excerpt, harm: Harm) -> Finding:
    sizes = np.abs(excerpt.trace(codes.args[0]).real)
    lost = ((sizes > 0) & (sizes <= 0.5)).sum() / max(int((sizes > 0).sum()), 1)
    message = f"{scale_name(graph, codes)} is too coarse: {lost:.0%} of the values round to zero."
    return _finding(graph, codes, "underflow", capitalised(message), SCALE_ADVICE, harm)


def _changed_layer(
    figures: RunFigures, excerpt: Excerpt, harm: Harm | None, dominant: str | None
) -> Finding | None:
    """The twin that departs most from the original, given the original's inputs."""
    reference, graph = figures.reference, figures.reference.graph
    # A result that is near zero by chance is held against its usual size, as the output is. That
    # is smaller for samples that are small throughout.
    scales = reference.pilot.output_scales
    usual = norms(np.minimum(excerpt.against / scales, 1.0).min(0))[0]
    typical = {
        index: reference.pilot.scale(x) for x in reference.points.layers for index in x.nodes
    }

    def kept(twin: Node) -> float:
        true, own = _unmasked(figures, excerpt, twin)
        size = max(norms(true)[0], usual * typical.get(twin.index, 0.0))
        return digits(norms(own - true)[0], size, math.inf)

    twins = (node for node in graph.nodes if node.role == Role.TWIN and not node.integer)
    local = {twin: kept(twin) for twin in twins}
    named = [twin for twin in local if graph.layers[twin.layer].name == dominant]
    candidates = named if named and not harm else local
    if (twin := min(candidates, key=local.__getitem__, default=None)) is None:
        return None
    if harm and twin not in named and local[twin] > (harm.digits or 0) - math.log10(_MOST):
        return None
    if codes := _coarsest_codes(graph, twin, excerpt):
        true, own = _unmasked(figures, excerpt, twin)
        step = codes.attrs.get("scale", ("", 0.0))[1]
        if peak(own - true) <= step:  # a range ends within a step of what it was fitted to
            return _coarse_scale(graph, codes, excerpt, harm) if harm else None
        clipped = np.clip(true, own.min() - step, own.max() + step) - true
        if norms(clipped)[0] ** 2 > _MOST * norms(own - true)[0] ** 2:
            masked = twin.index in figures.measurement.masked
            reach = peak(true) if masked else figures.measurement.peaks[twin.index]
            return _narrow_range(graph, codes, reach, own, harm)
    return _departure(graph, twin, codes, local[twin], harm) if harm else None


def _unmasked(figures: RunFigures, excerpt: Excerpt, twin: Node) -> tuple[Array, Array]:
    """The original's values and the converted model's, with 0 for a mask, which dwarfs the rest."""
    true, own = (np.nan_to_num(excerpt.trace(i).real) for i in (twin.index, twin.args[0]))
    if twin.index not in figures.measurement.masked:
        return true, own
    live = true > -VANISHING
    return true * live, own * live


def _narrow_range(
    graph: Graph, codes: Node, reach: float, own: Array, harm: Harm | None
) -> Finding:
    message = (
        f"The original's values reach {number(reach)} in size, but "
        f"{scale_name(graph, codes)} clips them to {number(own.min())} to {number(own.max())}."
    )
    advice = "Quantise again, with calibration samples that cover these values."
    return _finding(graph, codes, "saturation", message, advice, harm)


def _departure(graph: Graph, twin: Node, codes: Node | None, kept: float, harm: Harm) -> Finding:
    name = graph.layers[twin.layer].name
    before = [layer.name for layer in graph.layers if layer.part_of == name]
    if before and not codes:  # with codes, those layers are only the parts of one kernel
        what = f"This layer, or {listed(before, limit=3)} before it, differs from the original"
    elif twin.attrs["source"] == "weights":
        what = "This layer's weights differ from the original's"
    else:
        what = "This layer's formula differs from the original's"
    message = f"{what}: even with exact inputs, its result keeps {kept:.1f} digits."
    advice = "Leave this layer out of the conversion, or give it a scale for each channel."
    return _finding(graph, twin, "conversion", message, advice, harm)


def _spread_out(run: Run, harm: Harm | None, sources: Sequence[SourceShare]) -> Finding | None:
    """A loss that all samples share needs no finding, since the digits show it."""
    if not harm or harm.part != "sample":
        return None
    return Finding(
        code="conversion",
        severity="error",
        layer=sources[0].layer if sources else run.output.name,
        message=f"The worst sample keeps {harm.digits:.1f} digits, and no one layer is to blame.",
        remedy="Leave the layers with the largest shares out of the conversion.",
        harm=harm,
    )


def _coarsest_codes(graph: Graph, twin: Node, excerpt: Excerpt) -> Node | None:
    """Of the roundings to codes since the last twins, that whose small values have fewest steps."""

    def steps(codes: Node) -> float:
        sizes = np.abs(excerpt.trace(codes.args[0]).real)
        return float(np.quantile(sizes[sizes > 0], _LOWER)) if sizes.any() else 0.0

    needed, found = set(twin.args), []
    for node in reversed(graph.nodes[: twin.index]):
        if node.index in needed and node.role != Role.TWIN:
            needed.update(node.args)
            found += [node] * (node.role == Role.CODES and node.size > 1)
    return min(found, key=steps, default=None)


def _finding(
    graph: Graph, node: Node, code: Code, message: str, remedy: str, harm: Harm | None
) -> Finding:
    return Finding(
        code=code,
        severity="error" if harm else "warning",
        layer=graph.layers[node.layer].name,
        message=message,
        remedy=remedy,
        harm=harm,
    )
