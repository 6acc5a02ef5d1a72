"""Gathers one run's findings, root causes first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.diagnose import checks, step_wording, wording
from nnprec.diagnose.blame import Cure, find_cure, sources_of
from nnprec.diagnose.cache import outlier_channels
from nnprec.diagnose.causes import find_causes
from nnprec.diagnose.conversion import with_conversion
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.severity import (
    DIGIT,
    breaks,
    digits_kept,
    first_error,
    is_costly,
    large_loss,
    ranked,
    severity_rank,
    weighed,
)
from nnprec.diagnose.suspects import Cause
from nnprec.diagnose.tensors import checkpoint_findings
from nnprec.harm import APART, FLOOR, is_broken
from nnprec.precision.rules import LookUp
from nnprec.predict.shares import shares
from nnprec.results import Code, Finding, Harm, Run, SourceShare


def diagnose(
    figures: RunFigures, run: Run, trials: bool
) -> tuple[list[Finding], list[SourceShare]]:
    """With `trials`, the remedy is tried on all the samples."""
    found, (symptoms, notes) = find_causes(figures), _checked(figures, run)
    causes = [cause for cause in found if cause.severity != "info"]
    notes = [_of_cause(figures, run, x, None) for x in found if x.severity == "info"] + notes
    if causes:  # whose findings speak of any bias
        symptoms = [symptom for symptom in symptoms if symptom.code != "biased_gradient"]
    loss, cure = _loss(figures, run), None
    if (causes or symptoms or loss) and not any(cause.hazard.in_reference for cause in causes):
        cure = find_cure(figures, found, checks.harmed_features(figures, run), trials)
    sources = sources_of(figures, run, causes, cure)

    findings = [_of_cause(figures, run, cause, cure) for cause in causes]
    findings += [_of_symptom(figures, symptom, cure) for symptom in symptoms]
    if not first_error(findings):
        findings += outlier_channels(figures, run, loss, trials)
    if loss and not first_error(findings):
        findings += checks.coarse_table(figures, loss)
    if loss and cure and cure.blame.layers and not first_error(findings):
        blamed = _of_blame(figures, run, loss, cure, sources)
        if blamed.severity == "error" or not findings:
            findings.append(blamed)
    findings = with_conversion(figures, run, [weighed(run, x) for x in findings], sources)
    findings.sort(key=lambda finding: (severity_rank(finding.severity), not is_costly(finding)))
    if (
        findings
        and cure
        and not findings[0].trial
        and (findings[0].blamed or cure.blame.loss_scale)
    ):
        findings[0] = replace(findings[0], trial=cure.trial)

    risks = _risks(figures, run, causes, findings, trials)
    return _reported(figures, [*findings, *risks, *notes]), sources


def diagnose_without_causes(
    figures: RunFigures, run: Run
) -> tuple[list[Finding], list[SourceShare]]:
    """With no experiments, for a run that meets its budget."""
    _, notes = _checked(figures, run)
    sources = shares(figures.reference.graph, figures.variances)
    mistakes = checkpoint_findings(figures, sources)
    return _reported(figures, [*mistakes, *checks.untested_limits(figures), *notes]), sources


def _checked(figures: RunFigures, run: Run) -> tuple[list[Finding], list[Finding]]:
    """The symptoms, which have a harm, and the notes."""
    found = [finding for check in checks.CHECKS for finding in check(figures, run)]
    return [x for x in found if x.harm], [x for x in found if not x.harm]


def _loss(figures: RunFigures, run: Run) -> Harm | None:
    """The digits that fixed point leaves go by the values' size, so only a ruin there is a loss."""
    ordinary = figures.ordinary_digits
    if any(keys.storage.fixed for keys in figures.simulation.table.layers):
        ordinary = min(ordinary, FLOOR + APART)
    return large_loss(run, ordinary)


def _of_cause(figures: RunFigures, run: Run, cause: Cause, cure: Cure | None) -> Finding:
    table, node = figures.simulation.table, cause.hazard.node
    worded = step_wording.cause if figures.is_step else wording.cause
    words = worded(table, cause, run, figures.reference.model.samples.count)
    harmed = tuple(run.outputs[each.position].name for each in cause.outputs)
    harm = Harm(part="sample", digits=digits_kept(cause.total), outputs=harmed)
    layer = table.graph.layers[node.owner].name
    if cause.severity == "info":
        return words.finding(cause.hazard.code, cause.severity, layer)
    if cause.hazard.in_reference:  # which no setting cures
        return words.finding(cause.hazard.code, cause.severity, layer, harm)
    if figures.is_step and cause.severity == "warning":
        harm = replace(harm, health="works")
    finding = words.finding(cause.hazard.code, cause.severity, layer, harm)
    if isinstance(table.rules.get(node.index), LookUp):  # which no format changes
        return finding
    return _with_cure(finding, cure, untried=words.remedy)


def _of_blame(
    figures: RunFigures, run: Run, loss: Harm, cure: Cure, sources: Sequence[SourceShare]
) -> Finding:
    """No single step is a hazard, but widening has found where the error starts."""
    program, layer = figures.reference.program, cure.blame.first
    source = next((each.source for each in sources if each.layer == layer), None)
    # The errors of n additions add up to sqrt(n) times one, so DIGIT^2 of them cost a digit.
    long_sums = source == "accumulate" and any(
        program.fan_in(node) >= DIGIT**2
        for node in program.live
        if node.primitive.accumulates and program.graph.layers[node.layer].name == layer
    )
    grave = is_broken(loss.digits) or breaks(run, loss)
    if figures.is_step:
        words = step_wording.growing_errors(program.graph, run, layer, long_sums)
    else:
        words = wording.growing_errors(loss, figures.ordinary_digits, long_sums)
    code: Code = "stagnation" if long_sums else "amplification"
    return _with_cure(words.finding(code, "error" if grave else "warning", layer, loss), cure)


def _of_symptom(figures: RunFigures, symptom: Finding, cure: Cure | None) -> Finding:
    """A bias only shows an error, so its finding goes to the layer that made it."""
    if symptom.code != "biased_gradient" or not (cure and cure.blame.first):
        return _with_cure(symptom, cure)
    message = step_wording.bias_from(figures.simulation.table, symptom.message, cure.blame.first)
    return _with_cure(replace(symptom, message=message, layer=cure.blame.first), cure)


def _with_cure(finding: Finding, cure: Cure | None, untried: str = "") -> Finding:
    """A decision only shows an error, so its finding goes to the layer that made the error."""
    if cure is None:
        return replace(finding, remedy=wording.sentences(wording.NO_CURE, untried))
    remedy, first = wording.sentences(cure.remedy.words, untried), cure.blame.first
    finding = replace(finding, remedy=remedy, blamed=cure.blame.layers)
    if finding.code not in ("decision_flip", "feature_lost") or first in ("", finding.layer):
        return finding
    layer = first if finding.code == "decision_flip" else finding.layer
    return replace(finding, message=wording.mostly_from(finding, first), layer=layer)


def _risks(
    figures: RunFigures,
    run: Run,
    causes: Sequence[Cause],
    findings: Sequence[Finding],
    trials: bool,
) -> Iterator[Finding]:
    """What costs few digits here, but may elsewhere. Beside a real failure it would be noise."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if all(error.blamed for error in errors) and all(x.severity != "error" for x in causes):
        yield from checks.harmless_limits(figures, [cause.hazard for cause in causes])
    if not errors:
        yield from checks.tied_scores(figures, run, trials)


def _reported(figures: RunFigures, findings: Sequence[Finding]) -> list[Finding]:
    """Reports list findings by layer, and a layer with no twin has no row."""
    heirs = {x.name: x.part_of for x in figures.reference.graph.layers if x.part_of}
    return ranked(
        replace(x, layer=heirs[x.layer], message=wording.inside(x)) if x.layer in heirs else x
        for x in findings
    )
