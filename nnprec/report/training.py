"""The report of `train`: the loss curves, the layers' gradients, and what the bootstrap found."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnprec.errors import listed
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
from nnprec.report.phrases import MISSING, figure, inexact_cell, percent
from nnprec.report.presentable import JunitCase, JunitSuite, Presentable, Record

_LAYER_ROWS = 20
_CURVE_STEPS = 8
_SHORTEST_BAR = 0.05
_LEAST_SPAN = math.log(10)  # the bars span at least a factor of 10, so a flat curve looks flat


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Presentable, TrainingReport):
    """Whether the network still learns in each dtype and, if not, why."""

    assumptions: list[str]

    @property
    def title(self) -> str:
        return f"Training of {self.name}"

    def document(self, everything: bool = False) -> Document:
        document: Document = [self._answer(run) for run in self.runs]
        document += [Heading("Loss", f"{self.loss}, on the whole training set"), _loss_table(self)]
        document.append(Gallery(self._pictures))
        notices = []
        for run in self.runs:
            about = "gradients against float64's at the same weights"
            document += [Heading(_label(run), about), _gradient_table(run, everything)]
            folds = grouped(run.findings, lambda x: id(x) if everything else x.code).values()
            notices += [_notice(run, findings) for findings in folds]
        closing = assumptions(assumption_lines(self, everything), everything)
        return [*document, *_bootstrap_blocks(self), *notices, *closing]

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
            JunitCase("(learns)", [] if run.outcome == "learns" else [answer], answer),
            *(JunitCase(name, texts, digits.get(name, "")) for name, texts in failures.items()),
        ]

    def _answer(self, run: TrainingRun) -> Answer:
        verb, reference = run.outcome.replace("_", " "), self.reference
        learns = run.outcome == "learns"
        if run.diverged_in_epoch:
            text = f"{verb} in epoch {run.diverged_in_epoch:,}"
        else:
            text = f"{verb}: the loss goes from {number(run.losses[0])} to {number(run.final_loss)}"
            if run.accuracy is not None:
                text += f", with {percent(run.accuracy, 1)} accuracy"
            if run.outcome == "does_not_learn" and self.constant_loss is not None:
                text += f"; the best constant answer has {number(self.constant_loss)}"
        if reference.diverged_in_epoch:
            text += f"; float64 diverges in epoch {reference.diverged_in_epoch:,}."
        else:
            text += f"; float64 ends at {number(reference.final_loss)}."
        if cause := root_cause(run):
            lead = "But it has" if learns else "Look first at"
            text += f" {lead} {trouble(cause)} in {cause.layer}."
        return Answer(
            f"{_label(run)} {text}", ("warning" if cause else "good") if learns else "bad"
        )

    def _pictures(self) -> Sequence[Picture]:
        from nnprec.report.pictures import training_pictures

        return training_pictures(self)


def _label(run: TrainingRun) -> str:
    extras = []
    if run.master_weights != "storage":
        extras.append(f"{run.master_weights} master weights")
    if run.loss_scale != 1:
        extras.append(f"a loss scale of {run.loss_scale:.12g}")
    return f"{run.label} with {listed(extras)}" if extras else run.label


def _notice(run: TrainingRun, findings: Sequence[Advice]) -> Notice:
    first, layers = findings[0], other_layers(findings)
    others = listed(layers, limit=2) if layers else ""
    return describe(first, f"{first.layer}, {run.dtype}", others, first.options)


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
    logs = [math.log(loss) for _, line in lines for epoch in epochs if (loss := line[epoch])]
    high = max(logs, default=0.0)
    low = min([*logs, high - _LEAST_SPAN])

    def cell(loss: float | None) -> Cell:
        if loss is None:
            return Cell("diverged", "bad", 0.0)
        height = max((math.log(loss) - low) / (high - low), _SHORTEST_BAR) if loss else 0.0
        return Cell(number(loss), bar=height)

    losses = (Column(name, [cell(line[x]) for x in epochs]) for name, line in lines)
    return TableBlock([Column("epochs", [Cell(f"{epoch:,}") for epoch in epochs]), *losses])


def _gradient_table(run: TrainingRun, everything: bool) -> TableBlock:
    """Of a deep network, it shows layers spread evenly from the first to the last."""
    layers, last = run.layers, len(run.layers) - 1
    if len(layers) > _LAYER_ROWS and not everything:
        layers = [layers[round(last * row / (_LAYER_ROWS - 1))] for row in range(_LAYER_ROWS)]
    rms = (MISSING if x.gradient_rms is None else f"{x.gradient_rms:.1e}" for x in layers)
    columns = [
        Column("layer", [Cell(x.name) for x in layers], "name"),
        Column("gradient RMS", [*map(Cell, rms)]),
        Column("digits", [inexact_cell(x.gradient_digits) for x in layers]),
        Column("underflow", [_share(x.gradient_underflow) for x in layers]),
        Column("lost updates", [_share(x.lost_updates) for x in layers]),
        Column("digits if scaled", [inexact_cell(x.scaled_gradient_digits) for x in layers]),
    ]
    return TableBlock(columns if run.tried_loss_scale else columns[:-1])


def _share(share: float) -> Cell:
    return Cell(percent(share), "warning" if share >= 0.5 else "plain")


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
