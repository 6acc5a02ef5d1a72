"""The report of `analyze`. The reports of compare, check, plan and verify extend it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nnprec.harm import is_judged
from nnprec.report.answer import answer, fan_in
from nnprec.report.assumptions import assumption_lines, assumptions
from nnprec.report.document import Document, Gallery, Heading, Paragraph, Picture, grouped
from nnprec.report.findings import BREAKDOWNS, codes, errors_by_layer, fold, mention, notice, owner
from nnprec.report.gradients import (
    gradient_rows,
    gradient_table,
    gradients_by_dtype,
    limits_scale,
    loss_of,
    projection_caveat,
    safe_scales,
)
from nnprec.report.inputs import about_input
from nnprec.report.layers import (
    kind_table,
    largest_shares,
    layer_table,
    outline,
    pass_of,
    pass_table,
)
from nnprec.report.output_errors import output_errors
from nnprec.report.phrases import (
    best_digits,
    counts_from_storage,
    figure,
    keeping,
    least_agreement,
    percent,
    rounds_nothing,
    size,
    subject,
    vector_outputs,
)
from nnprec.report.positions import by_position
from nnprec.report.presentable import JunitCase, JunitSuite, Presentable, Record
from nnprec.report.tensors import tensor_table, tensor_verdict
from nnprec.results import LayerResult, OutputResult, Report, Run

_BLOCKS = 40  # rows of a large model, divided among the runs' tables
_LEAST_BLOCKS = 10
_NOTICES = 4  # warnings fill up to this many; errors are all shown

_FIGURES = (  # the columns that follow the digits and their interval
    "digits_stderr worst_sample_digits lost_digits added_lost_digits predicted_digits noise_gain "
    "error_share nonfinite_samples"
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Analysis(Presentable, Report):
    """The digits that each layer keeps in each dtype, and why."""

    assumptions: list[str] = field(default_factory=list)

    def document(self, everything: bool = False) -> Document:
        document: Document = [answer(self, run) for run in self.runs]
        document += self.caveats()
        document += self._gradients(everything) if self.step else self._layers(everything)
        folds = fold(self.runs, everything)
        errors = sum(each.severity == "error" for each in folds)
        grave = [each for each in folds if each.severity != "info"]
        shown = folds if everything else grave[: max(errors, _NOTICES)]
        document += [notice(self, each) for each in shown]
        document += mention(self, folds[len(shown) :])
        return document + self.closing(everything)

    def _gradients(self, everything: bool) -> Document:
        """A large model's tables of gradients are given once, with a column for each dtype."""
        document, tables = about_input(self, everything), gradient_rows(self.runs, everything)
        if len(self.runs) > 1 and tables[0].title != "gradient":
            document, tables = document + gradients_by_dtype(self, everything), []
        for run in self.runs:
            document.append(Heading(subject(self, run), _step_summary(self, run)))
            document += [gradient_table(self, run, x) for x in tables]
            document += pass_table(run)
            if everything:
                document.append(layer_table(self, run, outline([run], None)))
            document += _unpredicted(run)
        return document

    def _layers(self, everything: bool) -> Document:
        document = [*output_errors(self, everything), *about_input(self, everything)]
        document += by_position(self)
        limit = None if everything else max(_BLOCKS // len(self.runs), _LEAST_BLOCKS)
        for run in self.runs:
            own = outline([run], limit)
            document += tensor_table(run, everything)
            document += [Heading(subject(self, run), _summary(self, run))]
            document.append(layer_table(self, run, own))
            if own.kinds:
                document += largest_shares(run, own.rows)
            document += _unpredicted(run)
        document += kind_table(self, outline(self.runs, limit).kinds)
        return document + fan_in(self)

    def caveats(self) -> Document:
        """What follows the answer in every report of one model."""
        return [*projection_caveat(self), *tensor_verdict(self)]

    def closing(self, everything: bool) -> Document:
        lines = assumption_lines(self, everything)
        return [Gallery(self._pictures), *assumptions(lines, everything)]

    def records(self) -> Sequence[Record]:
        return [record for run in self.runs for record in self._records(run)]

    def suites(self) -> Sequence[JunitSuite]:
        suites = []
        for run in self.runs:
            failures = self.failures(run)
            shown: Sequence[LayerResult] = run.layers
            if self.is_of_steps:  # which have thousands of layers
                rows = _with_outputs(run)
                shown = [x for x in rows if isinstance(x, OutputResult) or x.name in failures]
            cases = [_case(x, failures.get(x.name, ())) for x in shown]
            suites.append(JunitSuite(run.dtype, cases, run.label))
        return suites

    @property
    def is_of_steps(self) -> bool:
        return self.step is not None

    def failures(self, run: Run) -> Mapping[str, Sequence[str]]:
        """What a CI service should show in red, by layer."""
        return errors_by_layer(run.findings)

    def _records(self, run: Run) -> list[Record]:
        return _layer_records(run, self.failures(run), self.is_of_steps)

    def _pictures(self) -> Sequence[Picture]:
        from nnprec.report.pictures.analysis import analysis_pictures

        return analysis_pictures(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Ruling(Analysis):
    """A report that passes or fails."""

    passed: bool

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """For a test: fails it with the report as the message."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.passed:
            raise AssertionError(self.to_text())


def _unpredicted(run: Run) -> Document:
    reasons = ("range", "decision")
    first = next((layer for layer in run.layers if layer.beyond_first_order in reasons), None)
    if first is None or first.beyond_first_order is None:
        return []
    why = f"in {owner(run, first.name)}, {BREAKDOWNS[first.beyond_first_order]}"
    return [Paragraph(f"n/a: a first-order prediction does not hold, since {why}.")]


def _one_rounding(report: Report, run: Run) -> list[str]:
    if rounds_nothing(run) or not counts_from_storage(report, run):
        return []
    return [f"one rounding leaves {run.format_digits:.2f} digits"]


def _summary(report: Report, run: Run) -> str:
    parts = _one_rounding(report, run)
    weights = f", {size(run.weight_bytes)} of it weights" if run.weight_bytes else ""
    parts.append(size(run.bytes) + weights)
    if run.cache_bytes:
        parts.append(f"{size(round(run.cache_bytes))} of cache a token")
    if rounds_nothing(run):
        parts = ["no rounding but what is set" if run.qualifier else "no rounding"]
    agreement = least_agreement(run)
    if agreement is not None and not vector_outputs(run):  # or it is in the answer
        parts.append(f"agreement {percent(agreement, 1)}")
    parts += [f"{percent(y.agreement, 1)} of {y.tensor} unchanged" for y in run.integer_outputs]
    return "; ".join(parts)


def _step_summary(report: Report, run: Run) -> str:
    parts = _one_rounding(report, run)
    if (loss := loss_of(run)) and (digits := loss.digits) is not None:
        kept = "is not finite" if loss.nonfinite_samples else keeping(report, digits, 2)
        parts.append(f"the loss {kept}")
    if limits_scale(run.loss_scale_range):
        parts.append(f"loss scales {safe_scales(run)} are safe")
    return "; ".join(parts)


def _with_outputs(run: Run) -> list[LayerResult]:
    """A layer's outputs stand for it. One kernel may give several gradients."""
    outputs = grouped(run.outputs, lambda output: output.name)
    return [x for layer in run.layers for x in outputs.get(layer.name, [layer])]


def _case(layer: LayerResult, failures: Sequence[str]) -> JunitCase:
    name, kept = layer.name, f"{figure(best_digits(layer))} digits"
    if isinstance(layer, OutputResult):
        name, kept = layer.tensor, kept if is_judged(layer) else "not judged"
    return JunitCase(name, failures, kept)


def _layer_records(run: Run, failures: Mapping[str, Sequence[str]], is_step: bool) -> list[Record]:
    outputs = {output.name: output for output in run.outputs}
    rows = [(layer, outputs.get(layer.name)) for layer in run.layers]
    if is_step:
        rows = [(x, x if isinstance(x, OutputResult) else None) for x in _with_outputs(run)]
    findings = grouped(run.findings, lambda finding: finding.layer)
    return [
        {
            "dtype": run.dtype,
            **_figures(layer),
            "output": output.tensor if output else None,
            "agreement": output.agreement if output else None,
            "findings": codes(findings.get(layer.name, ())),
            "failures": " ".join(failures.get(layer.name, ())),
            "label": run.label,
            "bytes": run.bytes,
            "max_abs_error": layer.max_abs_error,
            "rms_error": layer.rms_error,
            "measured_noise_gain": layer.measured_noise_gain,
            "weight_bytes": run.weight_bytes,
            **_vector_figures(output),
            "mean_error": layer.mean_error,
            "logprob_error": output.logprob_error if output else None,
            **({"cache_bytes": run.cache_bytes} if run.cache_bytes else {}),
            **(_in_range(layer, output) if run.worst_case else {}),
            **(_in_step(layer, output) if is_step else {}),
        }
        for layer, output in rows
    ]


def _in_step(layer: LayerResult, output: OutputResult | None) -> Record:
    figures = {name: getattr(output, name, None) for name in ("gain", "underflow", "exempt")}
    return {"pass": pass_of(layer), **figures}


def _in_range(layer: LayerResult, output: OutputResult | None) -> Record:
    low, high = layer.proved_range or (None, None)
    errors = {name: getattr(output, name, None) for name in ("worst_error", "proved_error")}
    return {**errors, "proved_low": low, "proved_high": high}


def _vector_figures(output: OutputResult | None) -> Record:
    low, high = (output and output.kl_divergence_interval) or (None, None)
    names = ("perplexity", "reference_perplexity", "perplexity_ratio", "cosine", "health")
    return {
        "kl_divergence": output.kl_divergence if output else None,
        "kl_divergence_low": low,
        "kl_divergence_high": high,
        **{name: getattr(output, name, None) for name in names},
    }


def _figures(layer: LayerResult) -> Record:
    low, high = layer.digits_interval or (None, None)
    return {
        "layer": layer.name,
        "type": layer.type,
        "module": layer.module,
        "storage": layer.storage,
        "digits": layer.digits,
        "digits_low": low,
        "digits_high": high,
        **{name: getattr(layer, name) for name in _FIGURES.split()},
    }
