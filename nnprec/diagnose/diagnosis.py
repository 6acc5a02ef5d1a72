"""Gathers one run's findings, root causes first."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnprec.diagnose.advice import untried_advice
from nnprec.diagnose.conversion import with_conversion
from nnprec.diagnose.cure import Cure, find_cure
from nnprec.diagnose.experiment import Cause, Experiment, Laboratory
from nnprec.diagnose.features import LostFeatures, lost_features_of
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.fixed_findings import coarse_tables, harm_of_wrapping
from nnprec.diagnose.fixed_formats import fixed_format
from nnprec.diagnose.harm import is_costly, nonfinite_samples, weighed, with_health
from nnprec.diagnose.latent import HARMLESS, UNTESTED, latent, lowest_constants, vanished_roots
from nnprec.diagnose.ranges import range_hazards
from nnprec.diagnose.scores import tied_scores
from nnprec.diagnose.sources import sources_of
from nnprec.diagnose.symptoms import changed_integers, large_loss, mismatch
from nnprec.diagnose.wording import evidence
from nnprec.engine.effort import Allowance, affordable
from nnprec.graph.nodes import Graph
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.harm import is_breaking
from nnprec.precision.rules import LookUp
from nnprec.precision.table import Table
from nnprec.predict.shares import shares
from nnprec.reference.model import ReferenceModel
from nnprec.results import Finding, Harm, Run, SourceShare

_RANK = {"error": 0, "warning": 1, "info": 2}
_MOST_SUSPECTS = 4
_MOST_OFFENDERS = 8
_LONG_SUM = 100  # n roundings add up to sqrt(n) times one, so this many cost a digit
_SUSPICIOUS = 3  # roundings' worth of error
_PLAINLY_WRONG = 30  # and what it takes for a run that was only to be predicted to be simulated


def diagnose(
    figures: RunFigures, run: Run, trials: bool
) -> tuple[list[Finding], list[SourceShare]]:
    reference, table = figures.reference, figures.simulation.table
    ordinary = figures.ordinary_digits
    causes = _causes(figures)
    features = lost_features_of(figures, run, ordinary)
    harmed = [each for each in features if each.finding.harm]
    symptoms = [*changed_integers(run), *(each.finding for each in harmed)]
    # The digits that fixed point leaves go by the values' size, so only a ruin there is a loss.
    fixed = any(keys.storage.fixed for keys in table.layers)
    loss = large_loss(run, min(ordinary, 2) if fixed else ordinary)
    cure = find_cure(figures, causes, harmed, trials) if causes or symptoms or loss else None
    sources = sources_of(figures, run, causes, cure)

    findings = [_explained(reference, table, run, cause, cure) for cause in causes]
    findings += [_with_cure(symptom, cure) for symptom in symptoms]
    if loss and all(each.severity != "error" for each in findings):
        findings += coarse_tables(figures, loss)
    if loss and cure and all(each.severity != "error" for each in findings):
        unexplained = _unexplained(reference, run, loss, ordinary, cure, sources)
        findings += [unexplained] * (not findings or unexplained.severity == "error")
    findings = [weighed(run, finding) for finding in findings]
    findings = [weighed(run, x) for x in with_conversion(figures, run, findings, harmed, sources)]
    findings.sort(key=lambda finding: (_RANK[finding.severity], not is_costly(finding)))
    if findings and cure and findings[0].blamed:
        findings[0] = replace(findings[0], trial=cure.trial)

    errors = [finding for finding in findings if finding.severity == "error"]
    curable = all(finding.blamed for finding in errors)
    if curable and all(cause.severity != "error" for cause in causes):  # else these are noise
        findings += _harmless(figures, causes)
    if not errors:
        findings += tied_scores(figures, run, trials)
    return _with_notes(figures, run, findings, features), sources


def diagnose_without_causes(
    figures: RunFigures, run: Run
) -> tuple[list[Finding], list[SourceShare]]:
    """With no experiments, for a run that meets its budget."""
    reference, table = figures.reference, figures.simulation.table
    features = lost_features_of(figures, run, figures.ordinary_digits)
    findings = latent(table, range_hazards(reference, table, figures.measurement), UNTESTED)
    sources = shares(reference.graph, figures.variances)
    return _with_notes(figures, run, findings, features), sources


def _harmless(figures: RunFigures, causes: Sequence[Cause]) -> list[Finding]:
    """Limits of range that are passed or nearly reached, of the kinds that are no cause."""
    table = figures.simulation.table
    hazards = range_hazards(figures.reference, table, figures.measurement)
    wraps = [*harm_of_wrapping(figures, hazards)]
    named = {cause.hazard.code for cause in causes} | {"saturation" for _ in wraps}
    unnamed = [x for x in [*hazards, *vanished_roots(figures)] if x.code not in named]
    return wraps + latent(table, unnamed, HARMLESS)


def _with_notes(
    figures: RunFigures, run: Run, findings: Sequence[Finding], features: Sequence[LostFeatures]
) -> list[Finding]:
    table = figures.simulation.table
    notes = [*lowest_constants(table), *(x.finding for x in features if not x.finding.harm)]
    notes += [*figures.reference.model.findings, *filter(None, [mismatch(run)])]
    return ranked(_in_reported_layers(table.graph, [*findings, *notes]))


def _in_reported_layers(graph: Graph, findings: Sequence[Finding]) -> list[Finding]:
    """Reports list findings by layer, and a layer with no twin has no row."""
    heirs = {layer.name: layer.part_of for layer in graph.layers if layer.part_of}
    return [
        replace(x, layer=heirs[x.layer], message=f"{x.message} This happens in {x.layer}.")
        if x.layer in heirs
        else x
        for x in findings
    ]


def ranked(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _RANK[finding.severity])


def _causes(figures: RunFigures) -> list[Cause]:
    """Of the errors of the worst samples, and of the worst in which each limit is passed."""
    reference, laboratory = figures.reference, Laboratory(figures)
    unit = laboratory.unit
    threshold = min(_SUSPICIOUS * unit, 0.3) if figures.errors else min(_PLAINLY_WRONG * unit, 0.9)
    worst, offenders = (
        [sample for error, sample in pairs if error > threshold]
        for pairs in (figures.worst_samples()[:_MOST_SUSPECTS], figures.offenders())
    )
    count = affordable(Allowance.CAUSES, reference.program.work, _MOST_SUSPECTS, 1)
    chosen = dict.fromkeys([*worst[:count], *offenders[:_MOST_OFFENDERS]])
    reference.shortcuts.note(Allowance.CAUSES, len(chosen), len({*worst, *chosen}))
    reference.executor.announce("Finding causes")
    costliest: dict[tuple[str, int], Cause] = {}
    causes = [cause for sample in chosen for cause in Experiment(laboratory, sample).causes()]
    for cause in sorted(causes, key=lambda cause: (_RANK[cause.severity], -cause.harm)):
        hazard = cause.hazard
        if hazard.too_large and fixed_format(figures.simulation.table, hazard.node):
            # Users size a format by this figure, so it is the largest of all samples.
            peak = figures.measurement.peaks.get(hazard.node.index, 0.0) * (not hazard.negative)
            cause = replace(cause, hazard=replace(hazard, size=max(hazard.size, peak)))
        # A loop stalls at another step in each sample, for the one reason.
        costliest.setdefault((hazard.code, -1 if hazard.is_stall else hazard.node.layer), cause)
    return sorted(costliest.values(), key=lambda c: (_RANK[c.severity], c.hazard.node.index))


def _explained(
    reference: ReferenceModel, table: Table, run: Run, cause: Cause, cure: Cure | None
) -> Finding:
    def kept(error: float) -> float:
        return max(-math.log10(error), 0) + 0.0

    samples, hazard = reference.model.samples.count, cause.hazard
    broken = nonfinite_samples(run)
    if math.isinf(cause.error):
        which = f" in {broken:,} of {samples:,} samples" if samples > 1 and broken else ""
        consequence = f"The output is NaN or infinite{which}."
    else:
        whose = f"The output of sample {cause.sample}" if samples > 1 else "The output"
        instead = f" instead of {kept(cause.ordinary):.1f}" if cause.ordinary < 1 else ""
        consequence = f"{whose} keeps {kept(cause.error):.1f} digits{instead}."
    if cause.others and hazard.too_large:
        consequence += f" It happens again in {cause.others} later layer{'s' * (cause.others > 1)}."
    finding = Finding(
        code=hazard.code,
        severity=cause.severity,
        layer=table.graph.layers[hazard.node.layer].name,
        message=f"{evidence(table, hazard)}. {consequence}",
        remedy="",
        harm=Harm(part="sample", digits=kept(cause.harm)),
    )
    if isinstance(table.rules.get(hazard.node.index), LookUp):  # which no format changes
        return replace(finding, remedy=untried_advice(table, hazard))
    return _with_cure(finding, cure, untried_advice(table, hazard))


def _with_cure(finding: Finding, cure: Cure | None, untried: str = "") -> Finding:
    """A decision only shows an error, so its finding goes to the layer that made the error."""
    if cure is None:
        return replace(finding, remedy=f"No wider format helps. {untried}".strip())
    finding = replace(
        finding, remedy=f"{cure.remedy.words} {untried}".strip(), blamed=cure.blame.layers
    )
    if finding.code not in ("decision_flip", "feature_lost") or cure.blame.first == finding.layer:
        return finding
    message = f"{finding.message} Rounding in {cure.blame.first} does most of it."
    layer = cure.blame.first if finding.code == "decision_flip" else finding.layer
    return replace(finding, message=message, layer=layer)


def _unexplained(
    reference: ReferenceModel,
    run: Run,
    loss: Harm,
    ordinary: float,
    cure: Cure,
    sources: Sequence[SourceShare],
) -> Finding:
    """No single step is a hazard, but widening has found where the error starts."""
    layer = cure.blame.first
    source = next((each.source for each in sources if each.layer == layer), None)
    sums = (n for n in reference.program.live if n.op in ACCUMULATIONS)
    terms = (
        reference.program.fan_in(n) for n in sums if reference.graph.layers[n.layer].name == layer
    )
    long = source == "accumulate" and max(terms, default=0) >= _LONG_SUM
    growth = "add up over its long sums" if long else "grow on the way to the output"
    whose = "The output" if loss.part == "output" else "The worst sample"
    grave = is_breaking(loss) or is_breaking(with_health(run, loss))  # by digits, or by health
    finding = Finding(
        code="stagnation" if long else "amplification",
        severity="error" if grave else "warning",
        layer=layer,
        message=f"This layer's rounding errors {growth}. {whose} keeps {loss.digits:.1f} digits, "
        f"where one rounding leaves {ordinary:.1f}.",
        remedy="",
        harm=loss,
    )
    return _with_cure(finding, cure)
