"""The report of `compare --vary`, as data: a run for each value and dtype.

What differs from value to value is kept with each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from nnprec.config.vary import flow
from nnprec.report.assumptions import budget_terms, worded
from nnprec.report.by_value import (
    VariedRun,
    answers_by_value,
    assigned,
    assumptions_by_value,
    notices_by_value,
    tables_by_value,
)
from nnprec.report.comparison import Comparison
from nnprec.report.document import (
    Document,
    Gallery,
    Heading,
    Picture,
    visible,
)
from nnprec.report.gradients import gradients_by_dtype, projection_caveat, scales_by_dtype
from nnprec.report.layers import digits_table, outline
from nnprec.report.positions import by_position
from nnprec.report.presentable import JunitSuite, Record
from nnprec.results import (
    NOT_IN_JSON,
    ChangedSetting,
    FanInRule,
    InputOrigin,
    Limit,
    ReferenceCheck,
    Report,
    Run,
    TrainingStep,
    Violation,
)
from nnprec.verdict.rules import cheapest


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The report's own fields, as they are for the runs that have these values."""

    varied: dict[str, Any]
    name: str
    samples: int
    seed: int
    fingerprint: str
    input_error: str
    input_origins: list[InputOrigin]
    assumptions: list[str]
    shortcuts: list[str]
    quantised: bool
    original: str | None
    changed_settings: list[ChangedSetting]
    step: TrainingStep | None
    fan_in_rule: FanInRule | None
    reference: ReferenceCheck
    budget: list[str]
    limits: Sequence[Limit] = field(default=(), metadata=NOT_IN_JSON)
    min_digits: float | None  # the budget's, for every output
    cheapest: str | None


# The fields that a variant has in common with a report.
_OWN = [x.name for x in fields(Variant) if x.name in {each.name for each in fields(Report)}]


@dataclass(frozen=True, kw_only=True)
class VariedViolation(Violation):
    varied: dict[str, Any]


class ValueResult(NamedTuple):
    """What one choice of values gave."""

    varied: dict[str, Any]
    report: Report
    limits: Sequence[Limit]
    misses: Sequence[Violation]


@dataclass(frozen=True, kw_only=True, repr=False)
class VariedComparison(Comparison):
    """Its own fields say only what holds for every run. `variants` has them for each value."""

    samples: int | None  # type: ignore[assignment]
    seed: int | None  # type: ignore[assignment]
    misses: list[VariedViolation]  # type: ignore[assignment]
    variants: list[Variant]

    @classmethod
    def of(cls, outcomes: Sequence[ValueResult]) -> Self:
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
            input_origins=_common(variants, "input_origins"),
            assumptions=_common(variants, "assumptions"),
            shortcuts=_common(variants, "shortcuts"),
            quantised=any(x.quantised for x in variants),
            original=variants[0].original,
            changed_settings=_common(variants, "changed_settings"),
            step=_shared(variants, "step"),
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
        document: Document = [
            *answers_by_value(points),
            *projection_caveat(reports[0]),
            *tables_by_value(points),
        ]
        document += [*scales_by_dtype(self.runs), *notices_by_value(points, everything)]
        if everything:
            for variant, report in zip(self.variants, reports, strict=True):
                if report.step:
                    document += gradients_by_dtype(report, everything, assigned(variant.varied))
                document += by_position(report, assigned(variant.varied))
                table = digits_table(report, outline(report.runs, None))
                document += [Heading("Digits by layer", assigned(variant.varied)), table]
        return [*document, Gallery(self._pictures), *assumptions_by_value(reports, everything)]

    @property
    def is_of_steps(self) -> bool:
        return self.variants[0].step is not None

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
        from nnprec.report.pictures.varied import varied_pictures

        return varied_pictures(self._points(), _shared(self.variants, "min_digits"))

    def _report(self, variant: Variant) -> Report:
        runs = [run for run in self.runs if run.varied == variant.varied]
        return Report(**{name: getattr(variant, name) for name in _OWN}, runs=runs)

    def _points(self) -> list[VariedRun]:
        points = []
        for variant in self.variants:
            report = self._report(variant)
            missed = {miss.dtype for miss in self.misses if miss.varied == variant.varied}
            for run in report.runs:
                met = run.dtype not in missed if variant.budget else None
                points.append(VariedRun(run, report, variant.limits, met))
        return points


def _variant(outcome: ValueResult) -> Variant:
    best = cheapest(outcome.report.runs, outcome.misses) if outcome.limits else None
    min_digits = (x.value for x in outcome.limits if (x.key, x.glob) == ("min_digits", None))
    return Variant(
        **{name: x for name, x in worded(outcome.report).items() if name in _OWN},
        varied=outcome.varied,
        budget=budget_terms(outcome.limits),
        limits=outcome.limits,
        min_digits=next((x for x in min_digits if not isinstance(x, tuple)), None),
        cheapest=best.dtype if best else None,
    )


def _shared(variants: Sequence[Variant], name: str) -> Any:
    """A field's value if that is the same in all, or else None."""
    first, *others = (getattr(variant, name) for variant in variants)
    return first if all(other == first for other in others) else None


def _common(variants: Sequence[Variant], name: str) -> list[Any]:
    first, *others = (getattr(variant, name) for variant in variants)
    return [item for item in first if all(item in other for other in others)]
