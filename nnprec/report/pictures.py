"""The three pictures of a report, as SVG."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, get_args

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from nnprec.report.document import Picture, visible
from nnprec.report.layers import choose_rows
from nnprec.report.names import shortened
from nnprec.report.phrases import is_exact
from nnprec.results import LayerResult, Report, Source

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
_COLORS = "0072b2 e69f00 009e73 cc79a7 d55e00 56b4e9 999999 000000 d4c520 7b4fa3"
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
_WIDTH = 9.6  # inches
_TICKS = 20
_MARKED = 60  # up to this many layers get markers; more are drawn as plain lines
_BARS = 12
_PANELS = 5  # the most that stand side by side
_DECADES = 8  # shown beyond the medians, so that a mask of 1e38 does not flatten the rest
_DRAWING = Lock()  # matplotlib's style belongs to the whole process, so threads take turns


def draw(report: Report) -> list[Picture]:
    return [
        picture(
            "Digits by layer, predicted and measured, with the 95% interval shaded. "
            "Exact layers are left out.",
            lambda figure: _digits(figure, report),
        ),
        picture(
            "Shares of the output's error variance, by layer and source.",
            lambda figure: _shares(figure, report),
        ),
        picture(
            "Each layer's nonzero magnitudes, from the 1st percentile to the largest, against each "
            "storage format's largest (solid) and smallest normal (dashed) values.",
            lambda figure: _magnitudes(figure, report),
        ),
    ]


def picture(caption: str, paint: Callable[[Figure], None]) -> Picture:
    with _DRAWING, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure = Figure((_WIDTH, 4))
        paint(figure)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(caption, svg.getvalue())


def _digits(figure: Figure, report: Report) -> None:
    def inexact(digits: float | None) -> float:
        return math.nan if digits is None or is_exact(report, digits) else digits

    axes, shown = _by_layer(figure, report, "significant digits")
    few = len(shown) <= _MARKED
    solid: dict[str, Any] = {"marker": "o", "markersize": 4} if few else {"linewidth": 1}
    dashed: dict[str, Any] = {"marker": "o", "markersize": 8} if few else {"linewidth": 0.7}
    for index, run in enumerate(report.runs):
        color, layers = f"C{index}", [run.layers[i] for i in shown]
        axes.plot([inexact(x.digits) for x in layers], color=color, label=run.dtype, **solid)
        predicted = [inexact(layer.predicted_digits) for layer in layers]
        axes.plot(predicted, "--", color=color, alpha=0.6, fillstyle="none", **dashed)
        ends = [[*map(inexact, layer.digits_interval or (None, None))] for layer in layers]
        lows, highs = zip(*ends, strict=True)
        axes.fill_between(range(len(shown)), lows, highs, color=color, alpha=0.2, linewidth=0)
    axes.plot([], color="gray", label="measured", **solid)
    axes.plot([], "--", color="gray", label="predicted", fillstyle="none", **dashed)
    figure.legend(loc="outside right upper")


def _shares(figure: Figure, report: Report) -> None:
    runs = report.runs
    rows = choose_rows(runs, _BARS)
    columns = math.ceil(len(runs) / (lines := math.ceil(len(runs) / _PANELS)))
    figure.set_figheight(0.5 + lines * (0.7 + 0.22 * len(rows)))
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    colors = {source: f"C{index}" for index, source in enumerate(get_args(Source))}
    row_of = {runs[0].layers[i].name: y for y, row in enumerate(rows) for i in row.members}
    names = [_label(row.name, 40) for row in rows]
    names += ["all other layers"] * (len(row_of) < len(runs[0].layers))
    for axes, run in zip(panels, runs, strict=False):
        left = [0.0] * len(names)
        for source, color in colors.items():
            widths = [0.0] * len(names)
            for part in run.sources:
                if part.source == source:
                    widths[row_of.get(part.layer, -1)] += part.share
            if any(widths):
                axes.barh(range(len(names)), widths, left=left, color=color)
                left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set(title=run.dtype, xlim=(0, 1.05 * max(left) or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_locator(MaxNLocator(3 if columns > 2 else 6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(axis="x")
    for axes in panels[len(runs) :]:
        axes.set_visible(False)
    used = {part.source for run in runs for part in run.sources}
    if keys := [Patch(color=color, label=s) for s, color in colors.items() if s in used]:
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))


def _magnitudes(figure: Figure, report: Report) -> None:
    """Plots log10 on a linear axis, as a log axis overflows near float64's largest value."""
    axes, shown = _by_layer(figure, report, "magnitude")
    layers = [report.runs[0].layers[index] for index in shown]
    lows, medians, highs = (_exponents(layers, name) for name in ("low", "median", "high"))
    few = len(shown) <= _MARKED
    axes.vlines(range(len(shown)), lows, highs, color="#9db4cf", linewidth=6 if few else 1.2)
    axes.plot(medians, "o", color="#1c2430", markersize=4 if few else 1)
    finite = [x for x in medians if math.isfinite(x)] or [0]
    bottom, top = min(finite) - _DECADES, max(finite) + _DECADES
    keys = {"median": Line2D([], [], color="#1c2430", marker="o", markersize=4, linestyle="")}
    for index, run in enumerate(report.runs):
        layers = [run.layers[i] for i in shown]
        storages = {layer.storage for layer in layers}
        label = storages.pop() if len(storages) == 1 else run.dtype
        if label in keys or f"{label}: off the scale" in keys:
            continue
        drawn = False
        for name, style in (("format_largest", "-"), ("format_smallest_normal", "--")):
            limits = [x if bottom < x < top else math.nan for x in _exponents(layers, name)]
            edges = [x - 0.5 for x in range(len(shown) + 1)]
            axes.step(edges, [*limits, limits[-1]], style, color=f"C{index}", where="post")
            drawn |= any(map(math.isfinite, limits))
        keys[label if drawn else f"{label}: off the scale"] = Line2D([], [], color=f"C{index}")
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, bottom), min(high, top))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"1e{x:g}" if x else "1"))
    figure.legend(keys.values(), keys, loc="outside right upper")


def _exponents(layers: Sequence[LayerResult], name: str) -> list[float]:
    values = (getattr(layer.magnitudes, name, 0) for layer in layers)
    return [math.log10(value) if 0 < value < math.inf else math.nan for value in values]


def _by_layer(figure: Figure, report: Report, quantity: str) -> tuple[Axes, list[int]]:
    """Axes whose x is the layer, without those that only move data; and the indices shown."""
    layers = report.runs[0].layers
    shown = [index for index, layer in enumerate(layers) if not layer.moves_only or not index]
    ticks = range(0, len(shown), math.ceil(len(shown) / _TICKS))
    many = len(shown) > _MARKED
    names = [_label((many and layers[shown[x]].module) or layers[shown[x]].name, 28) for x in ticks]
    axes = figure.subplots()
    if len(names) * max(map(len, names)) > 90:
        axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
        figure.set_figheight(5)
    else:
        axes.set_xticks(ticks, names)
    axes.set(xlim=(-0.5, len(shown) - 0.5), ylabel=quantity)
    axes.grid(axis="y")
    return axes, shown


def _label(name: str, width: int) -> str:
    return shortened([visible(name)], width)[visible(name)]
