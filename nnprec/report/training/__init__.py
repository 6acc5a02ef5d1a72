"""The report of `train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.errors import listed
from nnprec.questions.train.results import Advice, TrainingReport, TrainingRun
from nnprec.report.assumptions import assumption_lines, assumptions
from nnprec.report.causes import root_cause, trouble
from nnprec.report.document import Answer, Document, Gallery, Heading, Notice, Picture
from nnprec.report.findings import codes, describe, errors_by_layer, other_layers
from nnprec.report.grouping import grouped
from nnprec.report.junit import JunitCase, JunitSuite
from nnprec.report.phrases import figure, percent
from nnprec.report.presentable import Presentable
from nnprec.report.spreadsheet import Record
from nnprec.report.training.bootstrap import bootstrap_blocks
from nnprec.report.training.tables import layer_table, loss_table, number


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Presentable, TrainingReport):
    """Whether the network still learns in each dtype and, if not, why."""

    assumptions: list[str]

    @property
    def title(self) -> str:
        return f"Training of {self.name}"

    def document(self, everything: bool = False) -> Document:
        document: Document = [self._answer(run) for run in self.runs]
        document += [Heading("Loss", f"{self.loss}, on the whole training set"), loss_table(self)]
        document.append(Gallery(self._pictures))
        notices = []
        for run in self.runs:
            about = "gradients against float64's at the same weights"
            document += [Heading(_label(run), about), layer_table(run, everything)]
            folds = grouped(run.findings, lambda x: id(x) if everything else x.code).values()
            notices += [_notice(run, findings) for findings in folds]
        closing = assumptions(assumption_lines(self, everything), everything)
        return [*document, *bootstrap_blocks(self), *notices, *closing]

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
            JunitCase("(learns)", [answer] * (run.outcome != "learns"), answer),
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
        from nnprec.report.training.pictures import draw

        return draw(self)


def _label(run: TrainingRun) -> str:
    extras = [f"{run.master_weights} master weights"] * (run.master_weights != "storage")
    extras += [f"a loss scale of {run.loss_scale:.12g}"] * (run.loss_scale != 1)
    return f"{run.label} with {listed(extras)}" if extras else run.label


def _notice(run: TrainingRun, findings: Sequence[Advice]) -> Notice:
    first, layers = findings[0], other_layers(findings)
    others = listed(layers, limit=2) if layers else ""
    return describe(first, f"{first.layer}, {run.dtype}", others, first.options)
