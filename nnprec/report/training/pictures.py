"""The loss curves, as SVG."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nnprec.questions.train.results import TrainingReport
from nnprec.report.canvas import add_legend, picture
from nnprec.report.document import Picture
from nnprec.report.training.tables import curves


def draw(report: TrainingReport) -> list[Picture]:
    caption = (
        "The loss on the whole training set, beside the float64 run (dashed). "
        "A cross marks the last finite loss of a run that diverges."
    )
    return [picture(caption, lambda figure: _losses(figure, report))]


def _losses(figure: Figure, report: TrainingReport) -> None:
    """Plots log10 on a linear axis, as a log axis overflows on a loss near 1e308."""
    axes = figure.subplots()
    for index, (name, curve) in enumerate(curves(report)):
        exponents = [math.log10(x) if x else math.nan for x in (*curve.losses, curve.final_loss)]
        color = f"C{index - 1}" if index else "#1c2430"
        axes.plot(
            exponents, "-" if index else "--", color=color, label=name, zorder=2 + (not index)
        )
        if epoch := curve.diverged_in_epoch:
            axes.plot(epoch - 1, exponents[epoch - 1], "x", color=color, markersize=9)
    low, high = axes.get_ylim()
    digits = max(2, 1 - math.floor(math.log10(high - low)))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{10 ** min(x, 308):.{digits}g}"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epochs", ylabel=f"loss ({report.loss})")
    axes.grid(axis="y")
    add_legend(figure)
