"""Pictures of a model's runs: by layer, by gradient, by input and by position."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nnprec.errors import listed
from nnprec.harm import SMALL
from nnprec.report.document import Picture, grouped
from nnprec.report.findings import in_pass
from nnprec.report.gradients import Gradients
from nnprec.report.grouping import FITS, groups_of, parameter_blocks
from nnprec.report.inputs import erring_run, input_rows, input_share, needed_bits
from nnprec.report.layers import block_names, choose_rows, pass_rows
from nnprec.report.phrases import shared_figure, title
from nnprec.report.pictures.canvas import (
    MARKED,
    RED,
    add_legend,
    as_powers_of_ten,
    axes_by_name,
    explain_digits,
    exponent,
    is_narrow,
    labels,
    line_styles,
    nth_style,
    picture,
    plot_digits,
    plotted,
    set_ticks,
)
from nnprec.report.positions import band_name, causal_output
from nnprec.results import Band, LayerResult, Report, Run, Source

_BARS = 12  # of shares, in a panel
_PANELS = 5  # the most that stand side by side
_SLIVER = 0.001  # a source with a smaller share cannot be seen, and is left out
_DECADES = 8  # shown beyond the medians, so that a mask of 1e38 does not flatten the rest


def analysis_pictures(report: Report) -> list[Picture]:
    painters = {
        _digits: "Digits by layer, with any 95% interval shaded. Exact layers are left out.",
        _shares: f"Shares of {shared_figure(report.runs[0])}, by layer and source.",
        _magnitudes: "Each layer's nonzero magnitudes, from the 1st percentile to the largest, "
        "against each storage format's largest (solid) and smallest normal (dashed) values.",
    }
    if report.step:
        caption = "Each gradient's digits, from the first parameter to the last."
        if len(Gradients.of(report.runs[0]).names) > FITS:
            caption = "The median digits of each block's gradients, shaded down to its worst."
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
    pictures = [picture(text, partial(x, report=report)) for x, text in painters.items()]
    return position_pictures([(title(report, run), run) for run in report.runs]) + pictures


def position_pictures(runs: Sequence[tuple[str, Run]]) -> list[Picture]:
    """One, if a causal language model has several bands of positions."""
    lines = [(name, x.kl_by_position or []) for name, run in runs if (x := causal_output(run))]
    if all(len(bands) < 2 for _, bands in lines):
        return []
    caption = (
        "The KL divergence by position in the context, as the mean of each band. "
        "A band where it is 0 or infinite is left out."
    )
    return [picture(caption, partial(_kl_by_position, lines=lines))]


def _kl_by_position(figure: Figure, lines: Sequence[tuple[str, Sequence[Band]]]) -> None:
    """The bands, which double, are evenly spaced."""
    axes, every = figure.subplots(), [band for _, bands in lines for band in bands]
    names = {x.first: band_name(x) for x in sorted(every, key=lambda x: (x.first, x.last))}
    for index, (label, bands) in enumerate(lines):
        heights = [exponent(band.kl_divergence or 0.0) for band in bands]
        places = [[*names].index(band.first) for band in bands]
        axes.plot(places, heights, markersize=4, **nth_style(index, label))
    low, high = axes.get_ylim()
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(math.floor(low), math.ceil(high)))
    axes.set(xlabel="position", ylabel="KL divergence")
    as_powers_of_ten(axes)
    axes.grid(axis="y")
    set_ticks(figure, axes, dict(enumerate(names.values())))
    add_legend(figure)


def _digits(figure: Figure, report: Report) -> None:
    axes, shown = _by_layer(figure, report)
    for index, run in enumerate(report.runs):
        layers = [(report, run.layers[i]) for i in shown]
        label = title(report, run)
        plot_digits(axes, range(len(shown)), layers, color=f"C{index}", label=label)
    explain_digits(axes, len(shown), (x for run in report.runs for x in run.layers))
    add_legend(figure)


def _gradient_digits(figure: Figure, report: Report) -> None:
    names = Gradients.of(report.runs[0]).names
    groups = parameter_blocks(names) if len(names) > FITS else groups_of(names)
    axes, places, crosses = axes_by_name(figure, [x.name for x in groups]), range(len(groups)), []
    for index, run in enumerate(report.runs):
        parts = [*map(Gradients.of(run).part, groups)]
        solid, dashed = line_styles(len(places), {"color": f"C{index}"})
        predicted = [plotted(report, x.predicted_digits) for x in parts]
        if run.output.digits is None:
            axes.plot(predicted, label=title(report, run), **dashed)
            continue
        usual = [plotted(report, x.digits) for x in parts]
        worst = [plotted(report, x.least_digits) for x in parts]
        axes.plot(usual, label=title(report, run), **solid)
        axes.plot(predicted, alpha=0.6, **dashed)
        axes.fill_between(places, worst, usual, color=solid["color"], alpha=0.2, linewidth=0)
        crosses += [(place, worst[place]) for place in places if parts[place].unusable]
    explain_digits(axes, len(places), (x for run in report.runs for x in run.outputs))
    if crosses:
        axes.plot(*zip(*crosses, strict=True), "x", color=RED, markersize=9, label="does not work")
    top = axes.get_ylim()[1]
    axes.set_ylim(-0.04 * top, 1.04 * top)
    add_legend(figure)


def _shares(figure: Figure, report: Report) -> None:
    runs = report.runs
    rows = choose_rows(runs, _BARS)
    if report.step:
        ranked = pass_rows(runs, _BARS).rows
        rows = [row._replace(name=in_pass(row.name, row.layer(runs[0]))) for row in ranked]
    lines = len(runs) if is_narrow(figure) else math.ceil(len(runs) / _PANELS)
    columns = math.ceil(len(runs) / lines)
    figure.set_figheight(0.2 + lines * (0.7 + 0.22 * len(rows)))
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    colors = {source: f"C{index}" for index, source in enumerate(get_args(Source))}
    # Results fill most bars, and would be black.
    colors["result"], colors["noise"] = colors["noise"], colors["result"]
    row_of = {runs[0].layers[i].name: y for y, row in enumerate(rows) for i in row.members}
    names = labels(figure, [row.name for row in rows], 40, 24)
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
        axes.set_title(*labels(figure, [title(report, run)], 40, 20), fontsize="medium")
        axes.set(xlim=(0, 1.05 * max(left) or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_locator(
            MaxNLocator(3 if columns > 2 or is_narrow(figure) else 6, steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(axis="x")
    for axes in panels[len(runs) :]:
        axes.set_visible(False)
    add_legend(figure, {x: Patch(color=color) for x, color in colors.items() if x in seen})


def _inputs(figure: Figure, report: Report) -> None:
    """A row for each input, and a panel for each figure."""
    run = erring_run(report)
    assert run
    rows, bits = input_rows(run), needed_bits(report)
    if bits and (found := run.converter_bits) and found.declared:
        bits = {"declared": found.declared, **bits}
    count, narrow = 3 if bits else 2, is_narrow(figure)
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
        axes.set_yticks(range(len(rows)), labels(figure, [row.name for row in rows], 32, 18))
        axes.set(xlim=(0, 1.15 * axes.get_xlim()[1]), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="x")
    handles, names = panels[-1].get_legend_handles_labels()
    add_legend(figure, dict(zip(names, handles, strict=True)))


def _magnitudes(figure: Figure, report: Report) -> None:
    axes, shown = _by_layer(figure, report)
    axes.set_ylabel("magnitude")
    axes.grid(axis="y")
    layers = [report.runs[0].layers[index] for index in shown]
    lows, medians, highs = (_exponents(layers, name) for name in ("low", "median", "high"))
    few = len(shown) <= MARKED
    axes.vlines(range(len(shown)), lows, highs, color="#9db4cf", linewidth=6 if few else 1.2)
    axes.plot(medians, "o", color="#1c2430", markersize=4 if few else 1)
    finite = [x for x in medians if math.isfinite(x)] or [0]
    bottom, top = min(finite) - _DECADES, max(finite) + _DECADES
    keys = {"median": Line2D([], [], color="#1c2430", marker="o", markersize=4, linestyle="")}
    # Runs that store alike have the same limits, and would hide one another's lines.
    alike = grouped(report.runs, lambda run: tuple(run.layers[i].storage for i in shown))
    for storages, runs in alike.items():
        layers, index = [runs[0].layers[i] for i in shown], report.runs.index(runs[0])
        names = listed([title(report, run) for run in runs], 2)
        label, drawn = storages[0] if len({*storages}) == 1 else names, False
        for name, style in (("format_largest", "-"), ("format_smallest_normal", "--")):
            limits = [x if bottom < x < top else math.nan for x in _exponents(layers, name)]
            edges = [x - 0.5 for x in range(len(shown) + 1)]
            axes.step(edges, [*limits, limits[-1]], style, color=f"C{index}", where="post")
            drawn |= any(map(math.isfinite, limits))
        keys[label if drawn else f"{label}: off the scale"] = Line2D([], [], color=f"C{index}")
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, bottom), min(high, top))
    as_powers_of_ten(axes)
    add_legend(figure, keys)


def _exponents(layers: Sequence[LayerResult], name: str) -> list[float]:
    return [exponent(getattr(layer.magnitudes, name, 0)) for layer in layers]


def _by_layer(figure: Figure, report: Report) -> tuple[Axes, list[int]]:
    """Axes whose x is the layer, without those that only move data; and the indices shown."""
    layers = report.runs[0].layers
    rounding = {x.layer for run in report.runs for x in run.sources if x.share >= _SLIVER}
    shown = [i for i, x in enumerate(layers) if not (i and x.moves_only) or x.name in rounding]
    by_block = len(shown) > MARKED  # single layers would be arbitrary landmarks
    names = block_names(layers) if by_block else [layer.name for layer in layers]
    keys = [(names[i], bool(report.step) and layers[i].backward) for i in shown]
    axes = axes_by_name(figure, [names[i] for i in shown], keys)
    if by_block:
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
    return axes, shown
