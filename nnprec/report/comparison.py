"""The report of `compare`: every dtype on one screen, and the cheapest that meets a budget."""

from dataclasses import dataclass, field, replace

from nnprec.analysis.results import Run, Violation
from nnprec.report.analysis import Analysis
from nnprec.report.document import Answer, Document, Heading, Notice
from nnprec.report.findings import Fold, fold, notice
from nnprec.report.layers import choose_rows, digits_table, is_abridged
from nnprec.report.phrases import figure, is_exact, listed, owner, root_cause, size, trouble
from nnprec.report.runs import run_table

_ROWS = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Analysis):
    """What each dtype keeps and costs. `cheapest` is None where no dtype meets a budget."""

    budget: list[str] = field(default_factory=list)  # its limits, in words
    cheapest: str | None = None
    misses: list[Violation] = field(default_factory=list)

    def document(self, everything: bool = False) -> Document:
        missed = {miss.dtype for miss in self.misses} if self.budget else None
        document: Document = [self._answer(), run_table(self, missed)]
        if everything:
            document += [notice(self, each) for each in fold(self.runs, everything)]
        else:
            document += self._root_causes()
        rows = choose_rows(self.runs, None if everything else _ROWS)
        document += [Heading("Digits by layer"), digits_table(self, rows)]
        abridged = is_abridged(self.runs[0], rows) or any(run.findings for run in self.runs)
        return document + self.closing(everything, abridged and not everything)

    def _answer(self) -> Answer:
        best = max(self.runs, key=lambda run: run.output.digits or 0)
        terms = listed(self.budget, limit=2) if self.budget else ""
        for run in self.runs:
            if run.dtype == self.cheapest:
                text = f"{run.label} is the cheapest dtype that meets the budget ({terms})"
                return Answer(f"{text}: it {self._offer(run)}.", "good")
        if self.budget:
            text = f"No dtype meets the budget ({terms})."
            return Answer(f"{text} The best, {best.label}, {self._offer(best)}.", "bad")
        sound = [run for run in self.runs if not root_cause(run) and (run.output.digits or 0) >= 1]
        if not sound:
            return Answer("Every dtype breaks, or keeps under one digit.", "bad")
        run = min(sound, key=lambda run: (run.bytes, -(run.output.digits or 0)))
        text = f"{run.label} is the cheapest dtype that keeps a digit: it {self._offer(run)}."
        return Answer(f"{text} Ask for more with --min-digits.")

    def _offer(self, run: Run) -> str:
        digits = run.output.digits
        kept = "is exact" if is_exact(self, digits) else f"keeps {figure(digits, 1)} digits"
        return f"{kept} in {size(run.bytes)}"

    def _root_causes(self) -> list[Notice]:
        """One short notice for the dtypes that break in the same way, with the first's cure."""
        folds: dict[str, list[Fold]] = {}
        for run in self.runs:
            if cause := root_cause(run):
                where = f"{trouble(cause)} in {owner(run, cause.layer)}"
                folds.setdefault(where, []).append(Fold(run, [cause]))
        notices = []
        for where, alike in folds.items():
            first = notice(self, alike[0])
            title = f"{where} breaks {listed([each.run.dtype for each in alike])}"
            notices.append(replace(first, title=title, lines=first.lines[-1:]))
        return notices
