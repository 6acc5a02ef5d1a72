"""The runs of `compare --vary` in words and tables. Each line names the values it holds for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from nnprec.config.budget import KEYS
from nnprec.config.vary import flow
from nnprec.errors import listed
from nnprec.precision.cache import CACHE_KEY
from nnprec.report.assumptions import assumption_lines, assumptions, budget_terms
from nnprec.report.comparison import RunRow, run_columns
from nnprec.report.document import (
    Answer,
    Cell,
    Column,
    Document,
    Heading,
    Notice,
    TableBlock,
    grouped,
)
from nnprec.report.findings import Fold, breakage, fold, notice, root_cause, trouble_in
from nnprec.report.limited import LimitedFigure, limit_title, limited_cell, limited_figure
from nnprec.report.phrases import EXACT_WEIGHTS, digits_cell, divergence, is_exact_run, kept_digits
from nnprec.results import (
    Finding,
    Limit,
    Report,
    Run,
)

_Values = Mapping[str, Any]  # a value for each key

_OPTIONAL = ("agreement", "weight_bytes")  # in a narrow terminal they make room for the values
_VALUES = 4  # that a line names
_LINES = 8  # of assumptions that hold for only some values


class VariedRun(NamedTuple):
    """A run, beside the report that it would be in by itself."""

    run: Run
    report: Report
    limits: Sequence[Limit]
    met: bool | None  # whether it meets the budget; None without a budget

    def limited(self) -> dict[str, LimitedFigure | None]:
        """The figure that each limit holds, under its title."""
        return {limit_title(limit): limited_figure(self.run, limit) for limit in self.limits}


def answers_by_value(points: Sequence[VariedRun]) -> list[Answer]:
    if points[0].limits:
        first, others = _passing(points), []
    else:
        first, *others = (_span(dtype, own) for dtype, own in _by_dtype(points).items())
    if any(point.report.quantised for point in points):
        first = replace(first, text=first.text + EXACT_WEIGHTS)
    if original := points[0].report.original:
        first = replace(first, text=f"{first.text} The reference is the original {original}.")
    return [first, *others, *_without_effect(points)]


def _passing(points: Sequence[VariedRun]) -> Answer:
    terms = budget_terms(points[0].limits)
    same = all(point.limits == points[0].limits for point in points)
    budget = f"the budget ({listed(terms, limit=2)})" if same else "the budget"
    passing = grouped((x.run for x in points if x.met), lambda run: run.dtype)
    if not passing:
        return Answer(f"No value meets {budget}. {_best(points)}", "bad")
    values = grouped(passing, lambda dtype: _named([run.varied for run in passing[dtype]]))
    text = ", and with ".join(f"{each} in {listed(dtypes)}" for each, dtypes in values.items())
    return Answer(f"With {text}, {budget} is met.", "good")


def _best(points: Sequence[VariedRun]) -> str:
    """By the first figure that is limited in the outputs' own units, or else by digits."""
    for limit in points[0].limits:
        title = limit_title(limit)
        errors = [(found, point) for point in points if (found := point.limited().get(title))]
        if errors and limit.glob is None and KEYS[limit.key].scale == "error":
            found, best = min(errors, key=lambda each: each[0].excess)
            wording = KEYS[limit.key].wording.format(limited_cell(found).text)
            return f"The best, {best.run.label}, {wording}."
    best = max(points, key=lambda point: point.run.output.digits or 0)
    return f"The best, {best.run.label}, {_kept(best)}."


def _span(dtype: str, points: Sequence[VariedRun]) -> Answer:
    """The best and the worst value of one dtype."""
    ranked = sorted(points, key=lambda point: -(point.run.output.digits or 0))
    best, worst = ranked[0], ranked[-1]
    text = f"{dtype or 'The output'} {_kept(best)} at {assigned(best.run.varied)}"
    if worst is not best:
        text += f", and {_kept(worst)} at {assigned(worst.run.varied)}"
        if _kept(best) == _kept(worst):
            text = f"{dtype or 'The output'} {_kept(best)} at every value"
    if broken := [point.run.varied for point in points if breakage(point.run)]:
        return Answer(f"{text}. It breaks at {_named(broken, limit=4)}.", "bad")
    return Answer(f"{text}.")


def _kept(point: VariedRun) -> str:
    kept, kl = kept_digits(point.report, point.run), point.run.output.kl_divergence
    if point.run.output.backward and not is_exact_run(point.report, point.run):
        return f"{kept} of the worst gradient"
    return f"{kept} (KL {divergence(kl)})" if kl else kept


def _without_effect(points: Sequence[VariedRun]) -> Iterator[Answer]:
    """Another key or an option may hide a varied one, and a flat curve would not say so."""

    def figures(point: VariedRun) -> object:
        return point.run.layers, point.run.bytes, point.limits

    for key in points[0].run.varied:
        pairs = [pair for group in _along(points, key).values() for pair in pairwise(group)]
        if pairs and all(figures(a) == figures(b) for a, b in pairs):
            text = f"{key} has no effect here: all its values give the same figures."
            yield Answer(text, "warning")


def tables_by_value(points: Sequence[VariedRun]) -> Document:
    key, groups = series(points)
    with_dtype = "" in _by_dtype(points)
    document: Document = []
    for name, group in groups.items():
        if name:
            document.append(Heading(name))
        document.append(_table(group, key, with_dtype))
    return document


def _table(points: Sequence[VariedRun], key: str, with_dtype: bool) -> TableBlock:
    # Row by row, since each value's own reference says which of its figures are exact.
    rows = [run_columns(x.report, [RunRow(x.run.dtype, x.run, x.met)]) for x in points]
    columns = [Column(key, [Cell(flow(point.run.varied[key])) for point in points], "text")]
    if with_dtype:
        columns.append(Column("dtype", [Cell(point.run.dtype) for point in points], "text"))
    limited = [point.limited() for point in points]
    for title in dict.fromkeys(title for each in limited for title in each):
        columns.append(Column(title, [limited_cell(each.get(title)) for each in limited]))
    if "met" in rows[0]:  # beside the figures that decide it
        columns.append(replace(rows[0]["met"], cells=[row["met"].cells[0] for row in rows]))
    whole = (limit for limit in points[0].limits if limit.glob is None)
    shown = {KEYS[x.key].figure for x in whole if x.key != "min_digits"}  # not to show twice
    for name, first in rows[0].items():
        in_all = all(name in row for row in rows)  # a varied `output_kind` changes the figures
        if in_all and name not in ("dtype", "met", *shown):
            cells = [row[name].cells[0] for row in rows]
            optional = first.optional or name in _OPTIONAL
            columns.append(replace(first, cells=cells, optional=optional))
        if name == "digits":
            cells = [digits_cell(x.report, x.run.output.predicted_digits) for x in points]
            is_crowded = bool(limited[0] or points[0].report.step or points[0].run.cache_bytes)
            columns.append(Column("predicted", cells, optional=is_crowded))
    return TableBlock(columns)


def notices_by_value(points: Sequence[VariedRun], everything: bool) -> Iterator[Notice]:
    """Unless all are asked for, a dtype's runs with one root cause share the first's notice."""
    if everything:
        for point in points:
            yield from (_notice(point, each) for each in fold([point.run], everything))
        return
    causes = [(x, cause) for x in points if (cause := root_cause(x.run) or _outliers(x.run))]
    kinds = grouped(causes, lambda x: (x[0].run.dtype, trouble_in(x[0].run, x[1])))
    for (point, cause), *others in kinds.values():
        first = _notice(point, Fold(point.run, [cause]))
        if others:
            likewise = f"Likewise at {_named([x.run.varied for x, _ in others], _VALUES)}."
            first = replace(first, lines=[first.lines[0], likewise, *first.lines[1:]])
        yield first


def _outliers(run: Run) -> Finding | None:
    """They say why one format of the cache does worse than its bits would suggest."""
    warnings = (finding for finding in run.findings if finding.severity == "warning")
    return next((finding for finding in warnings if finding.code == "outlier_channels"), None)


def assumptions_by_value(reports: Sequence[Report], everything: bool) -> Document:
    if not everything:  # the references then share a line, with digits that all of them have
        weakest = min((x.reference for x in reports), key=lambda check: check.verified_digits)
        reports = [replace(report, reference=weakest) for report in reports]
    runs = [run for report in reports for run in report.runs]
    if not everything:
        reports = [replace(x, runs=[*map(_without_varied_cache, x.runs)]) for x in reports]
    holds: dict[str, list[_Values]] = {}  # where each line does
    for report in reports:
        for line in dict.fromkeys(assumption_lines(report, everything, runs)):
            holds.setdefault(line, []).append(report.runs[0].varied)
    every = [report.runs[0].varied for report in reports]
    shared = [line for line, some in holds.items() if some == every]
    own = [
        f"At {_named(_deciding(some, every), None if everything else _VALUES)}: {line}"
        for line, some in holds.items()
        if some != every
    ]
    if not everything and len(own) > _LINES + 1:
        own[_LINES:] = [f"{len(own) - _LINES} more hold for only some values."]
    return assumptions([*shared, *own], everything)


def _without_varied_cache(run: Run) -> Run:
    """A line for each value would only repeat the table's first column."""
    if f"precision.{CACHE_KEY}" not in run.varied:
        return run
    return replace(run, precision={k: v for k, v in run.precision.items() if k != CACHE_KEY})


def _notice(point: VariedRun, findings: Fold) -> Notice:
    plain = notice(point.report, findings)
    return replace(plain, title=f"{plain.title} at {assigned(point.run.varied)}")


def series(points: Sequence[VariedRun]) -> tuple[str, dict[str, list[VariedRun]]]:
    """The key with the most values, and by name the groups of runs that differ only in that."""
    choices = [point.run.varied for point in points]
    key = max(choices[0], key=lambda each: len({flow(choice[each]) for choice in choices}))
    return key, _along(points, key)


def assigned(varied: _Values) -> str:
    """`seed=1, input.noise=0.1`."""
    return ", ".join(f"{key}={flow(value)}" for key, value in varied.items())


def _by_dtype(points: Sequence[VariedRun]) -> dict[str, list[VariedRun]]:
    """Where the dtype itself changes with the value, the runs are one group with no name."""
    groups = grouped(points, lambda point: point.run.dtype)
    choices = len({assigned(point.run.varied) for point in points})
    return groups if all(len(x) == choices for x in groups.values()) else {"": list(points)}


def _along(points: Sequence[VariedRun], key: str) -> dict[str, list[VariedRun]]:
    return {
        ", ".join(filter(None, (dtype, rest))): group
        for dtype, own in _by_dtype(points).items()
        for rest, group in grouped(own, lambda x: assigned(_without(x.run.varied, key))).items()
    }


def _deciding(some: Sequence[_Values], every: Sequence[_Values]) -> Sequence[_Values]:
    """`some` of `every` choice, without the keys that they have at all values."""
    for key in every[0]:
        rests = {assigned(rest): rest for rest in (_without(choice, key) for choice in some)}
        if len(some[0]) > 1 and len(rests) * len({flow(x[key]) for x in every}) == len(some):
            some = list(rests.values())
    return some


def _without(varied: _Values, key: str) -> _Values:
    return {other: value for other, value in varied.items() if other != key}


def _named(choices: Sequence[_Values], limit: int | None = None) -> str:
    """`seed=1, 2 and 3`; with several keys, `(seed, input.noise)=(1, 0.1) and (2, 0.1)`."""
    form = "({})" if len(choices[0]) > 1 else "{}"
    values = [form.format(", ".join(map(flow, choice.values()))) for choice in choices]
    return f"{form.format(', '.join(choices[0]))}={listed(values, limit)}"
