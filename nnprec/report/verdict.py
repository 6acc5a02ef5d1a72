"""The report of `check`: whether the budget is met, and if not, by how much and whose fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnprec.errors import listed
from nnprec.report.analysis import Ruling
from nnprec.report.document import Answer, Document, Notice, Paragraph
from nnprec.report.findings import fold, notice, sentence
from nnprec.report.phrases import counted, place, root_cause
from nnprec.report.runs import RunRow, run_table
from nnprec.results import Run, Violation

_SHOWN = 3  # violations of one rule in one run


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdict(Ruling):
    """True, as a condition, only if every run meets the budget."""

    violations: list[Violation]
    budget: list[str]  # its limits, in words

    def document(self, everything: bool = False) -> Document:
        missed = [*dict.fromkeys(violation.dtype for violation in self.violations)]
        folds = fold(self.runs, everything)
        errors = [each for each in folds if each.findings[0].severity == "error"]
        notices = [notice(self, each) for each in (folds if everything else errors)]
        notices += [each for run in self.runs for each in self._limits_missed(run, everything)]
        terms = listed(self.budget, None if everything else 4)
        document: Document = [
            self._answer(missed),
            *notices,
            run_table(self, [RunRow(x.dtype, x, x.dtype not in missed) for x in self.runs]),
            Paragraph(f"Budget: {terms}."),
        ]
        findings = sum(len(run.findings) for run in self.runs)
        abridged = len(notices) < findings + sum(map(_is_limit, self.violations))
        return document + self.closing(everything, abridged)

    def failures(self, run: Run) -> Mapping[str, Sequence[str]]:
        failures: dict[str, list[str]] = {}
        for violation in self.violations:
            if violation.dtype == run.dtype:
                text = f"{violation.rule}: {sentence(violation.message)} {_blame(run, violation)}"
                failures.setdefault(violation.layer, []).append(text)
        return failures

    def _answer(self, missed: Sequence[str]) -> Answer:
        labels = [run.label for run in self.runs if self.passed or run.dtype in missed]
        one = len(labels) == 1
        if self.passed:
            harmful = any(map(root_cause, self.runs))
            despite = ", even where the error below costs digits" * harmful
            return Answer(f"Passed: {listed(labels)} meet{'s' * one} the budget{despite}.", "good")
        count = counted(len(self.violations), "violation")
        return Answer(f"Failed: {listed(labels)} miss{'es' * one} the budget, with {count}.", "bad")

    def _limits_missed(self, run: Run, everything: bool) -> list[Notice]:
        rules: dict[str, list[Violation]] = {}
        for violation in filter(_is_limit, self.violations):
            if violation.dtype == run.dtype:
                rules.setdefault(violation.rule, []).append(violation)
        notices = []
        for rule, violations in rules.items():
            shown = violations if everything else violations[:_SHOWN]
            for violation in shown:
                lines = [f"{sentence(violation.message)} {_blame(run, violation)}"]
                if violation is shown[-1] and (hidden := len(violations) - len(shown)):
                    lines.append(f"Likewise in {counted(hidden, 'more layer')}.")
                title = f"{rule} in {place(run, violation.layer)}, {run.dtype}"
                notices.append(Notice("missed", "bad", title, lines))
        return notices


def _is_limit(violation: Violation) -> bool:
    """The other violations are findings, which are shown as such, with their remedies."""
    return violation.value is not None


def _blame(run: Run, violation: Violation) -> str:
    return f"Most to blame: {place(run, violation.blame or violation.layer)}."
