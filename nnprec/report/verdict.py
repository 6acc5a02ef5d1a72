"""The report of `check`: whether the budget is met, and if not, by how much and whose fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nnprec.errors import counted, listed
from nnprec.numerics.formats import parse_format
from nnprec.report.analysis import Ruling
from nnprec.report.comparison import RunRow, is_absolute, largest_error, side_by_side
from nnprec.report.document import Answer, Document, Notice, Paragraph, grouped
from nnprec.report.findings import (
    Fold,
    at_line,
    fold,
    located,
    notice,
    options_for,
    outcome,
    owner,
    place,
    root_cause,
)
from nnprec.report.gradients import (
    Gradients,
    in_short,
)
from nnprec.report.phrases import (
    against,
    memory_of,
    name_of,
    sentence,
    size,
    subject,
    vector_figures,
)
from nnprec.results import NOT_IN_JSON, BudgetRemedy, Firmware, Limit, Run, Violation

_SHOWN = 3  # violations of one rule in one run


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdict(Ruling):
    """True, as a condition, only if every run meets the budget."""

    violations: list[Violation]
    budget: list[str]  # the limits, in words
    limits: Sequence[Limit] = field(default=(), metadata=NOT_IN_JSON)
    firmware: Firmware | None = None  # if it was exported

    def document(self, everything: bool = False) -> Document:
        missed = [*dict.fromkeys(violation.dtype for violation in self.violations)]
        failed = {(violation.dtype, violation.rule) for violation in self.violations}
        folds = [
            each
            for each in fold(self.runs, everything)
            if everything
            or each.severity == "error"
            or (each.run.dtype, each.findings[0].code) in failed
            or _is_range_warning(each)
        ]
        notices = [notice(self, each) for each in folds]
        notices += [each for run in self.runs for each in self._limits_missed(run, everything)]
        remedies = [self._remedy(run, folds) for run in self.runs if run.dtype in missed]
        rows = [RunRow(name_of(x), x, x.dtype not in missed) for x in self.runs]
        terms = listed(self.budget, None if everything else 4)
        document: Document = [
            self._answer(missed),
            *self.caveats(),
            *notices,
            *remedies,
            *side_by_side(self, rows, self.limits, everything),
            Paragraph(f"Budget: {terms}."),
        ]
        if self.firmware:
            needs = f"It needs {memory_of(self.firmware)}."
            document.append(Paragraph(f"Wrote {listed(self.firmware.files)}. {needs}"))
        return document + self.closing(everything)

    def failures(self, run: Run) -> Mapping[str, Sequence[str]]:
        layers = grouped(self._violations(run), lambda violation: violation.layer)
        found = {
            name: [f"{x.rule}: {self._explain(run, x, x.message)}" for x in xs]
            for name, xs in layers.items()
        }
        if run.remedy:
            advice = " ".join([*self._tried(run, run.remedy), *options_for(run, run.remedy)])
            for messages in found.values():
                messages[0] += f" {advice}"
        return found

    def _remedy(self, run: Run, shown: Sequence[Fold]) -> Notice | Paragraph:
        who, remedy = subject(self, run), run.remedy
        if remedy is None:
            return Paragraph(f"No wider format that was tried lets {who} meet the budget.")
        trials = (x.trial for each in shown if each.run is run for x in each.findings)
        if options_for(run, remedy) in (options_for(run, trial) for trial in trials if trial):
            return Paragraph(f"With the settings that were tried above, {who} meets the budget.")
        lines, options = self._tried(run, remedy), options_for(run, remedy)
        return Notice("remedy", "good", f"what {who} needs", lines, options)

    def _tried(self, run: Run, remedy: BudgetRemedy) -> list[str]:
        cost = size(remedy.bytes)
        if cost != size(run.bytes):
            cost += f", up from {size(run.bytes)}"
        kept = outcome(self, remedy)
        return [remedy.advice, f"Tried: {kept} ({cost}), and meets the budget, with"]

    def _violations(self, run: Run) -> list[Violation]:
        return [violation for violation in self.violations if violation.dtype == run.dtype]

    def _answer(self, missed: Sequence[str]) -> Answer:
        runs = [run for run in self.runs if self.passed or run.dtype in missed]
        one = len(runs) == 1
        who = against(self, "against") + listed([subject(self, run) for run in runs])
        if one and is_absolute(self.limits):
            who += f" is off by up to {largest_error(runs[0])}, and"
        if not self.passed:
            count = counted(len(self.violations), "violation")
            verb = "misses" if one else "miss"
            text = f"Failed: {who} {verb} the budget, with {count}."
            return Answer(" ".join([text, *self._about_gradients(runs)]), "bad")
        text = f"Passed: {who} {'meets' if one else 'meet'} the budget"
        if any(map(root_cause, self.runs)):
            text += ", even where the error below costs digits"
        if one and not self.step and (figures := vector_figures(runs[0])):
            text += f". It has {figures}"
        return Answer(" ".join([f"{text}.", *self._about_gradients(runs)]), "good")

    def _about_gradients(self, runs: Sequence[Run]) -> list[str]:
        """Those of several runs are left to the table."""
        return [*in_short(self, runs[0])] if self.step and len(runs) == 1 else []

    def _limits_missed(self, run: Run, everything: bool) -> list[Notice]:
        """A model that cannot run has its finding's notice, which says it all."""
        missed = (each for each in self._violations(run) if each.criterion != "cannot_run")
        if self.step and not everything:  # what is not finite misses every limit
            gone = {output.name for output in run.outputs if output.nonfinite_samples}
            missed = (x for x in missed if x.criterion == "not_finite" or x.layer not in gone)
        rules = grouped(missed, lambda each: each.criterion)
        notices = []
        gradients = {x.name for x in Gradients.of(run).outputs} if self.step else set()
        for rule, violations in rules.items():
            noun, most = "more layer", _SHOWN
            if gradients.issuperset(each.layer for each in violations):  # the worst speaks for all
                violations.sort(key=lambda x: -abs((x.value or 0.0) - (x.limit or 0.0)))
                noun, most = "more gradient", 1
            shown = violations if everything else violations[:most]
            for violation in shown:
                lines = [self._explain(run, violation, violation.statement or violation.message)]
                if violation is shown[-1] and (hidden := len(violations) - len(shown)):
                    lines.append(f"Likewise in {counted(hidden, noun)}.")
                title = f"{rule} in {located(self, run, violation.layer)}"
                notices.append(Notice("missed", "bad", title, lines))
        return notices

    def _explain(self, run: Run, violation: Violation, words: str) -> str:
        layer = violation.blame or violation.layer
        blame = owner(run, layer) + at_line(run, layer) if self.step else place(run, layer)
        return f"{sentence(words)} Most to blame: {blame}."


def _is_range_warning(found: Fold) -> bool:
    """In fixed point, a pass may be one larger input away from ruin."""
    fixed = parse_format(str(found.run.precision["storage"])).fixed
    codes = ("wraparound", "low_headroom")
    return fixed and found.severity == "warning" and found.findings[0].code in codes
