"""Findings as notices: the gravest first, and repeats folded into the first of their kind."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.errors import listed
from nnprec.report.document import Document, Notice, Paragraph, Tone
from nnprec.report.phrases import counted, is_exact, owner, place, trouble
from nnprec.results import Finding, Report, Run, Severity

TONES: dict[Severity, Tone] = {"error": "bad", "warning": "warning", "info": "quiet"}


@dataclass(frozen=True)
class Fold:
    """The findings of one code and severity in one run."""

    run: Run
    findings: list[Finding]


def fold(runs: Sequence[Run], everything: bool) -> list[Fold]:
    folds: dict[object, Fold] = {}
    for index, run in enumerate(runs):
        for position, finding in enumerate(run.findings):
            kind = (index, position if everything else (finding.code, finding.severity))
            folds.setdefault(kind, Fold(run, [])).findings.append(finding)
    return sorted(folds.values(), key=lambda f: list(TONES).index(f.findings[0].severity))


def notice(report: Report, fold: Fold) -> Notice:
    run, first = fold.run, fold.findings[0]
    lines = [sentence(text) for text in (first.message, first.remedy) if text]
    others = [*dict.fromkeys(f.layer for f in fold.findings if f.layer != first.layer)]
    if others:
        lines.insert(1, _likewise(run, others))
    options: list[str] = []
    if trial := next((finding.trial for finding in fold.findings if finding.trial), None):
        exact = is_exact(report, trial.digits)
        result = "is exact" if exact else f"keeps {trial.digits:.1f} digits"
        lines.append(f"Tried: the output {result} with")
        options = [f"--dtype {run.dtype}", *(f"--set {shlex.quote(s)}" for s in trial.settings)]
    title = f"{trouble(first)} in {place(run, first.layer)}, {run.dtype}"
    return Notice(first.severity, TONES[first.severity], title, lines, options)


def mention(folds: Sequence[Fold]) -> Document:
    """Findings that get no notice of their own, in a line for each severity."""
    kinds: dict[Severity, dict[str, list[str]]] = {}
    for each in folds:
        first = each.findings[0]
        kinds.setdefault(first.severity, {}).setdefault(trouble(first), []).append(each.run.dtype)
    return [
        Paragraph(
            ("Harmless here: " if severity == "info" else f"More {severity}s: ")
            + "; ".join(f"{kind} in {listed(dtypes)}" for kind, dtypes in troubles.items())
            + "."
        )
        for severity, troubles in kinds.items()
    ]


def errors_by_layer(findings: Sequence[Finding]) -> dict[str, list[str]]:
    """Each error with its remedy, as a CI service shows it."""
    errors: dict[str, list[str]] = {}
    for finding in findings:
        if finding.severity == "error":
            text = f"{trouble(finding)}: {sentence(finding.message)} {finding.remedy}"
            errors.setdefault(finding.layer, []).append(text)
    return errors


def sentence(text: str) -> str:
    """Ends with a full stop. It is not capitalised, as it may begin with a user's name."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _likewise(run: Run, layers: Sequence[str]) -> str:
    names = listed([*dict.fromkeys(owner(run, layer) for layer in layers)], limit=2)
    return f"Likewise in {names if len(names) < 60 else counted(len(layers), 'more layer')}."
