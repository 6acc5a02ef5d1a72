"""Findings and assumptions, each with the values at which it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.report.assumptions import assumption_lines, assumptions
from nnprec.report.causes import root_cause, trouble_in
from nnprec.report.document import Document, Notice
from nnprec.report.findings import Fold, fold, notice
from nnprec.report.grouping import grouped
from nnprec.report.varied.results import Point, Varied, assigned, deciding, named
from nnprec.results import Report

_VALUES = 4  # that a line names
_LINES = 8  # of assumptions that hold for only some values


def notices(points: Sequence[Point], everything: bool) -> Iterator[Notice]:
    """Unless all are asked for, a dtype's runs with one root cause share the first's notice."""
    if everything:
        for point in points:
            yield from (_notice(point, each) for each in fold([point.run], everything))
        return
    causes = [(x, cause) for x in points if (cause := root_cause(x.run))]
    kinds = grouped(causes, lambda x: (x[0].run.dtype, trouble_in(x[0].run, x[1])))
    for (point, cause), *others in kinds.values():
        first = _notice(point, Fold(point.run, [cause]))
        if others:
            likewise = f"Likewise at {named([x.run.varied for x, _ in others], _VALUES)}."
            first = replace(first, lines=[first.lines[0], likewise, *first.lines[1:]])
        yield first


def assumptions_by_value(reports: Sequence[Report], everything: bool) -> Document:
    if not everything:  # the references then share a line, with digits that all of them have
        weakest = min((x.reference for x in reports), key=lambda check: check.verified_digits)
        reports = [replace(report, reference=weakest) for report in reports]
    runs = [run for report in reports for run in report.runs]
    holds: dict[str, list[Varied]] = {}  # where each line does
    for report in reports:
        for line in dict.fromkeys(assumption_lines(report, everything, runs)):
            holds.setdefault(line, []).append(report.runs[0].varied)
    every = [report.runs[0].varied for report in reports]
    shared = [line for line, some in holds.items() if some == every]
    own = [
        f"At {named(deciding(some, every), None if everything else _VALUES)}: {line}"
        for line, some in holds.items()
        if some != every
    ]
    if not everything and len(own) > _LINES + 1:
        own[_LINES:] = [f"{len(own) - _LINES} more hold for only some values."]
    return assumptions([*shared, *own], everything)


def _notice(point: Point, findings: Fold) -> Notice:
    plain = notice(point.report, findings)
    return replace(plain, title=f"{plain.title} at {assigned(point.run.varied)}")
