"""What all pictures share: their style, sizes, ticks, legends and lines.

Each is painted twice, since a wide one is illegible on a phone.
"""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from threading import Lock
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nnprec.report.document import Picture, visible
from nnprec.report.phrases import is_exact
from nnprec.report.terminal import shortened
from nnprec.results import LayerResult, Report

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
_COLORS = "0072b2 e69f00 009e73 cc79a7 d55e00 56b4e9 999999 000000 d4c520 7b4fa3"
RED = "#c1121f"
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=[f"#{color}" for color in _COLORS.split()]),
    "text.parse_math": False,  # a $ in a layer's name must not start a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "nnprec",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e8ed",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_WIDE, _NARROW = (9.6, 4.0), (3.6, 2.8)  # inches
_LETTERS = 10  # that fit in an inch, with room between words
_LINE = 0.2  # inches, of a legend
_DRAWING = Lock()  # matplotlib's style belongs to the whole process, so threads take turns
MARKED = 60  # up to this many points get markers; more are drawn as plain lines
_MARKERS = "osD^v"  # for when the colours run out
_COLOR_COUNT = len(_COLORS.split())
_LEGEND = 18  # the lines that it has room for


def nth_style(index: int, label: str) -> dict[str, Any]:
    """Of one line among many."""
    return {
        "color": f"C{index % _COLOR_COUNT}",
        "marker": _MARKERS[index // _COLOR_COUNT % len(_MARKERS)],
        "label": label if index < _LEGEND else "",
    }


def axes_by_name(figure: Figure, names: Sequence[str], keys: Sequence[Hashable] = ()) -> Axes:
    """With a place on x for each name, and ticks where runs of like names, or `keys`, start."""
    axes = figure.subplots()
    axes.set_xlim(-0.5, len(names) - 0.5)
    set_ticks(figure, axes, {i: names[i] for i in _starts(keys or names, most_ticks(figure))})
    return axes


def as_powers_of_ten(axes: Axes) -> None:
    """Labels a y axis that holds log10. A log axis would overflow near float64's largest value."""
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"1e{x:g}" if x else "1"))


def exponent(value: float) -> float:
    """NaN, which leaves a gap, for 0 or infinity."""
    return math.log10(value) if 0 < value < math.inf else math.nan


def _starts(names: Sequence[Hashable], most: int) -> list[int]:
    """Where each name first occurs. Of two that would crowd, the one with more layers stays."""
    first = {name: place for place, name in reversed([*enumerate(names)])}
    ticks: list[int] = []
    for name, _ in Counter(names).most_common():
        if all(abs(first[name] - place) >= len(names) / most for place in ticks):
            ticks.append(first[name])
    return sorted(ticks)


def picture(caption: str, paint: Callable[[Figure], None]) -> Picture:
    def svg(size: tuple[float, float]) -> bytes:
        figure, file = Figure(size), io.BytesIO()
        paint(figure)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        return file.getvalue()

    with _DRAWING, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        return Picture(caption, svg(_WIDE), svg(_NARROW))


def is_narrow(figure: Figure) -> bool:
    return figure.get_figwidth() < _WIDE[0]


def labels(figure: Figure, names: Sequence[str], wide: int, narrow: int) -> list[str]:
    """In at most so many letters, by the figure's width."""
    names = [*map(visible, names)]
    return [*map(shortened(names, narrow if is_narrow(figure) else wide).__getitem__, names)]


def most_ticks(figure: Figure) -> int:
    return 12 if is_narrow(figure) else 20


def set_ticks(figure: Figure, axes: Axes, ticks: Mapping[float, str]) -> None:
    """Along an x axis that has its limits. They slant if they would touch."""
    places, names = [*ticks], labels(figure, [*ticks.values()], 28, 18)
    low, high = axes.get_xlim()
    gap = min((b - a for a, b in pairwise(places)), default=high - low) / (high - low)
    longest = max(map(len, names))
    if longest <= gap * figure.get_figwidth() * _LETTERS:
        axes.set_xticks(places, names)
        return
    angle = 60 if is_narrow(figure) else 40
    axes.set_xticks(places, names, rotation=angle, ha="right", rotation_mode="anchor")
    _heighten(figure, 0.07 * longest * math.sin(math.radians(angle)))


def add_legend(figure: Figure, keys: Mapping[str, Artist] | None = None) -> None:
    """Above the picture. With no keys, it has the first axes' labelled lines."""
    handles, names = figure.axes[0].get_legend_handles_labels()
    if keys is not None:
        handles, names = [*keys.values()], [*keys]
    if not names:
        return
    names = labels(figure, names, 48, 36)
    each = 0.55 + 0.075 * max(map(len, names))  # inches, with the key
    columns = max(int(figure.get_figwidth() / each), 1)
    figure.legend(handles, names, loc="outside upper center", ncols=columns, columnspacing=1)
    _heighten(figure, _LINE * math.ceil(len(names) / columns))


def plotted(report: Report, digits: float | None) -> float:
    """NaN, which leaves a gap, for a figure that is missing or exact."""
    return math.nan if digits is None or is_exact(report, digits) else digits


def plot_digits(
    axes: Axes,
    places: Sequence[float],
    layers: Sequence[tuple[Report, LayerResult]],
    **style: Any,
) -> None:
    """Measured digits with their interval, and predicted ones dashed. `style` has a colour."""
    solid, dashed = line_styles(len(places), style)
    axes.plot(places, [plotted(report, x.digits) for report, x in layers], **solid)
    predicted = [plotted(report, x.predicted_digits) for report, x in layers]
    dashed.update(label="", alpha=0.6)
    axes.plot(places, predicted, **dashed)
    lows, highs = (
        [
            plotted(report, x.digits_interval[end] if x.digits_interval else None)
            for report, x in layers
        ]
        for end in (0, 1)
    )
    axes.fill_between(places, lows, highs, color=style["color"], alpha=0.2, linewidth=0)


def explain_digits(axes: Axes, points: int, layers: Iterable[LayerResult]) -> None:
    """The axis and, if any layer is predicted, the legend's keys for lines of so many points."""
    solid, dashed = line_styles(points, {"color": "gray"})
    if any(layer.predicted_digits is not None for layer in layers):
        axes.plot([], label="measured", **solid)
        axes.plot([], label="predicted", **dashed)
    axes.set_ylabel("significant digits")
    axes.grid(axis="y")


def line_styles(points: int, own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    dashed = own | {"linestyle": "--", "fillstyle": "none"}
    if points > MARKED:
        return own | {"marker": "", "linewidth": 1}, dashed | {"marker": "", "linewidth": 0.7}
    return {"marker": "o", "markersize": 4} | own, {"marker": "o", "markersize": 8} | dashed


def _heighten(figure: Figure, inches: float) -> None:
    figure.set_figheight(figure.get_figheight() + inches)
