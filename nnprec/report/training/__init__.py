"""The report of `train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.errors import listed
from nnprec.questions.train.results import Advice, TrainingReport, TrainingRun
from nnprec.report.assumptions import precisions
from nnprec.report.document import (
    Abridged,
    Answer,
    Bullets,
    Document,
    Gallery,
    Heading,
    Notice,
    Picture,
    Tone,
)
from nnprec.report.findings import TONES, errors_by_layer, sentence
from nnprec.report.junit import JunitCase, JunitSuite
from nnprec.report.phrases import counted, figure, percent, trouble
from nnprec.report.presentable import Presentable
from nnprec.report.spreadsheet import Record
from nnprec.report.training.bootstrap import bootstrap_blocks
from nnprec.report.training.tables import LAYER_ROWS, layer_table, loss_table, number

_OUTCOMES: dict[str, tuple[str, Tone]] = {
    "learns": ("learns", "good"),
    "falls_behind": ("falls behind", "bad"),
    "does_not_learn": ("does not learn", "bad"),
    "diverges": ("diverges", "bad"),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Presentable, TrainingReport):
    """Whether the network still learns in each dtype and, if not, why."""

    @property
    def title(self) -> str:
        return f"Training of {self.name}"

    def document(self, everything: bool = False) -> Document:
        document: Document = [self._answer(run) for run in self.runs]
        document += [Heading("Loss", f"{self.loss}, on the whole training set"), loss_table(self)]
        document.append(Gallery(self._pictures))
        notices, abridged = [], False
        for run in self.runs:
            about = "gradients against float64's at the same weights"
            document += [Heading(_label(run), about), layer_table(run, everything)]
            folds = _fold(run.findings, everything)
            notices += [_notice(run, findings) for findings in folds]
            abridged |= len(folds) < len(run.findings) or len(run.layers) > LAYER_ROWS
        document += [*bootstrap_blocks(self), *notices, *self._assumptions(everything)]
        return document + [Abridged()] * (abridged and not everything)

    def records(self) -> Sequence[Record]:
        return [
            {
                "dtype": run.dtype,
                "layer": layer.name,
                **{key: value for key, value in vars(layer).items() if key != "name"},
                "findings": " ".join(
                    f"{f.severity}:{f.code}" for f in run.findings if f.layer == layer.name
                ),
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
        (verb, tone), reference = _OUTCOMES[run.outcome], self.reference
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
        if cause := next((each for each in run.findings if each.severity == "error"), None):
            lead = "But it has" if run.outcome == "learns" else "Look first at"
            text += f" {lead} {_trouble(cause)} in {cause.layer}."
            tone = "warning" if tone == "good" else tone
        return Answer(f"{_label(run)} {text}", tone)

    def _assumptions(self, everything: bool) -> Document:
        setup = (
            f"{counted(self.samples, 'sample')} in batches of {self.batch_size:,}; "
            f"{counted(self.epochs, 'epoch')} of {self.optimizer}."
        )
        items = [*precisions(self.runs, everything), setup, *map(sentence, self.assumptions)]
        return [Heading("Assumptions"), Bullets(items)]

    def _pictures(self) -> Sequence[Picture]:
        from nnprec.report.training.pictures import draw

        return draw(self)


def _label(run: TrainingRun) -> str:
    extras = [f"{run.master_weights} master weights"] * (run.master_weights != "storage")
    extras += [f"a loss scale of {run.loss_scale:.12g}"] * (run.loss_scale != 1)
    return f"{run.label} with {listed(extras)}" if extras else run.label


def _trouble(finding: Advice) -> str:
    return trouble(finding) + "s" * finding.code.endswith("_gradient")


def _fold(findings: Sequence[Advice], everything: bool) -> list[list[Advice]]:
    """Findings of one code, each behind the first and gravest."""
    folds: dict[object, list[Advice]] = {}
    for position, finding in enumerate(findings):
        folds.setdefault(position if everything else finding.code, []).append(finding)
    return list(folds.values())


def _notice(run: TrainingRun, findings: Sequence[Advice]) -> Notice:
    first = findings[0]
    others = [*dict.fromkeys(each.layer for each in findings if each.layer != first.layer)]
    likewise = [f"Likewise in {listed(others, limit=2)}."] if others else []
    lines = [sentence(first.message), *likewise, sentence(first.remedy)]
    title = f"{_trouble(first)} in {first.layer}, {run.dtype}"
    return Notice(first.severity, TONES[first.severity], title, lines, first.options)
