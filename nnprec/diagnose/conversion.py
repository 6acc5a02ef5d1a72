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
from nnprec.diagnose.harm import is_breaking, with_health
from nnprec.diagnose.hazards import number, scale_name
from nnprec.errors import listed
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms, peak
from nnprec.results import Code, Finding, Harm, Run, SourceShare

_MOST = 0.5


def with_conversion(
    figures: RunFigures,
    run: Run,
    findings: Sequence[Finding],
    features: Sequence[LostFeatures],
    sources: Sequence[SourceShare],
) -> list[Finding]:
    """Explains the errors that no wider format cures, and finds those that only the file causes."""
    reference, graph = figures.reference, figures.reference.graph
    codes = [i for i in figures.simulation.table.rules if graph.nodes[i].role == Role.CODES]
    errors = [finding for finding in findings if finding.severity == "error"]
    if not (figures.errors and (codes or graph.original)) or any(x.blamed for x in errors):
        return list(findings)
    harm = errors[0].harm if errors else _harm(run)
    dominant = sources[0].layer if sources and sources[0].share >= _MOST else None
    if not (harm or (dominant and graph.original)):
        return list(findings)

    worst = figures.worst_samples()[0][1] // graph.rows
    evaluations = figures.worst_evaluations([]) if features else [worst]
    excerpt = Excerpt(reference, figures.measurement.typical.yardstick, sorted(evaluations))
    ablation = Ablation(figures.simulation, excerpt, features, figures.simulation.unit_error, 0.0)
    cause: Finding | None
    if harm and (culprit := ablation.harmful_alone(codes)) is not None:
        cause = _coarse_scale(graph, graph.nodes[culprit], excerpt, harm)
    else:
        cause = _changed_layer(graph, excerpt, harm, dominant) or _spread_out(run, harm, sources)
    excerpt.trace.close()
    if cause is None or (errors and not cause.harm):
        return list(findings)
    if not errors:
        return [cause, *findings]
    others = [x for x in findings if x is not errors[0]]
    own = errors[0].message if errors[0].code in ("feature_lost", "decision_flip") else ""
    if not own:  # it is the same cause, which an experiment has found in other words
        return [cause, *others] if cause.code != "conversion" else list(findings)
    where = f" The cause is in {cause.layer}." * (cause.layer != errors[0].layer)
    explained = f"{own}{where} {cause.message}"
    found = replace(errors[0], message=explained, remedy=cause.remedy, blamed=[cause.layer])
    return [found, *others]


def in_reported_layers(graph: Graph, findings: Sequence[Finding]) -> list[Finding]:
    """Reports list findings by layer, and a layer with no twin has no row."""
    heirs = {layer.name: layer.part_of for layer in graph.layers if layer.part_of}
    return [
        replace(x, layer=heirs[x.layer], message=f"{x.message} This happens in {x.layer}.")
        if x.layer in heirs
        else x
        for x in findings
    ]


def _harm(run: Run) -> Harm | None:
    """A broken output, or a broken sample that is a digit worse than the rest."""
    whole = run.output.digits or 0.0
    worst = min(output.worst_sample_digits or 0.0 for output in run.outputs)
    harms = [Harm(part="output", digits=whole)]
    harms += [Harm(part="sample", digits=worst)] * (worst <= whole - 1)
    return next((harm for harm in harms if is_breaking(with_health(run, harm))), None)


def _coarse_scale(graph: Graph, codes: Node, excerpt: Excerpt, harm: Harm) -> Finding:
    sizes = np.abs(excerpt.trace(codes.args[0]).real)
    lost = ((sizes > 0) & (sizes <= 0.5)).sum() / max(int((sizes > 0).sum()), 1)
    message = f"{scale_name(graph, codes)} is too coarse: {lost:.0%} of the values round to zero."
    return _finding(graph, codes, "underflow", message[0].upper() + message[1:], SCALE_ADVICE, harm)


def _changed_layer(
    graph: Graph, excerpt: Excerpt, harm: Harm | None, dominant: str | None
) -> Finding | None:
    """The twin that departs most from the original, given the original's inputs."""

    def kept(twin: Node) -> float:
        true = excerpt.trace(twin.index).real
        own = excerpt.trace(twin.args[0]).real
        return digits(norms(np.nan_to_num(own - true))[0], norms(np.nan_to_num(true))[0], math.inf)

    twins = (node for node in graph.nodes if node.role == Role.TWIN and not node.integer)
    local = {twin: kept(twin) for twin in twins}
    named = [twin for twin in local if graph.layers[twin.layer].name == dominant]
    if (twin := min((not harm and named) or local, key=local.__getitem__, default=None)) is None:
        return None
    if harm and twin not in named and local[twin] > (harm.digits or 0) - math.log10(_MOST):
        return None
    true, own = (excerpt.trace(i).real for i in (twin.index, twin.args[0]))
    codes, error = _codes_before(graph, twin), norms(own - true)[0]
    step = codes.attrs.get("scale", ("", 0.0))[1] if codes else 0.0
    if codes and peak(own - true) <= step:  # a range ends within a step of what it was fitted to
        return _coarse_scale(graph, codes, excerpt, harm) if harm else None
    clipped = np.clip(true, own.min() - step, own.max() + step) - true
    if codes and norms(clipped)[0] ** 2 > _MOST * error**2:
        covered = f"{number(own.min())} to {number(own.max())}"
        message = (
            f"The original's values reach {number(peak(true))} in size, but "
            f"{scale_name(graph, codes)} clips them to {covered}."
        )
        advice = "Quantise again, with calibration samples that cover these values."
        return _finding(graph, codes, "saturation", message, advice, harm)
    what = "weights differ" if twin.attrs["source"] == "weights" else "formula differs"
    what = f"This layer's {what} from the original's"
    name = graph.layers[twin.layer].name
    before = [layer.name for layer in graph.layers if layer.part_of == name]
    if before and not codes:  # with codes, those layers are only the parts of one kernel
        what = f"This layer, or {listed(before, limit=3)} before it, differs from the original"
    message = f"{what}: even with exact inputs, its result keeps {local[twin]:.1f} digits."
    advice = "Leave this layer out of the conversion, or give it a scale for each channel."
    return _finding(graph, twin, "conversion", message, advice, harm) if harm else None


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


def _codes_before(graph: Graph, twin: Node) -> Node | None:
    """The last rounding to codes since the twins before this one."""
    needed = set(twin.args)
    for node in reversed(graph.nodes[: twin.index]):
        if node.index in needed and node.role == Role.CODES:
            return node
        if node.index in needed and node.role != Role.TWIN:
            needed.update(node.args)
    return None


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
