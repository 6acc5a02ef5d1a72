"""The loss curves and the layers' gradients, as tables."""

import math

from nnprec.questions.train.results import Curve, TrainedLayer, TrainingReport, TrainingRun
from nnprec.report.document import Cell, Column, Grid
from nnprec.report.phrases import MISSING, figure, percent

LAYER_ROWS = 20
_CURVE_STEPS = 8
_SHORTEST_BAR = 0.05
_LEAST_SPAN = math.log(10)  # of the bars, so that a flat curve looks flat


def number(value: float | None, digits: int = 4) -> str:
    return MISSING if value is None else f"{value:z#.{digits}g}".rstrip(".")


def curves(report: TrainingReport) -> list[tuple[str, Curve]]:
    simulated = any(run.dtype == "float64" for run in report.runs)
    reference = "plain float64" if simulated else "float64"
    return [(reference, report.reference), *((run.dtype, run) for run in report.runs)]


def loss_table(report: TrainingReport) -> Grid:
    """The bars share one logarithmic scale."""
    lines = [[*curve.losses, curve.final_loss] for _, curve in curves(report)]
    ends = [curve.diverged_in_epoch or report.epochs for _, curve in curves(report)]
    even = (round(max(ends) * step / _CURVE_STEPS) for step in range(_CURVE_STEPS))
    epochs = sorted({*even, *ends})
    logs = [math.log(loss) for line in lines for epoch in epochs if (loss := line[epoch])]
    high = max(logs, default=0.0)
    low = min([*logs, high - _LEAST_SPAN])

    def cell(loss: float | None) -> Cell:
        if loss is None:
            return Cell("diverged", "bad", 0.0)
        height = (math.log(loss) - low) / (high - low) if loss else 0.0
        return Cell(number(loss), bar=max(height, _SHORTEST_BAR * bool(loss)))

    return Grid(
        [Column("epochs"), *(Column(name) for name, _ in curves(report))],
        [[Cell(f"{epoch:,}"), *(cell(line[epoch]) for line in lines)] for epoch in epochs],
    )


def layer_table(run: TrainingRun, everything: bool) -> Grid:
    """A long one shows layers spread evenly from the first to the last."""
    layers, last = run.layers, len(run.layers) - 1
    if len(layers) > LAYER_ROWS and not everything:
        layers = [layers[round(last * row / (LAYER_ROWS - 1))] for row in range(LAYER_ROWS)]
    columns = [Column("layer", "name")]
    columns += map(Column, ("gradient RMS", "digits", "underflow", "lost updates"))
    if run.tried_loss_scale:
        columns.append(Column("digits if scaled"))
    return Grid(columns, [_row(layer)[: len(columns)] for layer in layers])


def _row(layer: TrainedLayer) -> list[Cell]:
    def digits(value: float | None) -> Cell:
        return Cell(figure(value), "bad" if value is not None and value < 1 else "plain")

    def share(value: float) -> Cell:
        return Cell(percent(value), "warning" if value >= 0.5 else "plain")

    return [
        Cell(layer.name),
        Cell(MISSING if layer.gradient_rms is None else f"{layer.gradient_rms:.1e}"),
        digits(layer.gradient_digits),
        share(layer.gradient_underflow),
        share(layer.lost_updates),
        digits(layer.scaled_gradient_digits),
    ]
