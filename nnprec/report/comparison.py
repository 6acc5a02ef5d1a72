"""The report of `compare`: every dtype on one screen, and the cheapest that meets a budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nnprec.diagnose.harm import is_costly
from nnprec.errors import listed
from nnprec.harm import is_usable
from nnprec.report.analysis import Analysis
from nnprec.report.answer import answer
from nnprec.report.document import (
    Answer,
    Cell,
    Column,
    Document,
    Heading,
    Notice,
    TableBlock,
    Tone,
    grouped,
)
from nnprec.report.findings import (
    OWN_ERROR,
    Fold,
    breakage,
    error_notices,
    module_shares,
    notice,
    owner,
    root_cause,
    trouble_in,
)
from nnprec.report.layers import digits_table, kind_table, outline
from nnprec.report.phrases import (
    EXACT_WEIGHTS,
    MISSING,
    against,
    change,
    cosine,
    digits_cell,
    divergence,
    is_converted,
    kept_digits,
    least,
    least_agreement,
    name_of,
    percent,
    size,
    subject,
    title,
    vector_figures,
    vector_outputs,
)
from nnprec.results import NOT_IN_JSON, Health, Limit, Report, Run, Violation
from nnprec.verdict.rules import cheapest

_TONES: dict[Health | None, Tone] = {"degraded": "warning", "ruined": "bad"}


class RunRow(NamedTuple):
    name: str
    run: Run
    met: bool | None  # whether it meets the budget; None without a budget


def run_table(report: Report, rows: Sequence[RunRow], limits: Sequence[Limit] = ()) -> TableBlock:
    runs = [row.run for row in rows]
    digits = Column("digits", [digits_cell(report, run.output.digits) for run in runs])
    worst = Column("worst", [digits_cell(report, _worst_sample(run)) for run in runs])
    asked = any(limit.key == "min_agreement" for limit in limits)
    agreements = [least_agreement(run, asked) for run in runs]
    agree = Column("agree", [Cell(percent(each, 1)) for each in agreements])
    weights = Column("weights", [Cell(size(run.weight_bytes)) for run in runs])
    total = Column("bytes", [Cell(size(run.bytes)) for run in runs])
    columns = [Column("dtype", [Cell(row.name) for row in rows], "text")]
    if len(rows) == 1 and is_converted(report, runs[0]) and not runs[0].varied:
        columns = []  # no dtype was chosen, and the answer names the file
    if is_absolute(limits):
        columns.append(Column("max error", [Cell(largest_error(run)) for run in runs]))
    if leading := list(vector_columns(runs)):
        columns += leading
        if any(y.kl_divergence is not None for run in runs for y in run.outputs):
            columns.append(Column("top-1", [Cell(percent(_top_one(run), 1)) for run in runs]))
        columns += [digits, _optional(worst), _minor(weights), _optional(total)]
    else:
        columns += [digits, _minor(worst)]
        if any(each is not None for each in agreements):
            columns.append(_minor(agree))
        columns += [_optional(weights), total]
    if rows[0].met is not None:
        met = [Cell("met", "good") if row.met else Cell("missed", "bad") for row in rows]
        columns.append(Column("budget", met, "text"))
    if all(layer.error_share is None for run in runs for layer in run.layers):
        return TableBlock(columns)
    shares, modules = map(list, zip(*map(_blame, runs), strict=True))
    columns.append(Column("share", shares, optional=True))
    return TableBlock([*columns, Column("most to blame", modules, "name")])


def is_absolute(limits: Sequence[Limit]) -> bool:
    """Whether a budget limits the outputs' absolute error."""
    return any(limit.key == "max_abs_error" and limit.glob is None for limit in limits)


def largest_error(run: Run) -> str:
    return f"{max(output.max_abs_error or 0.0 for output in run.outputs):.3g}"


def _optional(column: Column) -> Column:
    return replace(column, optional=True)


def _minor(column: Column) -> Column:
    return replace(column, minor=True)


def _top_one(run: Run) -> float | None:
    return least(output.agreement for output in run.outputs if output.kl_divergence is not None)


def _worst_sample(run: Run) -> float | None:
    return least(output.worst_sample_digits for output in run.outputs)


def vector_columns(runs: Sequence[Run]) -> Iterator[Column]:
    """Each has the worst of a run's outputs, as a budget applies to them all."""

    def column(
        title: str, field: str, sign: int, spell: Callable[[float], str]
    ) -> Iterator[Column]:
        def cell(run: Run) -> Cell:
            outputs = [output for output in run.outputs if getattr(output, field) is not None]
            worst = max(outputs, key=lambda output: sign * getattr(output, field), default=None)
            if worst is None:
                return Cell(MISSING)
            return Cell(spell(getattr(worst, field)), _TONES.get(worst.health, "plain"))

        cells = [cell(run) for run in runs]
        if any(each.text != MISSING for each in cells):
            yield Column(title, cells)

    yield from column("KL", "kl_divergence", 1, divergence)
    yield from column("ppl", "perplexity_ratio", 1, change)
    yield from column("cosine", "cosine", -1, cosine)


def _blame(run: Run) -> tuple[Cell, Cell]:
    shares = module_shares(run)
    cause = root_cause(run)
    if cause and cause.code == "input_error":
        shares = {OWN_ERROR: shares.get(OWN_ERROR, 0.0)}
    elif cause:  # blame the layers whose widening cures it, even if their share is 0
        suspects = [owner(run, name) for name in cause.blamed or [cause.layer]]
        shares = {module: shares.get(module, 0.0) for module in suspects}
    module = max(shares, key=shares.__getitem__)
    share = percent(shares[module]) if shares[module] else ""
    return Cell(share), Cell(module if cause or share else "", "bad" if cause else "plain")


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
