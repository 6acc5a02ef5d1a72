"""The three pictures of a report, as SVG."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from nnprec.report import canvas
from nnprec.report.blocks import block_names
from nnprec.report.document import Picture
from nnprec.report.layers import choose_rows
from nnprec.report.subjects import title
from nnprec.results import LayerResult, Report, Source

_BARS = 12
_PANELS = 5  # the most that stand side by side
_SLIVER = 0.001  # a source with a smaller share cannot be seen, and is left out
_DECADES = 8  # shown beyond the medians, so that a mask of 1e38 does not flatten the rest


def draw(report: Report) -> list[Picture]:
    painters = {
        _digits: "Digits by layer, predicted and measured, with the 95% interval shaded. "
        "Exact layers are left out.",
        _shares: "Shares of the output's error variance, by layer and source.",
        _magnitudes: "Each layer's nonzero magnitudes, from the 1st percentile to the largest, "
        "against each storage format's largest (solid) and smallest normal (dashed) values.",
    }
    if not any(run.sources for run in report.runs):
        del painters[_shares]
    return [canvas.picture(text, partial(x, report=report)) for x, text in painters.items()]


def _digits(figure: Figure, report: Report) -> None:
    axes, shown = _by_layer(figure, report)
    for index, run in enumerate(report.runs):
        layers = [(report, run.layers[i]) for i in shown]
        label = title(report, run)
        canvas.plot_digits(axes, range(len(shown)), layers, color=f"C{index}", label=label)
    canvas.explain_digits(axes, len(shown))
    canvas.add_legend(figure)


def _shares(figure: Figure, report: Report) -> None:
    runs = report.runs
    rows = choose_rows(runs, _BARS)
    lines = len(runs) if canvas.is_narrow(figure) else math.ceil(len(runs) / _PANELS)
    columns = math.ceil(len(runs) / lines)
    figure.set_figheight(0.2 + lines * (0.7 + 0.22 * len(rows)))
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    colors = {source: f"C{index}" for index, source in enumerate(get_args(Source))}
    row_of = {runs[0].layers[i].name: y for y, row in enumerate(rows) for i in row.members}
    names = canvas.labels(figure, [row.name for row in rows], 40, 24)
    names += ["all other layers"] * (len(row_of) < len(runs[0].layers))
    seen = set()
    for axes, run in zip(panels, runs, strict=False):
        left = [0.0] * len(names)
        for source, color in colors.items():
            widths = [0.0] * len(names)
            for part in run.sources:
                if part.source == source:
                    widths[row_of.get(part.layer, -1)] += part.share
            if sum(widths) >= _SLIVER:
                seen.add(source)
                axes.barh(range(len(names)), widths, left=left, color=color)
                left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_title(*canvas.labels(figure, [title(report, run)], 40, 20), fontsize="medium")
        axes.set(xlim=(0, 1.05 * max(left) or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_locator(
            MaxNLocator(3 if columns > 2 or canvas.is_narrow(figure) else 6, steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(axis="x")
    for axes in panels[len(runs) :]:
        axes.set_visible(False)
    canvas.add_legend(figure, {x: Patch(color=color) for x, color in colors.items() if x in seen})


def _magnitudes(figure: Figure, report: Report) -> None:
    """Plots log10 on a linear axis, as a log axis overflows near float64's largest value."""
    axes, shown = _by_layer(figure, report)
    axes.set_ylabel("magnitude")
    axes.grid(axis="y")
    layers = [report.runs[0].layers[index] for index in shown]
    lows, medians, highs = (_exponents(layers, name) for name in ("low", "median", "high"))
    few = len(shown) <= canvas.MARKED
    axes.vlines(range(len(shown)), lows, highs, color="#9db4cf", linewidth=6 if few else 1.2)
    axes.plot(medians, "o", color="#1c2430", markersize=4 if few else 1)
    finite = [x for x in medians if math.isfinite(x)] or [0]
    bottom, top = min(finite) - _DECADES, max(finite) + _DECADES
    keys = {"median": Line2D([], [], color="#1c2430", marker="o", markersize=4, linestyle="")}
    for index, run in enumerate(report.runs):
        layers = [run.layers[i] for i in shown]
        storages = {layer.storage for layer in layers}
        label = storages.pop() if len(storages) == 1 else title(report, run)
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
    canvas.add_legend(figure, keys)


def _exponents(layers: Sequence[LayerResult], name: str) -> list[float]:
    values = (getattr(layer.magnitudes, name, 0) for layer in layers)
    return [math.log10(value) if 0 < value < math.inf else math.nan for value in values]


def _by_layer(figure: Figure, report: Report) -> tuple[Axes, list[int]]:
    """Axes whose x is the layer, without those that only move data; and the indices shown."""
    layers = report.runs[0].layers
    rounding = {x.layer for run in report.runs for x in run.sources if x.share >= _SLIVER}
    shown = [i for i, x in enumerate(layers) if not (i and x.moves_only) or x.name in rounding]
    axes = figure.subplots()
    axes.set_xlim(-0.5, len(shown) - 0.5)
    names = [layer.name for layer in layers]
    if len(shown) > canvas.MARKED:  # single layers would be arbitrary landmarks
        names = block_names(layers)
        axes.grid(axis="x")
    canvas.set_ticks(figure, axes, _starts([names[i] for i in shown], canvas.most_ticks(figure)))
    return axes, shown


def _starts(names: Sequence[str], most: int) -> dict[float, str]:
    """Where each name first occurs. Of two that would crowd, the one with more layers stays."""
    first = {name: place for place, name in reversed([*enumerate(names)])}
    ticks: dict[float, str] = {}
    for name, _ in Counter(names).most_common():
        if all(abs(first[name] - place) >= len(names) / most for place in ticks):
            ticks[first[name]] = name
    return dict(sorted(ticks.items()))
