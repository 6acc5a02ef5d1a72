"""The picture of the output's digits against a varied key."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnprec.config.vary import flow
from nnprec.report import canvas
from nnprec.report.document import Picture
from nnprec.report.varied.results import Point, series

_MARKERS = "osD^v"  # for when the colours run out
_COLORS = 10
_LEGEND = 18  # the lines that it has room for
_LOG_RATIO = 8  # the least, between the largest and the smallest value, for a log axis


def curve(points: Sequence[Point], min_digits: float | None) -> Picture:
    caption = (
        "The output's digits by value, measured and predicted, with the 95% interval shaded. "
        "Exact results are left out."
    )
    return canvas.picture(caption, lambda figure: _paint(figure, points, min_digits))


def positions(values: Sequence[Any]) -> tuple[list[float], bool]:
    """Where each value lies on the axis, and whether that is by its logarithm.

    It is if that spaces them more evenly. 0 then lies one step left of the smallest other.
    """
    if not all(type(x) in (int, float) and abs(x) <= 1e300 for x in values):
        return [*map(float, range(len(values)))], False
    linear, positive = [*map(float, values)], [x for x in values if x > 0]
    if min(values) < 0 or len(positive) < 2 or max(positive) < _LOG_RATIO * min(positive):
        return linear, False
    low, high = math.log10(min(positive)), math.log10(max(positive))
    logs = [math.log10(x) if x else low - (high - low) / (len(positive) - 1) for x in values]
    return (logs, True) if _widest_gap(logs) < _widest_gap(linear) else (linear, False)


def _widest_gap(places: Sequence[float]) -> float:
    return max(b - a for a, b in pairwise(sorted(places))) / (max(places) - min(places))


def _paint(figure: Figure, points: Sequence[Point], min_digits: float | None) -> None:
    key, lines = series(points)
    values = {flow(point.run.varied[key]): point.run.varied[key] for point in points}
    places, is_log = positions([*values.values()])
    place_of = dict(zip(values, places, strict=True))

    def place(point: Point) -> float:
        return place_of[flow(point.run.varied[key])]

    axes = figure.subplots()
    for index, (label, group) in enumerate(lines.items()):
        line = sorted(group, key=place)
        canvas.plot_digits(
            axes,
            [*map(place, line)],
            [(point.report, point.run.output) for point in line],
            color=f"C{index % _COLORS}",
            marker=_MARKERS[index // _COLORS % len(_MARKERS)],
            label=label * (index < _LEGEND),
        )
    canvas.explain_digits(axes, len(values))
    if min_digits is not None:
        axes.axhline(min_digits, color="#c1121f", linestyle=":", label=f"min_digits {min_digits:g}")
    if missed := [point for point in points if point.met is False]:
        digits = [canvas.plotted(point.report, point.run.output.digits) for point in missed]
        axes.plot(
            [*map(place, missed)],
            digits,
            "x",
            color="#c1121f",
            markersize=11,
            label="misses the budget",
        )
    _ticks(figure, axes, place_of)
    axes.set_xlabel(canvas.labels(figure, [key], 80, 30)[0] + " (log scale)" * is_log)
    canvas.add_legend(figure)


def _ticks(figure: Figure, axes: Axes, place_of: dict[str, float]) -> None:
    """At the values themselves, but for those too close to the one before."""
    low, high = min(place_of.values()), max(place_of.values())
    ticks: dict[float, str] = {}
    for text, place in sorted(place_of.items(), key=lambda item: item[1]):
        if not ticks or place - max(ticks) >= (high - low) / canvas.most_ticks(figure):
            ticks[place] = text
    margin = (high - low) / 20 or max(abs(low), 1)
    axes.set_xlim(low - margin, high + margin)
    canvas.set_ticks(figure, axes, ticks)
