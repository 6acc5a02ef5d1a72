"""The report of `compare`: every dtype on one screen, and the cheapest that meets a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from nnprec.diagnose.severity import is_costly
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
from nnprec.report.gradients import (
    Gradients,
    figure_columns,
    gradients_by_dtype,
    kept_of_gradients,
    loss_of,
    scales_by_dtype,
)
from nnprec.report.layers import digits_table, kind_table, outline
from nnprec.report.output_errors import errors_in_range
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
from nnprec.report.positions import by_position
from nnprec.results import NOT_IN_JSON, Health, Limit, Report, Run, Violation
from nnprec.verdict.rules import cheapest

_TONES: dict[Health | None, Tone] = {"degraded": "warning", "ruined": "bad"}
_VECTOR_COLUMNS = {
    "kl_divergence": ("KL", max, divergence),
    "perplexity_ratio": ("ppl", max, change),
    "cosine": ("cosine", min, cosine),
}
_BLOCKS = 12  # rows of a large model


@dataclass(frozen=True, kw_only=True)
class Remedied:
    """A dtype that breaks, run again with the values to give `--set`."""

    settings: tuple[str, ...]
    loss_scale: float | None = None  # and for `--train loss_scale=`, if it took another
    run: Run
    misses: list[Violation]


class RunRow(NamedTuple):
    name: str
    run: Run
    met: bool | None  # whether it meets the budget; None without a budget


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
            *self.caveats(),
            *side_by_side(self, self._rows(), self.limits, everything),
        ]
        document += error_notices(self, everything) if everything else self._root_causes()
        if self.step:
            document += gradients_by_dtype(self, everything)
        if everything or not self.step:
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
        caveat = EXACT_WEIGHTS if self.quantised else ""
        return replace(found, text=against(self) + found.text + caveat)

    def _choice(self) -> Answer:
        best = max(self.runs, key=lambda run: run.output.digits or 0)
        if is_absolute(self.limits):
            best = min(self.runs, key=_max_abs_error)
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
            if self.step:
                poor = "degrades the gradients"
            return Answer(
                f"{'every' if self.original else 'Every'} dtype breaks, or {poor}.", "bad"
            )
        good, option = "keeps a digit", "--min-digits"
        if self.step:
            good = "works"
        elif vectors:
            key = "max_kl" if vectors[0].cosine is None else "min_cosine"
            good, option = "works", f"--budget {key}=LIMIT"
        text = f"{sound.label} is the cheapest dtype that {good}: it {self._offer(sound)}."
        return Answer(f"{text} Ask for more with {option}.")

    def _offer(self, run: Run) -> str:
        kept = kept_of_gradients(self, run) if self.step else kept_digits(self, run)
        if is_absolute(self.limits):
            kept = f"is off by up to {largest_error(run)}, and {kept}"
        if self.step:
            return kept
        figures = vector_figures(run)
        cost = size(run.bytes)
        if figures and size(run.weight_bytes) != cost:  # the table then leads with the weights
            cost = f"{size(run.weight_bytes)} of weights ({cost} with one sample's results)"
        return f"has {figures}, and {kept} in {cost}" if figures else f"{kept} in {cost}"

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


def side_by_side(
    report: Report, rows: Sequence[RunRow], limits: Sequence[Limit], everything: bool
) -> Document:
    """A row for each run, and then the figures that have no column there."""
    return [
        TableBlock([*run_columns(report, rows, limits).values()]),
        *scales_by_dtype(report.runs),
        *errors_in_range(report, everything),
        *(by_position(report) if everything else ()),
    ]


def run_columns(
    report: Report, rows: Sequence[RunRow], limits: Sequence[Limit] = ()
) -> dict[str, Column]:
    """By what each shows, from left to right."""
    runs, columns = [row.run for row in rows], {}
    # A lone converted file had no dtype chosen for it, and the answer names it.
    if len(rows) > 1 or runs[0].varied or not is_converted(report, runs[0]):
        columns["dtype"] = Column("dtype", [Cell(row.name) for row in rows], "text")
    if is_absolute(limits):
        columns["max_abs_error"] = Column("max error", [Cell(largest_error(run)) for run in runs])
    columns |= (_step_columns if report.step else _output_columns)(report, runs, limits)
    if rows[0].met is not None:
        met = [Cell("met", "good") if row.met else Cell("missed", "bad") for row in rows]
        columns["met"] = Column("budget", met, "text")
    if any(layer.error_share is not None for run in runs for layer in run.layers):
        shares, modules = map(list, zip(*map(_blame, runs), strict=True))
        columns["error_share"] = Column("share", shares, optional=True)
        columns["module"] = Column("most to blame", modules, "name")
    return columns


def _step_columns(
    report: Report, runs: Sequence[Run], limits: Sequence[Limit]
) -> dict[str, Column]:
    parts = [*map(Gradients.of, runs)]
    columns = {
        "median_digits": Column("median", [digits_cell(report, x.digits) for x in parts]),
        "digits": Column("worst", [digits_cell(report, x.least_digits) for x in parts]),
    }
    if any(limit.key == "min_cosine" for limit in limits):
        columns |= _vector_columns(runs)
    columns |= figure_columns(parts)
    if any(losses := [*map(loss_of, runs)]):
        cells = [digits_cell(report, loss.digits if loss else None) for loss in losses]
        columns["loss"] = Column("loss", cells, minor=True)
    return columns | {"bytes": Column("bytes", [Cell(size(x.bytes)) for x in runs], optional=True)}


def _output_columns(
    report: Report, runs: Sequence[Run], limits: Sequence[Limit]
) -> dict[str, Column]:
    vectors = _vector_columns(runs)
    digits = [digits_cell(report, run.output.digits) for run in runs]
    columns = vectors | {"digits": Column("digits", digits)}
    if any(run.cache_bytes for run in runs):
        cells = [Cell(size(round(x.cache_bytes)) if x.cache_bytes else MISSING) for x in runs]
        columns = {"cache_bytes": Column("cache/token", cells), **columns}
    worst = [digits_cell(report, _worst_sample(run)) for run in runs]
    weights = [Cell(size(run.weight_bytes)) for run in runs]
    total = [Cell(size(run.bytes)) for run in runs]
    if vectors:
        columns["worst_sample_digits"] = Column("worst", worst, optional=True)
        columns["weight_bytes"] = Column("weights", weights, minor=True)
        columns["bytes"] = Column("bytes", total, optional=True)
    else:
        columns["worst_sample_digits"] = Column("worst", worst, minor=True)
        asked = any(limit.key == "min_agreement" for limit in limits)
        agreements = [least_agreement(run, asked) for run in runs]
        if any(each is not None for each in agreements):
            cells = [Cell(percent(each, 1)) for each in agreements]
            columns["agreement"] = Column("agree", cells, minor=True)
        columns["weight_bytes"] = Column("weights", weights, optional=True)
        columns["bytes"] = Column("bytes", total)
    return columns


def is_absolute(limits: Sequence[Limit]) -> bool:
    """Whether a budget limits the outputs' absolute error."""
    return any(limit.key == "max_abs_error" and limit.glob is None for limit in limits)


def largest_error(run: Run) -> str:
    return f"{_max_abs_error(run):.3g}"


def _max_abs_error(run: Run) -> float:
    return max(output.max_abs_error or 0.0 for output in run.outputs)


def _top_one(run: Run) -> float | None:
    return least(output.agreement for output in run.outputs if output.kl_divergence is not None)


def _worst_sample(run: Run) -> float | None:
    return least(output.worst_sample_digits for output in run.outputs)


def _vector_columns(runs: Sequence[Run]) -> dict[str, Column]:
    """Each has the worst of a run's outputs, as a budget applies to them all."""
    columns = {}
    for name, (heading, pick_worst, spell) in _VECTOR_COLUMNS.items():
        value = attrgetter(name)
        having = ([x for x in run.outputs if value(x) is not None] for run in runs)
        worst = [pick_worst(outputs, key=value, default=None) for outputs in having]
        if any(worst):
            cells = [
                Cell(spell(value(x)), _TONES.get(x.health, "plain")) if x else Cell(MISSING)
                for x in worst
            ]
            columns[name] = Column(heading, cells)
    if "kl_divergence" in columns:
        columns["top_one"] = Column("top-1", [Cell(percent(_top_one(run), 1)) for run in runs])
    return columns


def _blame(run: Run) -> tuple[Cell, Cell]:
    shares = module_shares(run)
    cause = root_cause(run)
    if cause and cause.code == "input_error":
        shares = {OWN_ERROR: shares.get(OWN_ERROR, 0.0)}
    elif cause:  # blame the layers whose widening cures it, even if their share is 0
        # A step is widened by whole modules, in both passes, which says less than its cause does.
        cured = [] if run.output.backward else cause.blamed
        suspects = [owner(run, name) for name in cured or [cause.layer]]
        shares = {module: shares.get(module, 0.0) for module in suspects}
    module = max(shares, key=shares.__getitem__)
    share = percent(shares[module]) if shares[module] else ""
    return Cell(share), Cell(module if cause or share else "", "bad" if cause else "plain")


def _is_sound(run: Run) -> bool:
    return not breakage(run) and all(map(is_usable, run.outputs))
