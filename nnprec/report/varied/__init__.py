"""The report of `compare --vary`: a run for each value and dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nnprec.config.vary import flow
from nnprec.report.comparison import Comparison
from nnprec.report.document import Document, Gallery, Heading, Picture, visible
from nnprec.report.junit import JunitSuite
from nnprec.report.layers import digits_table, outline
from nnprec.report.notes import worded
from nnprec.report.spreadsheet import Record
from nnprec.report.varied.answers import answers
from nnprec.report.varied.notes import assumptions_by_value, notices
from nnprec.report.varied.results import Outcome, Point, Variant, VariedViolation, assigned
from nnprec.report.varied.tables import tables
from nnprec.results import Report, Run
from nnprec.verdict.rules import cheapest

# The fields that a variant has in common with a report.
_OWN = [x.name for x in fields(Variant) if x.name in {each.name for each in fields(Report)}]


@dataclass(frozen=True, kw_only=True, repr=False)
class VariedComparison(Comparison):
    """Its own fields say only what holds for every run. `variants` has them for each value."""

    samples: int | None  # type: ignore[assignment]
    seed: int | None  # type: ignore[assignment]
    misses: list[VariedViolation]  # type: ignore[assignment]
    variants: list[Variant]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        variants = list(map(_variant, outcomes))
        runs = [
            replace(run, label=f"{run.label} at {assigned(x.varied)}", varied=x.varied)
            for x in outcomes
            for run in x.report.runs
        ]
        misses = [VariedViolation(**vars(m), varied=x.varied) for x in outcomes for m in x.misses]
        # A dtype is the cheapest here only if it is so at every value.
        return cls(
            name=_shared(variants, "name") or "",
            samples=_shared(variants, "samples"),
            seed=_shared(variants, "seed"),
            fingerprint=_shared(variants, "fingerprint") or "",
            input_error=_shared(variants, "input_error") or "",
            assumptions=_common(variants, "assumptions"),
            shortcuts=_common(variants, "shortcuts"),
            quantised=any(x.quantised for x in variants),
            original=variants[0].original,
            fan_in_rule=_shared(variants, "fan_in_rule"),
            reference=min((x.reference for x in variants), key=lambda x: x.verified_digits),
            runs=runs,
            budget=_common(variants, "budget"),
            cheapest=_shared(variants, "cheapest"),
            misses=misses,
            variants=variants,
        )

    def document(self, everything: bool = False) -> Document:
        points, reports = self._points(), list(map(self._report, self.variants))
        document = [*answers(points), *tables(points), *notices(points, everything)]
        for variant, report in zip(self.variants, reports, strict=True) if everything else ():
            table = digits_table(report, outline(report.runs, None))
            document += [Heading("Digits by layer", assigned(variant.varied)), table]
        return [*document, Gallery(self._pictures), *assumptions_by_value(reports, everything)]

    def suites(self) -> Sequence[JunitSuite]:
        return [
            replace(suite, name=f"{run.dtype} at {assigned(run.varied)}")
            for suite, run in zip(super().suites(), self.runs, strict=True)
        ]

    def _records(self, run: Run) -> list[Record]:
        cells = {
            visible(key): x if type(x) in (int, float) else flow(x) for key, x in run.varied.items()
        }
        return [{**record, **cells} for record in super()._records(run)]

    def _pictures(self) -> Sequence[Picture]:
        from nnprec.report.varied.curve import curve

        return [curve(self._points(), _shared(self.variants, "min_digits"))]

    def _report(self, variant: Variant) -> Report:
        runs = [run for run in self.runs if run.varied == variant.varied]
        return Report(**{name: getattr(variant, name) for name in _OWN}, runs=runs)

    def _points(self) -> list[Point]:
        points = []
        for variant in self.variants:
            report = self._report(variant)
            missed = {miss.dtype for miss in self.misses if miss.varied == variant.varied}
            for run in report.runs:
                met = run.dtype not in missed if variant.budget else None
                points.append(Point(run, report, variant.budget, met))
        return points


def _variant(outcome: Outcome) -> Variant:
    best = cheapest(outcome.report.runs, outcome.misses) if outcome.budget else None
    return Variant(
        **{name: x for name, x in worded(outcome.report).items() if name in _OWN},
        varied=outcome.varied,
        budget=outcome.budget,
        min_digits=outcome.min_digits,
        cheapest=best.dtype if best else None,
    )


def _shared(variants: Sequence[Variant], field: str) -> Any:
    """Its value if that is the same in all, or else None."""
    first, *others = (getattr(variant, field) for variant in variants)
    return first if all(other == first for other in others) else None


def _common(variants: Sequence[Variant], field: str) -> list[str]:
    first, *others = (getattr(variant, field) for variant in variants)
    return [item for item in first if all(item in other for other in others)]
