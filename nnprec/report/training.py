"""The report of `train`: the loss curves, the layers' gradients and updates, and any bootstrap."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from nnprec.errors import counted, listed
from nnprec.harm import SMALL
from nnprec.questions.train.results import (
    Advice,
    Curve,
    ReplicateMean,
    Resampling,
    TrainingReport,
    TrainingRun,
)
from nnprec.report.assumptions import assumption_lines, assumptions
from nnprec.report.document import (
    Answer,
    Bullets,
    Cell,
    Column,
    Document,
    Gallery,
    Heading,
    Notice,
    Picture,
    TableBlock,
    grouped,
)
from nnprec.report.findings import (
    codes,
    describe,
    errors_by_layer,
    other_layers,
    root_cause,
    trouble,
)
from nnprec.report.phrases import MISSING, figure, module_name, percent, sentence
from nnprec.report.presentable import JunitCase, JunitSuite, Presentable, Record
from nnprec.report.updates import layer_tables, outlook

_SOUND = ("learns", "too_short")
_CURVE_STEPS = 8
_SHORTEST_BAR = 0.05
_LEAST_SPAN = math.log(10)  # the bars span at least a factor of 10, so a small fall looks small


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Presentable, TrainingReport):
    """Whether the network still learns in each dtype and, if not, why."""

    assumptions: list[str]

    @property
    def title(self) -> str:
        return f"Training of {self.name}"

    def document(self, everything: bool = False) -> Document:
        document: Document = [self._answer(run) for run in self.runs]
        if self.loss == "projection":
            text = "No loss was given, so the module was trained on a random projection."
            document.append(Answer(text, "warning"))
        about = f"{self.loss}, on the whole training set"
        if self.is_module:
            about = "in float64, at the weights that the optimiser holds"
        document += [Heading("Loss", about), _loss_table(self)]
        notices: list[Notice] = []
        for run in self.runs:
            document += [*layer_tables(self, run, _label(run), everything), *outlook(self, run)]
            notices += _notices(run, grouped(run.findings, id if everything else _kind).values())
        closing = assumptions(assumption_lines(self, everything), everything)
        return [*document, *_bootstrap_blocks(self), *notices, Gallery(self._pictures), *closing]

    def records(self) -> Sequence[Record]:
        return [
            {
                "dtype": run.dtype,
                "layer": layer.name,
                **{key: value for key, value in vars(layer).items() if key != "name"},
                "findings": codes([x for x in run.findings if x.layer == layer.name]),
                "outcome": run.outcome,
                "final_loss": run.final_loss,
                "float64_final_loss": self.reference.final_loss,
                "label": _label(run),
            }
            for run in self.runs
            for layer in run.layers
        ]

    def suites(self) -> Sequence[JunitSuite]:
        return [JunitSuite(run.dtype, self._cases(run), _label(run)) for run in self.runs]

    def _cases(self, run: TrainingRun) -> list[JunitCase]:
        failures: dict[str, list[str]] = {layer.name: [] for layer in run.layers}
        failures |= errors_by_layer(run.findings)
        digits = {x.name: f"{figure(x.gradient_digits)} gradient digits" for x in run.layers}
        answer = self._answer(run).text
        return [
            JunitCase("(learns)", [] if run.outcome in _SOUND else [answer], answer),
            *(JunitCase(name, texts, digits.get(name, "")) for name, texts in failures.items()),
        ]

    def _answer(self, run: TrainingRun) -> Answer:
        cause = root_cause(run)
        if cause and cause.code == "cannot_run":
            text = f"PyTorch raises an error in {module_name(cause.layer)}."
            return Answer(
                f"{_label(run)} cannot run: {text} The figures are as if it did not.", "bad"
            )
        verb, reference, unit = run.outcome.replace("_", " "), self.reference, curve_unit(self)
        sound = run.outcome in _SOUND
        if run.outcome == "too_short":
            verb = "shows no learning yet"
        if run.diverged_in_epoch:
            text = f"{verb} in {unit} {run.diverged_in_epoch:,}"
        else:
            text = f"{verb}: the loss goes from {number(run.losses[0])} to {number(run.final_loss)}"
            if self.is_module:
                text += f" in {counted(self.steps, 'step')}"
            if run.accuracy is not None:
                text += f", with {percent(run.accuracy, 1)} accuracy"
            if run.outcome == "does_not_learn" and self.constant_loss is not None:
                text += f"; the best constant answer has {number(self.constant_loss)}"
        if reference.diverged_in_epoch:
            text += f"; float64 diverges in {unit} {reference.diverged_in_epoch:,}."
        elif self.is_module and number(reference.losses[0]) != number(run.losses[0]):
            # Rounding the first weights may change the loss by more than a few steps do.
            start, end = number(reference.losses[0]), number(reference.final_loss)
            text += f"; in float64 from {start} to {end}."
        else:
            text += f"; float64 ends at {number(reference.final_loss)}."
        if cause:
            lead = "But it has" if sound else "Look first at"
            if not sound and all(
                x.part == "average" for x in run.findings if x.severity == "error"
            ):
                lead = "It also has"  # which plays no part in the run
            text += f" {lead} {trouble(cause)} in {module_name(cause.layer)}."
        good = run.outcome == "learns" and not cause
        return Answer(f"{_label(run)} {text}", "good" if good else "warning" if sound else "bad")

    def _pictures(self) -> Sequence[Picture]:
        from nnprec.report.pictures.training import training_pictures

        return training_pictures(self)


def _label(run: TrainingRun) -> str:
    extras = []
    if run.master_weights != "storage":
        extras.append(f"{run.master_weights} master weights")
    if run.skipped_steps is not None:
        extras.append("a dynamic loss scale")
    elif run.loss_scale != 1:
        extras.append(f"a loss scale of {run.loss_scale:.12g}")
    return f"{run.label} with {listed(extras)}" if extras else run.label


def _kind(finding: Advice) -> object:
    return finding.code, finding.part, finding.severity


def _notices(run: TrainingRun, folds: Iterable[Sequence[Advice]]) -> Iterator[Notice]:
    """Many findings share a remedy and its trial, which are given in full only with the first."""
    said: set[object] = {""}
    for findings in folds:
        first, layers = findings[0], other_layers(findings)
        others = listed(layers, limit=2) if layers else ""
        plain = describe(first, f"{module_name(first.layer)}, {run.dtype}", others, first.options)
        if first.cured and (first.options, first.tried) in said:
            again = f"As tried above, {' '.join(first.options)} ends this too."
            yield replace(plain, lines=[*plain.lines[:-1], again], options=())
            continue
        lines = [*plain.lines]
        if first.pytorch not in said:
            lines.append(sentence(f"In PyTorch: {first.pytorch}"))
        if first.tried:
            lines.append(sentence(first.tried))
        said |= {first.pytorch, (first.options, first.tried)}
        yield replace(plain, lines=lines)


def curve_unit(report: TrainingReport) -> str:
    """What the curves count."""
    return "step" if report.is_module and report.steps == report.epochs else "epoch"


def number(value: float | None, digits: int = 4) -> str:
    return MISSING if value is None else f"{value:z#.{digits}g}".rstrip(".")


def curves(report: TrainingReport) -> list[tuple[str, Curve]]:
    simulated = any(run.dtype == "float64" for run in report.runs)
    reference = "plain float64" if simulated else "float64"
    return [(reference, report.reference), *((run.dtype, run) for run in report.runs)]


def _loss_table(report: TrainingReport) -> TableBlock:
    """The bars share one logarithmic scale."""
    lines = [(name, [*curve.losses, curve.final_loss]) for name, curve in curves(report)]
    ends = [curve.diverged_in_epoch or report.epochs for _, curve in curves(report)]
    even = (round(max(ends) * step / _CURVE_STEPS) for step in range(_CURVE_STEPS))
    epochs = sorted({*even, *ends})
    shown = [loss for _, line in lines for epoch in epochs if (loss := line[epoch])]
    # A module's own loss may be negative. Bars that would all look alike show nothing.
    has_bars = bool(shown) and 0 < min(shown) < (1 - SMALL) * max(shown)
    logs = [*map(math.log, shown)] if has_bars else []
    high = max(logs, default=0.0)
    low = min([*logs, high - _LEAST_SPAN])

    def cell(loss: float | None) -> Cell:
        if loss is None:
            return Cell("diverged", "bad", 0.0 if has_bars else None)
        if not has_bars:
            return Cell(number(loss))
        height = max((math.log(loss) - low) / (high - low), _SHORTEST_BAR) if loss else 0.0
        return Cell(number(loss), bar=height)

    losses = (Column(name, [cell(line[x]) for x in epochs]) for name, line in lines)
    counts = Column(f"{curve_unit(report)}s", [Cell(f"{epoch:,}") for epoch in epochs])
    return TableBlock([counts, *losses])


def _bootstrap_blocks(report: TrainingReport) -> Document:
    if not report.runs[0].bootstrap:
        return []
    replicates = report.runs[0].bootstrap[0].replicates
    about = f"mean +- standard error of {replicates:,} replicates, on the original set"
    document: Document = [Heading("Bootstrap", about), *map(_table, report.runs)]
    remarks = [*(text for run in report.runs for text in _best(run)), *_differences(report)]
    return [*document, Bullets(remarks)] if remarks else document


def _sampling(proportions: tuple[float, ...] | None) -> str:
    if proportions is None:
        return "as given"
    if len(proportions) > 2 and len(set(proportions)) == 1:
        return "balanced"
    return ":".join(f"{100 * share:.3g}" for share in proportions)


def _table(run: TrainingRun) -> TableBlock:
    """A column for each sampling, because there may be many classes."""
    diverged = any(way.diverged for way in run.bootstrap)
    figures = [_figures(way, diverged) for way in run.bootstrap]
    columns = (
        Column(_sampling(way.proportions), [*map(Cell, each.values())])
        for way, each in zip(run.bootstrap, figures, strict=True)
    )
    return TableBlock([Column(run.dtype, [*map(Cell, figures[0])], "text"), *columns])


def _figures(way: Resampling, diverged: bool) -> dict[str, str]:
    figures = {"loss": _loss(way.loss)}
    if way.recall:
        figures["accuracy"] = _percent(way.accuracy)
        figures |= {f"recall of class {i}": _percent(x) for i, x in enumerate(way.recall)}
        figures["mean recall"] = _percent(way.mean_recall)
    if diverged:
        figures["diverged, left out"] = f"{way.diverged:,}"
    return figures


def _loss(loss: ReplicateMean | None) -> str:
    return f"{number(loss.mean)} +- {number(loss.stderr, 2)}" if loss else MISSING


def _percent(share: ReplicateMean | None) -> str:
    return f"{share.mean:.1%} +- {share.stderr:.1%}" if share else MISSING


def _best(run: TrainingRun) -> Iterator[str]:
    recalls = [(way.mean_recall, way.proportions) for way in run.bootstrap if way.mean_recall]
    if len(recalls) > 1:
        (best, shares), (second, _), *_ = sorted(recalls, key=lambda each: -each[0].mean)
        clear = best.mean - second.mean > max(best.stderr, second.stderr)
        yield (
            f"In {run.dtype}, sampling {_sampling(shares)} gives the best mean recall, "
            f"by {'more' if clear else 'no more'} than the standard error."
        )


def _differences(report: TrainingReport) -> Iterator[str]:
    parts: dict[str, list[str]] = {}
    several = len(report.runs[0].bootstrap) > 1
    for each in report.differences:
        sampling = f", sampling {_sampling(each.proportions)}" if several else ""
        size = f"{each.difference:+z.2g}" if each.figure == "loss" else f"{each.difference:+z.2%}"
        verdict = "larger than" if each.exceeds_stderr else "within"
        lead = f"{each.dtype} against {each.against}{sampling}"
        parts.setdefault(lead, []).append(f"{each.figure} {size}, {verdict} the standard error")
    for lead, texts in parts.items():
        yield f"{lead}: {'; '.join(texts)}."
