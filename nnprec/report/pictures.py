"""A page's pictures, as SVG. Each is painted twice, since a wide one is illegible on a phone."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from threading import Lock
from typing import Any, get_args

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from nnprec.config.vary import flow
from nnprec.harm import SMALL
from nnprec.questions.train.results import TrainingReport
from nnprec.report.document import Picture, visible
from nnprec.report.findings import in_pass
from nnprec.report.gradients import Gradients
from nnprec.report.grouping import FITS, groups_of, parameter_blocks
from nnprec.report.inputs import erring_run, input_rows, input_share, needed_bits
from nnprec.report.layers import block_names, choose_rows, pass_rows
from nnprec.report.phrases import is_exact, title
from nnprec.report.positions import band_name, causal_output
from nnprec.report.terminal import shortened
from nnprec.report.training import curve_unit, curves
from nnprec.report.updates import by_depth
from nnprec.report.varied import VariedRun, series
from nnprec.results import Band, LayerResult, Report, Run, Source

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
_COLORS = "0072b2 e69f00 009e73 cc79a7 d55e00 56b4e9 999999 000000 d4c520 7b4fa3"
_RED = "#c1121f"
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
_MARKED = 60  # up to this many points get markers; more are drawn as plain lines

_BARS = 12  # of shares, in a panel
_PANELS = 5  # the most that stand side by side
_SLIVER = 0.001  # a source with a smaller share cannot be seen, and is left out
_DECADES = 8  # shown beyond the medians, so that a mask of 1e38 does not flatten the rest

_LIMITS = 3  # of a budget, that get a picture by value
_MARKERS = "osD^v"  # for when the colours run out
_COLOR_COUNT = len(_COLORS.split())
_LEGEND = 18  # the lines that it has room for
_LOG_RATIO = 8  # the least, between the largest and the smallest value, for a log axis


def analysis_pictures(report: Report) -> list[Picture]:
    painters = {
        _digits: "Digits by layer, predicted and measured, with the 95% interval shaded. "
        "Exact layers are left out.",
        _shares: "Shares of the output's error variance, by layer and source.",
        _magnitudes: "Each layer's nonzero magnitudes, from the 1st percentile to the largest, "
        "against each storage format's largest (solid) and smallest normal (dashed) values.",
    }
    if report.step:
        caption = (
            "Each gradient's digits, from the first parameter to the last. A large model has each "
            "block's median, shaded down to its worst. A cross marks gradients that do not work."
        )
        del painters[_digits]  # a step has thousands of layers, and their digits decide nothing
        painters = {_gradient_digits: caption, **painters}
    erring = erring_run(report)
    if erring and input_rows(erring):
        caption = (
            "Each input's digits after its own error, its share of what those errors cost the "
            "output and, given a budget, its converter's bits."
        )
        painters = {_inputs: caption, **painters}
    # Where the input's error is nearly all, the shares by layer would be one bar.
    own = [run.input_limit.share if run.input_limit else 0.0 for run in report.runs]
    if not any(run.sources for run in report.runs) or (
        _inputs in painters and min(own) > 1 - SMALL
    ):
        del painters[_shares]
    pictures = [_picture(text, partial(x, report=report)) for x, text in painters.items()]
    return _position_pictures([(title(report, run), run) for run in report.runs]) + pictures


def varied_pictures(points: Sequence[VariedRun], min_digits: float | None) -> list[Picture]:
    caption = (
        "The output's digits by value, measured and predicted, with the 95% interval shaded. "
        "Exact results are left out."
    )
    digits = _picture(caption, lambda figure: _digits_by_value(figure, points, min_digits))
    # The picture of the digits has their limit already.
    titles = [x for x, found in points[0].limited().items() if found and x != "min_digits"]
    limited = (
        _picture(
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
    return [*limited, digits, *_position_pictures(named)]


def _position_pictures(runs: Sequence[tuple[str, Run]]) -> list[Picture]:
    """One, if a causal language model has several bands of positions."""
    lines = [(name, x.kl_by_position or []) for name, run in runs if (x := causal_output(run))]
    if all(len(bands) < 2 for _, bands in lines):
        return []
    caption = (
        "The KL divergence by position in the context, as the mean of each band. "
        "A band where it is 0 or infinite is left out."
    )
    return [_picture(caption, partial(_kl_by_position, lines=lines))]


def _kl_by_position(figure: Figure, lines: Sequence[tuple[str, Sequence[Band]]]) -> None:
    """Plots log10 on a linear axis, on which the bands, which double, are evenly spaced."""
    axes, every = figure.subplots(), [band for _, bands in lines for band in bands]
    names = {x.first: band_name(x) for x in sorted(every, key=lambda x: (x.first, x.last))}
    for index, (label, bands) in enumerate(lines):
        figures = (band.kl_divergence or 0.0 for band in bands)
        heights = [math.log10(x) if 0 < x < math.inf else math.nan for x in figures]
        places = [[*names].index(band.first) for band in bands]
        axes.plot(places, heights, markersize=4, **_nth_style(index, label))
    low, high = axes.get_ylim()
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(math.floor(low), math.ceil(high)))
    axes.set(xlabel="position", ylabel="KL divergence")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"1e{x:g}" if x else "1"))
    axes.grid(axis="y")
    _set_ticks(figure, axes, dict(enumerate(names.values())))
    _add_legend(figure)


def _nth_style(index: int, label: str) -> dict[str, Any]:
    """Of one line among many."""
    return {
        "color": f"C{index % _COLOR_COUNT}",
        "marker": _MARKERS[index // _COLOR_COUNT % len(_MARKERS)],
        "label": label if index < _LEGEND else "",
    }


def training_pictures(report: TrainingReport) -> list[Picture]:
    caption = (
        "The loss on the whole training set, beside the float64 run (dashed). "
        "A cross marks the last finite loss of a run that diverges."
    )
    painters = {
        _losses: caption,
        _trained_digits: "The digits that the gradients keep, from the first layer to the last. "
        "A large model has each block's median.",
        _lost_updates: "The updates that are too small to change their weight, and the weights "
        "that never moved (dashed), from the first layer to the last. A block is shaded up to "
        "its worst parameter.",
    }
    return [_picture(text, partial(x, report=report)) for x, text in painters.items()]


def _trained_digits(figure: Figure, report: TrainingReport) -> None:
    axes = _by_depth(figure, report)
    for index, run in enumerate(report.runs):
        digits = [row.median(lambda x: x.gradient_digits) for row in by_depth(run)[1]]
        solid, _ = _line_styles(len(digits), {"color": f"C{index}", "clip_on": False})
        axes.plot([math.nan if x is None else x for x in digits], label=run.dtype, **solid)
    axes.set(ylabel="gradient digits", ylim=(0, 1.1 * max(axes.get_ylim()[1], 1)))
    _add_legend(figure)


def _lost_updates(figure: Figure, report: TrainingReport) -> None:
    axes = _by_depth(figure, report)
    for index, run in enumerate(report.runs):
        rows = by_depth(run)[1]
        lost = [row.share(lambda x: x.lost_updates) or 0.0 for row in rows]
        still = [row.share(lambda x: x.never_moved) or 0.0 for row in rows]
        solid, dashed = _line_styles(len(rows), {"color": f"C{index}", "clip_on": False})
        axes.plot(lost, label=run.dtype, **solid)
        worst = [max(x.lost_updates for x in row.parts) for row in rows]
        axes.fill_between(range(len(rows)), lost, worst, color=f"C{index}", alpha=0.2, linewidth=0)
        axes.plot(still, alpha=0.6, **dashed)
    axes.set(ylabel="lost updates", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure)


def _by_depth(figure: Figure, report: TrainingReport) -> Axes:
    axes, names = figure.subplots(), [group.name for group in by_depth(report.runs[0])[0]]
    axes.set_xlim(-0.5, len(names) - 0.5)
    axes.grid(axis="y")
    _set_ticks(figure, axes, {i: names[i] for i in _starts(names, _most_ticks(figure))})
    return axes


def _digits(figure: Figure, report: Report) -> None:
    axes, shown = _by_layer(figure, report)
    for index, run in enumerate(report.runs):
        layers = [(report, run.layers[i]) for i in shown]
        label = title(report, run)
        _plot_digits(axes, range(len(shown)), layers, color=f"C{index}", label=label)
    _explain_digits(axes, len(shown))
    _add_legend(figure)


def _gradient_digits(figure: Figure, report: Report) -> None:
    names = Gradients.of(report.runs[0]).names
    groups = parameter_blocks(names) if len(names) > FITS else groups_of(names)
    axes, places, crosses = figure.subplots(), range(len(groups)), []
    for index, run in enumerate(report.runs):
        parts = [*map(Gradients.of(run).part, groups)]
        solid, dashed = _line_styles(len(places), {"color": f"C{index}"})
        predicted = [_plotted(report, x.predicted_digits) for x in parts]
        if run.output.digits is None:
            axes.plot(predicted, label=title(report, run), **dashed)
            continue
        usual = [_plotted(report, x.digits) for x in parts]
        worst = [_plotted(report, x.least_digits) for x in parts]
        axes.plot(usual, label=title(report, run), **solid)
        axes.plot(predicted, alpha=0.6, **dashed)
        axes.fill_between(places, worst, usual, color=solid["color"], alpha=0.2, linewidth=0)
        crosses += [(place, worst[place]) for place in places if parts[place].unusable]
    _explain_digits(axes, len(places))
    if crosses:
        axes.plot(*zip(*crosses, strict=True), "x", color=_RED, markersize=9, label="does not work")
    top = axes.get_ylim()[1]
    axes.set(xlim=(-0.5, len(places) - 0.5), ylim=(-0.04 * top, 1.04 * top))
    _set_ticks(figure, axes, {i: groups[i].name for i in _starts(groups, _most_ticks(figure))})
    _add_legend(figure)


def _shares(figure: Figure, report: Report) -> None:
    runs = report.runs
    rows = choose_rows(runs, _BARS)
    if report.step:
        ranked = pass_rows(runs, _BARS).rows
        rows = [row._replace(name=in_pass(row.name, row.layer(runs[0]))) for row in ranked]
    lines = len(runs) if _is_narrow(figure) else math.ceil(len(runs) / _PANELS)
    columns = math.ceil(len(runs) / lines)
    figure.set_figheight(0.2 + lines * (0.7 + 0.22 * len(rows)))
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    colors = {source: f"C{index}" for index, source in enumerate(get_args(Source))}
    row_of = {runs[0].layers[i].name: y for y, row in enumerate(rows) for i in row.members}
    names = _labels(figure, [row.name for row in rows], 40, 24)
    if len(row_of) < len(runs[0].layers):
        names.append("all other layers")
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
        axes.set_title(*_labels(figure, [title(report, run)], 40, 20), fontsize="medium")
        axes.set(xlim=(0, 1.05 * max(left) or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_locator(
            MaxNLocator(3 if columns > 2 or _is_narrow(figure) else 6, steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(axis="x")
    for axes in panels[len(runs) :]:
        axes.set_visible(False)
    _add_legend(figure, {x: Patch(color=color) for x, color in colors.items() if x in seen})


def _inputs(figure: Figure, report: Report) -> None:
    """A row for each input, and a panel for each figure."""
    run = erring_run(report)
    assert run
    rows, bits = input_rows(run), needed_bits(report)
    if bits and (found := run.converter_bits) and found.declared:
        bits = {"declared": found.declared, **bits}
    count, narrow = 3 if bits else 2, _is_narrow(figure)
    height = 0.7 + (0.3 if len(bits) < 3 else 0.14 * len(bits)) * len(rows)
    figure.set_figheight(0.2 + height * (count if narrow else 1))
    panels = figure.subplots(*((count, 1) if narrow else (1, count)), sharey=True)

    def bars(
        axes: Axes,
        values: Sequence[float | None],
        spell: Callable[[float], str],
        offset: float = 0,
        **style: Any,
    ) -> None:
        places = [y + offset for y in range(len(rows))]
        widths = [x if x is not None and x < math.inf else 0 for x in values]
        texts = ["" if x is None else spell(x) for x in values]
        axes.bar_label(axes.barh(places, widths, **style), texts, padding=3, fontsize="small")

    digits = [row.own(run.input_digits) for row in rows]
    bars(panels[0], digits, lambda x: "exact" if x == math.inf else f"{x:.1f}", height=0.7)
    bars(panels[1], [row.share for row in rows], partial(input_share, run), height=0.7)
    panels[1].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for index, (name, own) in enumerate(bits.items()):
        step = 0.8 / len(bits)
        color = "#b8c2cc" if name == "declared" else f"C{index + 1}"
        offset, widths = step * (index + 0.5) - 0.4, [row.own(own) for row in rows]
        bars(panels[2], widths, str, offset, height=step, color=color, label=name)
        panels[2].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for axes, name in zip(panels, ("digits", "share", "converter bits"), strict=False):
        axes.set_title(name, fontsize="medium")
        axes.set_yticks(range(len(rows)), _labels(figure, [row.name for row in rows], 32, 18))
        axes.set(xlim=(0, 1.15 * axes.get_xlim()[1]), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="x")
    handles, names = panels[-1].get_legend_handles_labels()
    _add_legend(figure, dict(zip(names, handles, strict=True)))


def _magnitudes(figure: Figure, report: Report) -> None:
    """Plots log10 on a linear axis, as a log axis overflows near float64's largest value."""
    axes, shown = _by_layer(figure, report)
    axes.set_ylabel("magnitude")
    axes.grid(axis="y")
    layers = [report.runs[0].layers[index] for index in shown]
    lows, medians, highs = (_exponents(layers, name) for name in ("low", "median", "high"))
    few = len(shown) <= _MARKED
    axes.vlines(range(len(shown)), lows, highs, color="#9db4cf", linewidth=6 if few else 1.2)
    axes.plot(medians, "o", color="#1c2430", markersize=4 if few else 1)
    finite = [x for x in medians if math.isfinite(x)] or [0]
    bottom, top = min(finite) - _DECADES, max(finite) + _DECADES
    keys = {"median": Line2D([], [], color="#1c2430", marker="o", markersize=4, linestyle="")}
    seen = set()
    for index, run in enumerate(report.runs):
        layers = [run.layers[i] for i in shown]
        storages = {layer.storage for layer in layers}
        label = storages.pop() if len(storages) == 1 else title(report, run)
        if label in seen:
            continue
        seen.add(label)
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
    _add_legend(figure, keys)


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
    if len(shown) > _MARKED:  # single layers would be arbitrary landmarks
        names = block_names(layers)
        axes.grid(axis="x")
    backward = [place for place, index in enumerate(shown) if layers[index].backward]
    if report.step and backward:
        axes.axvspan(backward[0] - 0.5, len(shown) - 0.5, color="#f1f3f6", zorder=0)
        where: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "va": "top",
            "color": "#56606d",
        }
        axes.text(backward[0] - 0.5, 0.99, " backward pass", **where)
    keys = [(names[i], bool(report.step) and layers[i].backward) for i in shown]
    starts = _starts(keys, _most_ticks(figure))
    _set_ticks(figure, axes, {place: names[shown[place]] for place in starts})
    return axes, shown


def _starts(names: Sequence[Hashable], most: int) -> list[int]:
    """Where each name first occurs. Of two that would crowd, the one with more layers stays."""
    first = {name: place for place, name in reversed([*enumerate(names)])}
    ticks: list[int] = []
    for name, _ in Counter(names).most_common():
        if all(abs(first[name] - place) >= len(names) / most for place in ticks):
            ticks.append(first[name])
    return sorted(ticks)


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
        (name,) = _labels(figure, [self._key], 80, 30)
        self.axes.set_xlabel(f"{name} (log scale)" if is_log else name)
        self._groups = groups

    def place(self, point: VariedRun) -> float:
        return self._place_of[flow(point.run.varied[self._key])]

    def lines(self) -> Iterator[tuple[list[VariedRun], dict[str, Any]]]:
        """Each one's runs from left to right, and its style."""
        for index, (label, group) in enumerate(self._groups.items()):
            yield sorted(group, key=self.place), _nth_style(index, label)

    def cross_out(self, points: Sequence[VariedRun], height: Callable[[VariedRun], float]) -> None:
        if missed := [point for point in points if point.met is False]:
            places, heights = [*map(self.place, missed)], [*map(height, missed)]
            style: dict[str, Any] = {"color": _RED, "markersize": 11, "label": "misses the budget"}
            self.axes.plot(places, heights, "x", **style)


def _digits_by_value(figure: Figure, points: Sequence[VariedRun], min_digits: float | None) -> None:
    frame = _ValueAxes(figure, points)
    for line, style in frame.lines():
        outputs = [(point.report, point.run.output) for point in line]
        _plot_digits(frame.axes, [*map(frame.place, line)], outputs, **style)
    _explain_digits(frame.axes, frame.count)
    if min_digits is not None:
        frame.axes.axhline(
            min_digits, color=_RED, linestyle=":", label=f"min_digits {min_digits:g}"
        )
    frame.cross_out(points, lambda point: _plotted(point.report, point.run.output.digits))
    _add_legend(figure)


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
        frame.axes.plot(places, limits, ":_", color=_RED, label="" if index else "limit")
    frame.cross_out(points, lambda point: heights(point)[0])
    drawn = [x for point in points for x in heights(point) if not math.isnan(x)]
    if min(drawn) > 0 and max(drawn) > _LOG_RATIO * min(drawn):
        frame.axes.set_yscale("log")
        frame.axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    first = points[0].limited()[name]
    (label,) = _labels(figure, [name], 48, 30)
    frame.axes.set_ylabel(label if first is None or first.feature is None else "error / limit")
    frame.axes.grid(axis="y")
    _add_legend(figure)


def _value_ticks(figure: Figure, axes: Axes, place_of: dict[str, float]) -> None:
    """At the values themselves, but for those too close to the one before."""
    low, high = min(place_of.values()), max(place_of.values())
    ticks: dict[float, str] = {}
    for text, place in sorted(place_of.items(), key=lambda item: item[1]):
        if not ticks or place - max(ticks) >= (high - low) / _most_ticks(figure):
            ticks[place] = text
    margin = (high - low) / 20 or max(abs(low), 1)
    axes.set_xlim(low - margin, high + margin)
    _set_ticks(figure, axes, ticks)


def _losses(figure: Figure, report: TrainingReport) -> None:
    """Plots log10 on a linear axis, as a log axis overflows on a loss near 1e308.

    A module's own loss may be negative, and its few steps are plotted as they are.
    """
    axes = figure.subplots()

    def height(loss: float | None) -> float:
        if report.is_module:
            return loss if loss is not None and abs(loss) < 1e300 else math.nan
        return math.log10(loss) if loss else math.nan

    for index, (name, curve) in enumerate(curves(report)):
        heights = [*map(height, (*curve.losses, curve.final_loss))]
        color = f"C{index - 1}" if index else "#1c2430"
        axes.plot(
            heights, "-" if index else "--", color=color, label=name, zorder=2 if index else 3
        )
        if epoch := curve.diverged_in_epoch:
            axes.plot(epoch - 1, heights[epoch - 1], "x", color=color, markersize=9)
    if not report.is_module:
        low, high = axes.get_ylim()
        digits = max(2, 1 - math.floor(math.log10(high - low)))
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda x, _: f"{10 ** min(x, 308):.{digits}g}")
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=f"{curve_unit(report)}s", ylabel=f"loss ({report.loss})")
    axes.grid(axis="y")
    _add_legend(figure)


def _picture(caption: str, paint: Callable[[Figure], None]) -> Picture:
    def svg(size: tuple[float, float]) -> bytes:
        figure, file = Figure(size), io.BytesIO()
        paint(figure)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        return file.getvalue()

    with _DRAWING, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        return Picture(caption, svg(_WIDE), svg(_NARROW))


def _is_narrow(figure: Figure) -> bool:
    return figure.get_figwidth() < _WIDE[0]


def _labels(figure: Figure, names: Sequence[str], wide: int, narrow: int) -> list[str]:
    """In at most so many letters, by the figure's width."""
    names = [*map(visible, names)]
    return [*map(shortened(names, narrow if _is_narrow(figure) else wide).__getitem__, names)]


def _most_ticks(figure: Figure) -> int:
    return 12 if _is_narrow(figure) else 20


def _set_ticks(figure: Figure, axes: Axes, ticks: Mapping[float, str]) -> None:
    """Along an x axis that has its limits. They slant if they would touch."""
    places, names = [*ticks], _labels(figure, [*ticks.values()], 28, 18)
    low, high = axes.get_xlim()
    gap = min((b - a for a, b in pairwise(places)), default=high - low) / (high - low)
    longest = max(map(len, names))
    if longest <= gap * figure.get_figwidth() * _LETTERS:
        axes.set_xticks(places, names)
        return
    angle = 60 if _is_narrow(figure) else 40
    axes.set_xticks(places, names, rotation=angle, ha="right", rotation_mode="anchor")
    _heighten(figure, 0.07 * longest * math.sin(math.radians(angle)))


def _add_legend(figure: Figure, keys: Mapping[str, Artist] | None = None) -> None:
    """Above the picture. With no keys, it has the first axes' labelled lines."""
    handles, names = figure.axes[0].get_legend_handles_labels()
    if keys is not None:
        handles, names = [*keys.values()], [*keys]
    if not names:
        return
    names = _labels(figure, names, 48, 36)
    each = 0.55 + 0.075 * max(map(len, names))  # inches, with the key
    columns = max(int(figure.get_figwidth() / each), 1)
    figure.legend(handles, names, loc="outside upper center", ncols=columns, columnspacing=1)
    _heighten(figure, _LINE * math.ceil(len(names) / columns))


def _plotted(report: Report, digits: float | None) -> float:
    """NaN, which leaves a gap, for a figure that is missing or exact."""
    return math.nan if digits is None or is_exact(report, digits) else digits


def _plot_digits(
    axes: Axes,
    places: Sequence[float],
    layers: Sequence[tuple[Report, LayerResult]],
    **style: Any,
) -> None:
    """Measured digits with their interval, and predicted ones dashed. `style` has a colour."""
    solid, dashed = _line_styles(len(places), style)
    axes.plot(places, [_plotted(report, x.digits) for report, x in layers], **solid)
    predicted = [_plotted(report, x.predicted_digits) for report, x in layers]
    dashed.update(label="", alpha=0.6)
    axes.plot(places, predicted, **dashed)
    lows, highs = (
        [
            _plotted(report, x.digits_interval[end] if x.digits_interval else None)
            for report, x in layers
        ]
        for end in (0, 1)
    )
    axes.fill_between(places, lows, highs, color=style["color"], alpha=0.2, linewidth=0)


def _explain_digits(axes: Axes, points: int) -> None:
    """The axis, and the legend's keys, for lines of so many points."""
    solid, dashed = _line_styles(points, {"color": "gray"})
    axes.plot([], label="measured", **solid)
    axes.plot([], label="predicted", **dashed)
    axes.set_ylabel("significant digits")
    axes.grid(axis="y")


def _line_styles(points: int, own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    dashed = own | {"linestyle": "--", "fillstyle": "none"}
    if points > _MARKED:
        return own | {"marker": "", "linewidth": 1}, dashed | {"marker": "", "linewidth": 0.7}
    return {"marker": "o", "markersize": 4} | own, {"marker": "o", "markersize": 8} | dashed


def _heighten(figure: Figure, inches: float) -> None:
    figure.set_figheight(figure.get_figheight() + inches)
