"""Findings as notices: the gravest first, and repeats folded into the first of their kind."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnprec.errors import listed
from nnprec.report.causes import owner, place, trouble
from nnprec.report.document import Notice, Paragraph, Tone
from nnprec.report.grouping import grouped
from nnprec.report.phrases import counted, is_exact, sentence
from nnprec.report.subjects import is_converted
from nnprec.results import Finding, Report, Run, Severity, Trial

_TONES: dict[Severity, Tone] = {"error": "bad", "warning": "warning", "info": "quiet"}


@dataclass(frozen=True)
class Fold:
    """The findings of one code and severity in one run."""

    run: Run
    findings: list[Finding]

    @property
    def severity(self) -> Severity:
        return self.findings[0].severity


def fold(runs: Sequence[Run], everything: bool) -> list[Fold]:
    """With `everything`, each finding is a fold of its own."""
    folds = (
        Fold(run, alike)
        for run in runs
        for alike in grouped(run.findings, id if everything else _kind).values()
    )
    return sorted(folds, key=lambda each: list(_TONES).index(each.severity))


def error_notices(report: Report, everything: bool) -> list[Notice]:
    """With `everything`, the lesser findings too."""
    folds = fold(report.runs, everything)
    return [notice(report, each) for each in folds if everything or each.severity == "error"]


def notice(report: Report, fold: Fold) -> Notice:
    run, first = fold.run, fold.findings[0]
    others = ""
    if layers := other_layers(fold.findings):
        names = listed([*dict.fromkeys(owner(run, layer) for layer in layers)], limit=2)
        others = names if len(names) < 60 else counted(len(layers), "more layer")
    plain = describe(first, located(report, run, first.layer), others)
    trial = next((finding.trial for finding in fold.findings if finding.trial), None)
    if trial is None:
        return plain
    lines = [*plain.lines, f"Tried: the output {outcome(report, trial)} with"]
    return replace(plain, lines=lines, options=options_for(run, trial))


def outcome(report: Report, trial: Trial) -> str:
    return "is exact" if is_exact(report, trial.digits) else f"keeps {trial.digits:.1f} digits"


def options_for(run: Run, trial: Trial) -> list[str]:
    """To paste into a shell."""
    options = [] if run.planned else [f"--dtype {shlex.quote(run.dtype)}"]
    return options + [f"--set {shlex.quote(setting)}" for setting in trial.settings]


def located(report: Report, run: Run, layer: str) -> str:
    """For a notice's title."""
    alone = (run.planned or is_converted(report, run)) and len(report.runs) == 1
    return place(run, layer) if alone else f"{place(run, layer)}, {run.dtype}"


def describe(finding: Finding, where: str, others: str, options: Sequence[str] = ()) -> Notice:
    """`others` names the other layers that have the same finding, if any do."""
    lines = filter(None, (finding.message, others and f"Likewise in {others}.", finding.remedy))
    what = f"{trouble(finding)} in {where}"
    return Notice(
        finding.severity, _TONES[finding.severity], what, [*map(sentence, lines)], options
    )


def other_layers(findings: Sequence[Finding]) -> list[str]:
    """Those besides the first finding's, once each."""
    return [*dict.fromkeys(finding.layer for finding in findings)][1:]


def mention(report: Report, folds: Sequence[Fold]) -> Iterator[Paragraph]:
    """Findings that get no notice of their own, in a line for each severity."""
    for severity, alike in grouped(folds, lambda each: each.severity).items():
        kinds = grouped(alike, lambda each: trouble(each.findings[0]))
        parts = (
            kind + f" in {listed([x.run.dtype for x in xs])}" * (len(report.runs) > 1)
            for kind, xs in kinds.items()
        )
        lead = "Harmless here" if severity == "info" else f"More {severity}s"
        yield Paragraph(f"{lead}: {'; '.join(parts)}.")


def errors_by_layer(findings: Sequence[Finding]) -> dict[str, list[str]]:
    """Each error with its remedy, as a CI service shows it."""
    errors = grouped((x for x in findings if x.severity == "error"), lambda x: x.layer)
    return {
        layer: [f"{trouble(x)}: {sentence(x.message)} {x.remedy}" for x in alike]
        for layer, alike in errors.items()
    }


def codes(findings: Sequence[Finding]) -> str:
    """For a spreadsheet: `error:overflow info:underflow`."""
    return " ".join(f"{finding.severity}:{finding.code}" for finding in findings)


def _kind(finding: Finding) -> object:
    return finding.code, finding.severity
