"""Pictures of `train`: the loss, and the gradients and updates by depth."""

import math
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from nnprec.questions.train.results import TrainingReport
from nnprec.report.document import Picture
from nnprec.report.grouping import FITS
from nnprec.report.pictures.canvas import add_legend, axes_by_name, line_styles, picture
from nnprec.report.training import curve_unit, curves
from nnprec.report.updates import by_depth


def training_pictures(report: TrainingReport) -> list[Picture]:
    caption = "The loss on the whole training set, beside the float64 run (dashed)."
    if any(curve.diverged_in_epoch for _, curve in curves(report)):
        caption += " A cross marks the last finite loss of a run that diverges."
    by_block = len(report.runs[0].layers) > FITS
    median = " Each block has its median." if by_block else ""
    worst = " A block is shaded up to its worst parameter." if by_block else ""
    painters = {
        _losses: caption,
        _trained_digits: "The digits that the gradients keep, from the first layer to the last."
        + median,
        _lost_updates: "The updates that are too small to change their weight, and the weights "
        f"that never moved (dashed), from the first layer to the last.{worst}",
    }
    return [picture(text, partial(x, report=report)) for x, text in painters.items()]


def _trained_digits(figure: Figure, report: TrainingReport) -> None:
    axes = _by_depth(figure, report)
    for index, run in enumerate(report.runs):
        digits = [row.median(lambda x: x.gradient_digits) for row in by_depth(run)[1]]
        solid, _ = line_styles(len(digits), {"color": f"C{index}", "clip_on": False})
        axes.plot([math.nan if x is None else x for x in digits], label=run.dtype, **solid)
    axes.set(ylabel="gradient digits", ylim=(0, 1.1 * max(axes.get_ylim()[1], 1)))
    add_legend(figure)


def _lost_updates(figure: Figure, report: TrainingReport) -> None:
    axes = _by_depth(figure, report)
    for index, run in enumerate(report.runs):
        rows = by_depth(run)[1]
        lost = [row.share(lambda x: x.lost_updates) or 0.0 for row in rows]
        still = [row.share(lambda x: x.never_moved) or 0.0 for row in rows]
        solid, dashed = line_styles(len(rows), {"color": f"C{index}", "clip_on": False})
        axes.plot(lost, label=run.dtype, **solid)
        worst = [max(x.lost_updates for x in row.parts) for row in rows]
        axes.fill_between(range(len(rows)), lost, worst, color=f"C{index}", alpha=0.2, linewidth=0)
        axes.plot(still, alpha=0.6, **dashed)
    axes.set(ylabel="lost updates", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure)


def _by_depth(figure: Figure, report: TrainingReport) -> Axes:
    axes = axes_by_name(figure, [group.name for group in by_depth(report.runs[0])[0]])
    axes.grid(axis="y")
    return axes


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
    add_legend(figure)
