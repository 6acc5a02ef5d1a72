"""Where a run's error comes from, and its findings as notices.

The gravest come first, and repeats are folded into the first of their kind. A finding brings its
own words, so a new one needs no change here.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from nnprec.engine.model import GRADIENT
from nnprec.errors import counted, listed
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.harm import is_breaking
from nnprec.precision.keys import parse_dtype
from nnprec.questions.train.results import TrainingRun
from nnprec.report.document import Notice, Paragraph, Tone, grouped
from nnprec.report.phrases import is_converted, keeping, module_name, sentence
from nnprec.results import Breakdown, Finding, LayerResult, Report, Run, Severity, Trial

OWN_ERROR = "(input error)"
_TROUBLES = {  # any other finding is called by its code
    "invalid": "a NaN born",
    "cannot_run": "code that cannot run",
    "kernel_differs": "a kernel that differs",
    "vanishing_gradient": "vanishing gradients",
    "exploding_gradient": "exploding gradients",
    "biased_gradient": "a bias",
}
BREAKDOWNS: dict[Breakdown, str] = {
    "range": "values leave the format's range",
    "decision": "rounding changes a discrete decision",
    "under_a_digit": "under one digit is left",
}

_TONES: dict[Severity, Tone] = {"error": "bad", "warning": "warning", "info": "quiet"}


def owner(run: Run, name: str) -> str:
    """A layer by the user's own name for its module, where there is one."""
    layer = _layer(run, name)
    return module_of(layer) if layer else name


def module_of(layer: LayerResult) -> str:
    return in_pass(module_name(layer.module), layer) if layer.module else layer.name


def in_pass(name: str, layer: LayerResult) -> str:
    """For a module or a block that has this layer. Its steps in a backward pass count apart."""
    return f"{name} (backward)" if layer.backward else name


def line_of(layer: LayerResult) -> str:
    """Of the user's code, without its folders."""
    return PurePath(layer.line).name


def at_line(run: Run, name: str) -> str:
    """To follow the layer's `owner`."""
    layer = _layer(run, name)
    return f", at {line_of(layer)}" if layer and layer.line else ""


def _layer(run: Run, name: str) -> LayerResult | None:
    return next((layer for layer in run.layers if layer.name == name), None)


def place(run: Run, name: str) -> str:
    """`encoder.norm (Pow)` for the layer `/encoder/norm/Pow` of the module `encoder.norm`."""
    layer = _layer(run, name)
    if layer is None or name.startswith(GRADIENT):  # which has its module in its name
        return name
    module = layer.module
    if name.startswith(module):
        return module_name(name)
    return f"{module_name(module)} ({name.rpartition('/')[2] or name})"


def trouble(finding: Finding) -> str:
    return _TROUBLES.get(finding.code, finding.code.replace("_", " "))


def trouble_in(run: Run, finding: Finding) -> str:
    if finding.code == "input_error":
        return "the input's own error"
    return f"{trouble(finding)} in {owner(run, finding.layer)}"


def root_cause(run: Run | TrainingRun) -> Finding | None:
    return next((finding for finding in run.findings if finding.severity == "error"), None)


def breakage(run: Run) -> Finding | None:
    """The root cause, if some error breaks an output or a part of it."""
    errors = (finding.harm for finding in run.findings if finding.severity == "error")
    return root_cause(run) if any(map(is_breaking, errors)) else None


def module_shares(run: Run) -> dict[str, float]:
    shares: dict[str, float] = {}
    for layer in run.layers:
        module = module_of(layer)
        shares[module] = shares.get(module, 0) + (layer.error_share or 0)
    if noise := noise_share(run):  # which no format of the input's changes
        shares |= {INPUT_LAYER: max(shares[INPUT_LAYER] - noise, 0.0), OWN_ERROR: noise}
    return shares


def noise_share(run: Run) -> float:
    return sum(each.share for each in run.sources if each.source == "noise")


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
    lines = [*plain.lines, f"Tried: {outcome(report, trial)} with"]
    return replace(plain, lines=lines, options=options_for(run, trial))


def outcome(report: Report, trial: Trial) -> str:
    return f"{'every gradient' if report.step else 'the output'} {keeping(report, trial.digits)}"


def options_for(run: Run, trial: Trial) -> list[str]:
    """To paste into a shell. A run named for its `storage`, fixed<W,I>, has no such dtype."""
    has_dtype = not run.planned and parse_dtype(run.dtype) == run.dtype
    options = [f"--dtype {shlex.quote(run.dtype)}"] if has_dtype else []
    if trial.loss_scale:
        options.append(f"--train loss_scale={trial.loss_scale:.17g}")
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
        parts = [*kinds]
        if len(report.runs) > 1:
            parts = [f"{kind} in {listed([x.run.dtype for x in xs])}" for kind, xs in kinds.items()]
        lead = "Harmless here" if severity == "info" else f"More {severity}s"
        text = f"{lead}: {'; '.join(parts)}."
        if any(finding.risks_gradients for each in alike for finding in each.findings):
            text += " But the gradients may be NaN, which --gradients tests."
        yield Paragraph(text)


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
