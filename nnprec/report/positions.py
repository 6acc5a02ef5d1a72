"""How a causal language model's loss changes along its context."""

from nnprec.report.document import Cell, Column, Document, Heading, TableBlock
from nnprec.report.phrases import MISSING, divergence, title
from nnprec.results import Band, OutputResult, Report, Run


def causal_output(run: Run) -> OutputResult | None:
    """The worst, if several are."""
    outputs = (output for output in run.outputs if output.kl_by_position)
    return max(outputs, key=lambda output: output.kl_divergence or 0.0, default=None)


def band_name(band: Band) -> str:
    return f"{band.first:,}-{band.last:,}" if band.last > band.first else f"{band.first:,}"


def by_position(report: Report, label: str = "") -> Document:
    """A row for each band, and a column for each run. `label` tells one table from another."""
    outputs = [(run, output) for run in report.runs if (output := causal_output(run))]
    if not outputs:
        return []
    names = [*map(band_name, outputs[0][1].kl_by_position or ())]
    columns = [Column("positions", [*map(Cell, [*names, "all", "logprob error"])], "text")]
    for run, output in outputs:
        bands = {band_name(band): band.kl_divergence for band in output.kl_by_position or ()}
        figures = [*map(bands.get, names), output.kl_divergence, output.logprob_error]
        cells = [Cell(MISSING if x is None else divergence(x)) for x in figures]
        columns.append(Column(title(report, run), cells))
    return [Heading("KL divergence by position", label), TableBlock(columns)]
