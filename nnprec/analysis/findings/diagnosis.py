"""Gathers one run's findings, root causes first."""

import math
from dataclasses import replace

import numpy as np

from nnprec.analysis.findings.experiment import Cause, Experiment, Laboratory
from nnprec.analysis.findings.hazards import Hazard, evidence, format_at, number, step_name
from nnprec.analysis.findings.ranges import range_hazards
from nnprec.analysis.findings.remedies import advice, try_remedies
from nnprec.analysis.findings.symptoms import lost_feature, mismatch
from nnprec.analysis.results import Finding, Run, Severity
from nnprec.analysis.subject import Subject
from nnprec.analysis.sweep import Reading, Sweep
from nnprec.engine.progress import Progress
from nnprec.engine.table import Table

_RANK = {"error": 0, "warning": 1, "info": 2}
_EXPERIMENT_WORK = 2e8
_MOST_SUSPECTS = 4
_MOST_OFFENDERS = 8
_MOST_OF_A_KIND = 3
_SUSPICIOUS = 3  # roundings' worth of error


def diagnose(
    subject: Subject,
    found: Sweep,
    reading: Reading,
    run: Run,
    progress: Progress | None,
    trials: bool,
) -> tuple[list[Finding], tuple[int, float] | None]:
    """The findings; and if a limit of range ruins the output, its node and share of the error."""
    table = reading.simulation.table
    causes = _causes(subject, reading)
    findings = [_explained(subject, table, run, cause) for cause in causes]
    culprits = [cause.hazard for cause in causes if cause.severity == "error"]
    if causes and trials and found.measured:
        trial = try_remedies(subject, table, found.peaks, causes, progress)
        findings[0] = replace(findings[0], trial=trial)
    if not culprits:  # beside real harm, limits that are passed with none are noise
        named = {cause.hazard.code for cause in causes}
        hazards = range_hazards(subject, table, found.peaks)
        findings += _latent(table, [hazard for hazard in hazards if hazard.code not in named])
    if found.measured:
        findings += filter(None, map(lost_feature, run.outputs, reading.outputs))
        findings += filter(None, [mismatch(run)])
    findings.sort(key=lambda finding: _RANK[finding.severity])
    return findings, _overflow_share(subject, reading, culprits)


def _causes(subject: Subject, reading: Reading) -> list[Cause]:
    """Of the errors of the worst samples, and of the worst in which each limit is passed."""
    count = len(subject.layers)
    laboratory = Laboratory(subject, reading.simulation, reading.tally.medians[count:])
    errors, samples = (x[count:, :_MOST_SUSPECTS].ravel() for x in reading.tally.worst_samples)
    affordable = min(max(int(_EXPERIMENT_WORK / subject.program.work), 1), _MOST_SUSPECTS)
    worst = sorted(zip(errors.tolist(), samples.tolist(), strict=True), key=lambda x: -x[0])
    offenders = sorted(set(reading.offenders.values()), reverse=True)
    threshold = min(_SUSPICIOUS * laboratory.unit, 0.3)
    suspects = [*worst[:affordable], *offenders[:_MOST_OFFENDERS]]
    chosen = dict.fromkeys(sample for error, sample in suspects if error > threshold)
    costliest: dict[tuple[str, int], Cause] = {}
    causes = [cause for sample in chosen for cause in Experiment(laboratory, sample).causes()]
    for cause in sorted(causes, key=lambda cause: (_RANK[cause.severity], -cause.error)):
        costliest.setdefault((cause.hazard.code, cause.hazard.node.layer), cause)
    return sorted(costliest.values(), key=lambda c: (_RANK[c.severity], c.hazard.node.index))


def _finding(table: Table, hazard: Hazard, severity: Severity, consequence: str) -> Finding:
    words = evidence(table, hazard)
    return Finding(
        code=hazard.code,
        severity=severity,
        layer=table.graph.layers[hazard.node.layer].name,
        message=f"{words if words.startswith(hazard.node.op) else words[0].upper() + words[1:]}. "
        + consequence,
        remedy=advice(table, hazard),
    )


def _explained(subject: Subject, table: Table, run: Run, cause: Cause) -> Finding:
    def kept(error: float) -> str:
        return f"{max(-math.log10(error), 0) + 0:.1f}"

    samples = subject.model.samples.count
    broken = max(output.nonfinite_samples or 0 for output in run.outputs)
    if math.isinf(cause.error):
        which = f" in {broken:,} of {samples:,} samples" if samples > 1 and broken else ""
        consequence = f"The output is NaN or infinite{which}."
    else:
        whose = f"The output of sample {cause.sample}" if samples > 1 else "The output"
        instead = f" instead of {kept(cause.ordinary)}" if cause.ordinary < 1 else ""
        consequence = f"{whose} keeps {kept(cause.error)} digits{instead}."
    if cause.others and cause.hazard.too_large:
        consequence += f" It happens again in {cause.others} later layer{'s' * (cause.others > 1)}."
    return _finding(table, cause.hazard, cause.severity, consequence)


def _latent(table: Table, hazards: list[Hazard]) -> list[Finding]:
    """Limits that are passed with no harm, or nearly reached."""
    findings: dict[tuple[str, int], Finding] = {}
    for hazard in hazards:
        if sum(code == hazard.code for code, _ in findings) < _MOST_OF_A_KIND:
            findings.setdefault((hazard.code, hazard.node.layer), _harmless(table, hazard))
    return list(findings.values())


def _harmless(table: Table, hazard: Hazard) -> Finding:
    finding = _finding(table, hazard, "info", "With these inputs it costs the output little.")
    if hazard.code != "low_headroom":
        return finding
    format, step = format_at(table, hazard.node), step_name(table.graph, hazard.node)
    message = (
        f"Only a factor of {format.largest / hazard.size:.1f} is left before {step}, "
        f"now {number(hazard.size)}, overflows {format.name}."
    )
    return replace(finding, severity="warning", message=message)


def _overflow_share(
    subject: Subject, reading: Reading, culprits: list[Hazard]
) -> tuple[int, float] | None:
    """The part of the error that the first-order sum does not account for."""
    ranged = [hazard for hazard in culprits if hazard.code not in ("cancellation", "stagnation")]
    if not ranged:
        return None
    scales = np.array([subject.scales[point.nodes[0]] for point in subject.outputs])
    with np.errstate(over="ignore"):
        total = float(((reading.predicted[len(subject.layers) :] / scales) ** 2).sum())
    linear = sum(reading.variances.values())
    return ranged[0].node.index, max(1 - linear / total, 0.0) if 0 < total < math.inf else 1.0
