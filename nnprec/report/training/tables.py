"""The loss curves and the layers' gradients, as tables."""

import math

from nnprec.questions.train.results import Curve, TrainingReport, TrainingRun
from nnprec.report.document import Cell, Column, TableBlock
from nnprec.report.phrases import MISSING, inexact_cell, percent

_LAYER_ROWS = 20
_CURVE_STEPS = 8
_SHORTEST_BAR = 0.05
_LEAST_SPAN = math.log(10)  # the bars span at least a factor of 10, so a flat curve looks flat


def number(value: float | None, digits: int = 4) -> str:
    return MISSING if value is None else f"{value:z#.{digits}g}".rstrip(".")


def curves(report: TrainingReport) -> list[tuple[str, Curve]]:
    simulated = any(run.dtype == "float64" for run in report.runs)
    reference = "plain float64" if simulated else "float64"
    return [(reference, report.reference), *((run.dtype, run) for run in report.runs)]


def loss_table(report: TrainingReport) -> TableBlock:
    """The bars share one logarithmic scale."""
    lines = [(name, [*curve.losses, curve.final_loss]) for name, curve in curves(report)]
    ends = [curve.diverged_in_epoch or report.epochs for _, curve in curves(report)]
    even = (round(max(ends) * step / _CURVE_STEPS) for step in range(_CURVE_STEPS))
    epochs = sorted({*even, *ends})
    logs = [math.log(loss) for _, line in lines for epoch in epochs if (loss := line[epoch])]
    high = max(logs, default=0.0)
    low = min([*logs, high - _LEAST_SPAN])

    def cell(loss: float | None) -> Cell:
        if loss is None:
            return Cell("diverged", "bad", 0.0)
        height = (math.log(loss) - low) / (high - low) if loss else 0.0
        return Cell(number(loss), bar=max(height, _SHORTEST_BAR * bool(loss)))

    losses = (Column(name, [cell(line[x]) for x in epochs]) for name, line in lines)
    return TableBlock([Column("epochs", [Cell(f"{epoch:,}") for epoch in epochs]), *losses])


def layer_table(run: TrainingRun, everything: bool) -> TableBlock:
    """Of a deep network, it shows layers spread evenly from the first to the last."""
    layers, last = run.layers, len(run.layers) - 1
    if len(layers) > _LAYER_ROWS and not everything:
        layers = [layers[round(last * row / (_LAYER_ROWS - 1))] for row in range(_LAYER_ROWS)]
    rms = (MISSING if x.gradient_rms is None else f"{x.gradient_rms:.1e}" for x in layers)
    columns = [
        Column("layer", [Cell(x.name) for x in layers], "name"),
        Column("gradient RMS", [*map(Cell, rms)]),
        Column("digits", [inexact_cell(x.gradient_digits) for x in layers]),
        Column("underflow", [_share(x.gradient_underflow) for x in layers]),
        Column("lost updates", [_share(x.lost_updates) for x in layers]),
        Column("digits if scaled", [inexact_cell(x.scaled_gradient_digits) for x in layers]),
    ]
    return TableBlock(columns if run.tried_loss_scale else columns[:-1])


def _share(share: float) -> Cell:
    return Cell(percent(share), "warning" if share >= 0.5 else "plain")
