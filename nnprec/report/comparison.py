"""The report of `compare`: every dtype on one screen, and the cheapest that meets a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnprec.diagnose.harm import is_costly
from nnprec.errors import listed
from nnprec.harm import is_usable
from nnprec.report.analysis import Analysis
from nnprec.report.answer import answer
from nnprec.report.causes import breakage, root_cause, trouble_in
from nnprec.report.document import Answer, Document, Heading, Notice
from nnprec.report.findings import Fold, error_notices, notice
from nnprec.report.grouping import grouped
from nnprec.report.layers import digits_table, outline
from nnprec.report.phrases import kept_digits, size
from nnprec.report.runs import RunRow, is_absolute, largest_error, run_table
from nnprec.report.shares import kind_table
from nnprec.report.subjects import EXACT_WEIGHTS, against, name_of, subject, title
from nnprec.report.vectors import vector_figures, vector_outputs
from nnprec.results import NOT_IN_JSON, Limit, Run, Violation
from nnprec.verdict.rules import cheapest

_BLOCKS = 12


@dataclass(frozen=True, kw_only=True)
class Remedied:
    """A dtype that breaks, run again with the values to give `--set`."""

    settings: tuple[str, ...]
    run: Run
    misses: list[Violation]


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Analysis):
    """What each dtype keeps and costs. `cheapest` is None where no dtype meets a budget."""

    budget: list[str] = field(default_factory=list)  # the limits, in words
    limits: Sequence[Limit] = field(default=(), metadata=NOT_IN_JSON)
    cheapest: str | None = None
    misses: list[Violation] = field(default_factory=list)
    remedied: list[Remedied] = field(default_factory=list)

    def document(self, everything: bool = False) -> Document:
        document: Document = [
            self._answer(),
            *self._cheaper_with_remedy(),
            run_table(self, self._rows(), self.limits),
        ]
        document += error_notices(self, everything) if everything else self._root_causes()
        own = outline(self.runs, None if everything else _BLOCKS)
        document += [Heading(f"Digits by {own.title}"), digits_table(self, own)]
        document += kind_table(self, own.kinds)
        return document + self.closing(everything)

    def _rows(self) -> list[RunRow]:
        missed, rows = {miss.dtype for miss in self.misses}, []
        for run in self.runs:
            rows.append(RunRow(name_of(run), run, run.dtype not in missed if self.budget else None))
            remedied = f"{name_of(run)} + remedy"
            rows += [
                RunRow(remedied, each.run, not each.misses if self.budget else None)
                for each in self.remedied
                if each.run.dtype == run.dtype
            ]
        return rows

    def _cheaper_with_remedy(self) -> list[Answer]:
        good = [row for row in self._rows() if (_is_sound(row.run) if row.met is None else row.met)]
        best = cheapest((row.run for row in good), ())
        if best is None or not any(best is each.run for each in self.remedied):
            return []
        return [Answer(f"With its remedy below, {best.dtype} does better: it {self._offer(best)}.")]

    def _answer(self) -> Answer:
        if len(self.runs) == 1 and not self.budget:  # there is nothing to choose
            return answer(self, self.runs[0])
        found = self._choice()
        return replace(found, text=against(self) + found.text + EXACT_WEIGHTS * self.quantised)

    def _choice(self) -> Answer:
        best = max(self.runs, key=lambda run: run.output.digits or 0)
        if is_absolute(self.limits):
            best = min(self.runs, key=lambda run: float(largest_error(run)))
        terms = listed(self.budget, limit=2) if self.budget else ""
        if len(self.runs) == 1:
            verb = "meets" if self.cheapest else "misses"
            text = f"{subject(self, best)} {verb} the budget ({terms}): it {self._offer(best)}."
            return Answer(text, "good" if self.cheapest else "bad")
        for run in self.runs:
            if run.dtype == self.cheapest:
                text = f"{run.label} is the cheapest dtype that meets the budget ({terms})"
                return Answer(f"{text}: it {self._offer(run)}.", "good")
        if self.budget:
            text = f"{'no' if self.original else 'No'} dtype meets the budget ({terms})."
            return Answer(f"{text} The best, {best.label}, {self._offer(best)}.", "bad")
        sound = cheapest(filter(_is_sound, self.runs), ())
        vectors = vector_outputs(best)
        if sound is None:
            poor = "degrades the model" if vectors else "keeps under one digit"
            return Answer(
                f"{'every' if self.original else 'Every'} dtype breaks, or {poor}.", "bad"
            )
        good, option = "keeps a digit", "--min-digits"
        if vectors:
            key = "max_kl" if vectors[0].cosine is None else "min_cosine"
            good, option = "works", f"--budget {key}=LIMIT"
        text = f"{sound.label} is the cheapest dtype that {good}: it {self._offer(sound)}."
        return Answer(f"{text} Ask for more with {option}.")

    def _offer(self, run: Run) -> str:
        kept = kept_digits(self, run)
        if is_absolute(self.limits):
            kept = f"is off by up to {largest_error(run)}, and {kept}"
        figures = vector_figures(run)
        cost = size(run.bytes)
        if figures and size(run.weight_bytes) != cost:  # the table then leads with the weights
            cost = f"{size(run.weight_bytes)} of weights ({cost} with one sample's results)"
        return f"{figures and f'has {figures}, and '}{kept} in {cost}"

    def _root_causes(self) -> list[Notice]:
        """Dtypes with the same root cause share a notice, which has only the first's remedy."""
        remedied = {each.run.dtype for each in self.remedied}
        causes = [
            Fold(run, [next(filter(is_costly, run.findings))])
            for run in self.runs
            if root_cause(run) or run.dtype in remedied
        ]
        notices = []
        for where, alike in grouped(causes, lambda x: trouble_in(x.run, x.findings[0])).items():
            first = notice(self, alike[0])
            verb = "breaks" if all(breakage(each.run) for each in alike) else "harms"
            what = f"{where} {verb} {listed([title(self, each.run) for each in alike])}"
            notices.append(replace(first, title=what, lines=first.lines[-1:]))
        return notices


def _is_sound(run: Run) -> bool:
    return not breakage(run) and all(map(is_usable, run.outputs))
