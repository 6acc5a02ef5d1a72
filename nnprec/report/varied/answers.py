"""What a report of several values opens with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from nnprec.errors import listed
from nnprec.report.causes import breakage
from nnprec.report.document import Answer
from nnprec.report.grouping import grouped
from nnprec.report.phrases import kept_digits
from nnprec.report.subjects import EXACT_WEIGHTS
from nnprec.report.varied.results import Point, along, assigned, by_dtype, named


def answers(points: Sequence[Point]) -> list[Answer]:
    if points[0].budget:
        first, others = _passing(points), []
    else:
        first, *others = (_span(dtype, own) for dtype, own in by_dtype(points).items())
    if any(point.report.quantised for point in points):
        first = replace(first, text=first.text + EXACT_WEIGHTS)
    if original := points[0].report.original:
        first = replace(first, text=f"{first.text} The reference is the original {original}.")
    return [first, *others, *_without_effect(points)]


def _passing(points: Sequence[Point]) -> Answer:
    terms = points[0].budget
    same = all(point.budget == terms for point in points)
    budget = f"the budget ({listed(terms, limit=2)})" if same else "the budget"
    passing = grouped((x.run for x in points if x.met), lambda run: run.dtype)
    if not passing:
        best = max(points, key=lambda point: point.run.output.digits or 0)
        text = f"No value meets {budget}. The best, {best.run.label}, {_kept(best)}."
        return Answer(text, "bad")
    values = grouped(passing, lambda dtype: named([run.varied for run in passing[dtype]]))
    text = ", and with ".join(f"{each} in {listed(dtypes)}" for each, dtypes in values.items())
    return Answer(f"With {text}, {budget} is met.", "good")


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
    return kept_digits(point.report, point.run)


def _without_effect(points: Sequence[Point]) -> Iterator[Answer]:
    """Another key or an option may hide a varied one, and a flat curve would not say so."""

    def figures(point: Point) -> object:
        return point.run.layers, point.run.bytes, point.budget

    for key in points[0].run.varied:
        pairs = [pair for group in along(points, key).values() for pair in pairwise(group)]
        if pairs and all(figures(a) == figures(b) for a, b in pairs):
            text = f"{key} has no effect here: all its values give the same figures."
            yield Answer(text, "warning")
