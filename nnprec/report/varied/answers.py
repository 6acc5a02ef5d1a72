"""What a report of several values opens with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.errors import listed
from nnprec.report.document import Answer
from nnprec.report.grouping import grouped
from nnprec.report.phrases import breakage, figure, is_exact_run
from nnprec.report.varied.results import Point, Variant, assigned, by_dtype, named


def answers(points: Sequence[Point], variants: Sequence[Variant]) -> list[Answer]:
    if variants[0].budget:
        first, others = _passing(points, variants), []
    else:
        first, *others = (_span(dtype, own) for dtype, own in by_dtype(points).items())
    if any(variant.quantised for variant in variants):
        first = replace(first, text=f"{first.text} The quantised weights are taken as exact.")
    return [first, *others, *_without_effect(points, variants)]


def _passing(points: Sequence[Point], variants: Sequence[Variant]) -> Answer:
    terms = variants[0].budget
    same = all(variant.budget == terms for variant in variants)
    budget = f"the budget ({listed(terms, limit=2)})" if same else "the budget"
    passing = grouped((x.run for x in points if x.met), lambda run: run.dtype)
    if not passing:
        best = max(points, key=lambda point: point.run.output.digits or 0)
        text = f"No value meets {budget}. The best, {best.run.label}, {_kept(best)}."
        return Answer(text, "bad")
    values = grouped(passing, lambda dtype: named([run.varied for run in passing[dtype]]))
    text = "; ".join(f"{each} in {listed(dtypes)}" for each, dtypes in values.items())
    return Answer(f"These meet {budget}: {text}.", "good")


def _span(dtype: str, points: Sequence[Point]) -> Answer:
    """The best and the worst value of one dtype."""
    ranked = sorted(points, key=lambda point: -(point.run.output.digits or 0))
    best, worst = ranked[0], ranked[-1]
    text = f"{dtype or 'The output'} {_kept(best)} at {assigned(best.run.varied)}"
    if worst is not best:
        text += f", and {_kept(worst)} at {assigned(worst.run.varied)}"
        if _kept(best) == _kept(worst):
            text = f"{dtype or 'The output'} {_kept(best)} at every value"
    if broken := [point.run.varied for point in points if breakage(point.run)]:
        return Answer(f"{text}. It breaks at {named(broken, limit=4)}.", "bad")
    return Answer(f"{text}.")


def _kept(point: Point) -> str:
    exact = is_exact_run(point.report, point.run)
    return "is exact" if exact else f"keeps {figure(point.run.output.digits, 1)} digits"


def _without_effect(points: Sequence[Point], variants: Sequence[Variant]) -> Iterator[Answer]:
    """Another key or an option may hide a varied one, and a flat curve would not say so."""
    if any(variant.budget != variants[0].budget for variant in variants):
        return
    for key in variants[0].varied:
        if all(variant.varied[key] == variants[0].varied[key] for variant in variants):
            continue
        groups = [
            group
            for own in by_dtype(points).values()
            for group in grouped(own, lambda x: assigned({**x.run.varied, key: None})).values()  # noqa: B023
        ]
        if all(x.run.layers == group[0].run.layers for group in groups for x in group):
            yield Answer(
                f"{key} has no effect here: all its values give the same figures.", "warning"
            )
