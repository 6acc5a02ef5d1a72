"""Pictures of `compare --vary`, whose x axis is the varied value."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from nnprec.config.vary import flow
from nnprec.report.by_value import VariedRun, series
from nnprec.report.document import Picture
from nnprec.report.pictures.analysis import position_pictures
from nnprec.report.pictures.canvas import (
    RED,
    add_legend,
    explain_digits,
    labels,
    most_ticks,
    nth_style,
    picture,
    plot_digits,
    plotted,
    set_ticks,
)

_LIMITS = 3  # of a budget, that get a picture by value
_LOG_RATIO = 8  # the least, between the largest and the smallest value, for a log axis


def varied_pictures(points: Sequence[VariedRun], min_digits: float | None) -> list[Picture]:
    whose = "worst gradient" if points[0].report.step else "output"
    caption = (
        f"The {whose}'s digits by value, with any 95% interval shaded. Exact results are left out."
    )
    digits = picture(caption, lambda figure: _digits_by_value(figure, points, min_digits))
    # The picture of the digits has their limit already.
    titles = [x for x, found in points[0].limited().items() if found and x != "min_digits"]
    limited = (
        picture(
            f"The figure that {name} limits, by value.",
            partial(_limited_by_value, points=points, name=name),
        )
        for name in titles[:_LIMITS]
    )
    key, groups = series(points)
    named = [
        (flow(point.run.varied[key]) + (f", {name}" if len(groups) > 1 else ""), point.run)
        for name, group in groups.items()
        for point in group
    ]
    return [*limited, digits, *position_pictures(named)]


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


class _ValueAxes:
    """Axes whose x is the varied value, with a line for each group of runs."""

    def __init__(self, figure: Figure, points: Sequence[VariedRun]) -> None:
        self._key, groups = series(points)
        values = {
            flow(point.run.varied[self._key]): point.run.varied[self._key] for point in points
        }
        places, is_log = positions([*values.values()])
        self._place_of, self.count = dict(zip(values, places, strict=True)), len(values)
        self.axes = figure.subplots()
        _value_ticks(figure, self.axes, self._place_of)
        (name,) = labels(figure, [self._key], 80, 30)
        self.axes.set_xlabel(f"{name} (log scale)" if is_log else name)
        self._groups = groups

    def place(self, point: VariedRun) -> float:
        return self._place_of[flow(point.run.varied[self._key])]

    def lines(self) -> Iterator[tuple[list[VariedRun], dict[str, Any]]]:
        """Each one's runs from left to right, and its style."""
        for index, (label, group) in enumerate(self._groups.items()):
            yield sorted(group, key=self.place), nth_style(index, label)

    def cross_out(self, points: Sequence[VariedRun], height: Callable[[VariedRun], float]) -> None:
        if missed := [point for point in points if point.met is False]:
            places, heights = [*map(self.place, missed)], [*map(height, missed)]
            style: dict[str, Any] = {"color": RED, "markersize": 11, "label": "misses the budget"}
            self.axes.plot(places, heights, "x", **style)


def _digits_by_value(figure: Figure, points: Sequence[VariedRun], min_digits: float | None) -> None:
    frame = _ValueAxes(figure, points)
    for line, style in frame.lines():
        outputs = [(point.report, point.run.output) for point in line]
        plot_digits(frame.axes, [*map(frame.place, line)], outputs, **style)
    explain_digits(frame.axes, frame.count, (point.run.output for point in points))
    if min_digits is not None:
        frame.axes.axhline(min_digits, color=RED, linestyle=":", label=f"min_digits {min_digits:g}")
    frame.cross_out(points, lambda point: plotted(point.report, point.run.output.digits))
    add_legend(figure)


def _limited_by_value(figure: Figure, points: Sequence[VariedRun], name: str) -> None:
    """Where each feature has a limit of its own, the worst is drawn as a part of that."""

    def heights(point: VariedRun) -> tuple[float, float]:
        if (found := point.limited().get(name)) is None:
            return math.nan, math.nan
        height, limit = (found.figure, found.limit) if found.feature is None else (found.excess, 1)
        return height if abs(height) < 1e300 else math.nan, limit

    frame = _ValueAxes(figure, points)
    for index, (line, style) in enumerate(frame.lines()):
        places, (figures, limits) = [*map(frame.place, line)], zip(*map(heights, line), strict=True)
        frame.axes.plot(places, figures, markersize=4, **style)
        frame.axes.plot(places, limits, ":_", color=RED, label="" if index else "limit")
    frame.cross_out(points, lambda point: heights(point)[0])
    drawn = [x for point in points for x in heights(point) if not math.isnan(x)]
    if min(drawn) > 0 and max(drawn) > _LOG_RATIO * min(drawn):
        frame.axes.set_yscale("log")
        frame.axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    first = points[0].limited()[name]
    (label,) = labels(figure, [name], 48, 30)
    frame.axes.set_ylabel(label if first is None or first.feature is None else "error / limit")
    frame.axes.grid(axis="y")
    add_legend(figure)


def _value_ticks(figure: Figure, axes: Axes, place_of: dict[str, float]) -> None:
    """At the values themselves, but for those too close to the one before."""
    low, high = min(place_of.values()), max(place_of.values())
    ticks: dict[float, str] = {}
    for text, place in sorted(place_of.items(), key=lambda item: item[1]):
        if not ticks or place - max(ticks) >= (high - low) / most_ticks(figure):
            ticks[place] = text
    margin = (high - low) / 20 or max(abs(low), 1)
    axes.set_xlim(low - margin, high + margin)
    set_ticks(figure, axes, ticks)
