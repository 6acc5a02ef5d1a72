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
from nnprec.analysis.summary import kept_digits
from nnprec.analysis.sweep import Progress, Reading, Sweep
from nnprec.engine.table import Table

_RANK = {"error": 0, "warning": 1, "info": 2}
_EXPERIMENT_WORK = 2e8
_MOST_SUSPECTS = 4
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
    hazards = range_hazards(subject, table, found.peaks)
    if found.measured:
        causes = _causes(subject, reading)
        findings = [_explained(subject, table, run, cause) for cause in causes]
        culprits = [cause.hazard for cause in causes if cause.severity == "error"]
    else:
        causes, culprits = [], _foreseen(subject, hazards, run)
        findings = [
            _finding(table, h, "error", "The output is predicted to be lost.") for h in culprits
        ]
    trial = trials and causes and try_remedies(subject, table, found.peaks, causes, progress)
    if trial and (trial.digits > kept_digits(run.output) or not run.output.nonfinite_samples):
        findings[0] = replace(findings[0], trial=trial)

    findings += _latent(table, hazards, [*culprits, *(cause.hazard for cause in causes)])
    if found.measured:
        findings += filter(None, map(lost_feature, run.outputs, reading.outputs))
        findings += filter(None, [mismatch(run)])
    findings.sort(key=lambda finding: _RANK[finding.severity])
    return findings, _overflow_share(subject, found, reading, culprits)


def _causes(subject: Subject, reading: Reading) -> list[Cause]:
    """Of the worst samples' errors. A hazard that does harm puts its samples among those."""
    count = len(subject.layers)
    laboratory = Laboratory(subject, reading.simulation, reading.tally.medians[count:])
    errors, samples = (x[count:, :_MOST_SUSPECTS].ravel() for x in reading.tally.worst_samples())
    suspects: dict[int, float] = {}
    for position in np.argsort(-errors, kind="stable"):
        if errors[position] > min(_SUSPICIOUS * laboratory.unit, 0.3):
            suspects.setdefault(int(samples[position]), float(errors[position]))
    affordable = min(max(int(_EXPERIMENT_WORK / subject.program.work), 1), _MOST_SUSPECTS)
    causes = [
        cause
        for sample, error in list(suspects.items())[:affordable]
        for cause in Experiment(laboratory, sample, error).causes()
    ]
    causes.sort(key=lambda cause: (_RANK[cause.severity], cause.hazard.node.index))
    first_of_each: dict[tuple[str, int], Cause] = {}
    for cause in causes:
        first_of_each.setdefault((cause.hazard.code, cause.hazard.node.layer), cause)
    return list(first_of_each.values())


def _foreseen(subject: Subject, hazards: list[Hazard], run: Run) -> list[Hazard]:
    """Without a measurement, the likeliest cause of an output that is predicted to be lost."""
    real = [hazard for hazard in hazards if hazard.code != "low_headroom"]
    real.sort(key=lambda hazard: hazard.node.index in subject.maskable)
    return real[:1] if kept_digits(run.output) < 0.5 else []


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
    if math.isinf(cause.error) and broken:
        which = f" in {broken:,} of {samples:,} samples" if samples > 1 else ""
        consequence = f"The output is NaN or infinite{which}."
    else:
        whose = f"The output of sample {cause.sample}" if samples > 1 else "The output"
        instead = f" instead of {kept(cause.ordinary)}" if cause.ordinary < 1 else ""
        consequence = f"{whose} keeps {kept(cause.error)} digits{instead}."
    if cause.others and cause.hazard.too_large:
        consequence += f" It happens again in {cause.others} later layer{'s' * (cause.others > 1)}."
    return _finding(table, cause.hazard, cause.severity, consequence)


def _latent(table: Table, hazards: list[Hazard], harmful: list[Hazard]) -> list[Finding]:
    """Limits that are passed with no harm, or nearly reached. Beside real harm, they are noise."""
    if harmful:
        return []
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
    subject: Subject, found: Sweep, reading: Reading, culprits: list[Hazard]
) -> tuple[int, float] | None:
    """The part of the error that the first-order sum does not account for."""
    ranged = [hazard for hazard in culprits if hazard.code not in ("cancellation", "stagnation")]
    if not ranged:
        return None
    scales = np.array([subject.scales[point.nodes[0]] for point in subject.outputs])
    with np.errstate(over="ignore"):
        total = float(((reading.predicted[len(subject.layers) :] / scales) ** 2).sum())
    linear = sum(reading.variances.values())
    return ranged[0].node.index, max(1 - linear / total, 0.0) if total else 1.0
