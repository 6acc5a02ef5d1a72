"""A checkpoint's tensors beside its original's: their types, errors and shares."""

from collections.abc import Sequence

from nnprec.errors import counted, listed
from nnprec.report.document import Cell, Column, Document, Heading, Paragraph, TableBlock
from nnprec.report.phrases import percent, size, vector_outputs
from nnprec.results import Report, Run, TensorResult

_ROWS = 10


def tensor_verdict(report: Report) -> Document:
    """It is the same in every dtype."""
    if not (tensors := report.runs[0].tensors):
        return []
    wrong = [f"the setting {x.name}" for x in report.changed_settings]
    wrong += [f"{x.name} ({_loss(x).text})" for x in _ranked(tensors) if x.fault]
    if wrong:
        return [Paragraph(f"The conversion changed more than rounding does: {listed(wrong, 3)}.")]
    return [
        Paragraph(f"All {len(tensors):,} tensors lose no more than is ordinary for their types.")
    ]


def tensor_table(run: Run, everything: bool) -> Document:
    if not run.tensors:
        return []
    ranked = _ranked(run.tensors)
    shown = ranked if everything else [x for x in ranked if x.error][:_ROWS]
    rest = [x for x in ranked if x not in shown]
    names = [Cell(x.name) for x in shown]
    shares = [x.share for x in shown]
    if rest:
        faults = sum(x.fault is not None for x in rest)
        among = f", {faults:,} at fault" if faults else ""
        names.append(Cell(counted(len(rest), "other tensor") + among, "quiet"))
        shares.append(sum(x.share or 0.0 for x in rest))
    columns = [
        Column("tensor", names, "name"),
        Column("type", [Cell(x.type) for x in shown], "text"),
        Column("bits", [Cell(f"{x.bits:.2f}") for x in shown]),
        Column("error", [Cell(percent(x.error, 1)) for x in shown], minor=True),
        Column("loss", [*map(_loss, shown)], "text"),
    ]
    detail = _size(run.tensors)
    if any(x.share is not None for x in ranked):
        cells = [Cell("" if x is None else percent(x, 1), bar=x) for x in shares]
        columns.append(Column("share", cells))
        if any(output.kl_divergence is not None for output in vector_outputs(run)):
            detail += "; shares are of the KL divergence"
    return [Heading("Tensors", detail), TableBlock(columns)] if shown else []


def _ranked(tensors: Sequence[TensorResult]) -> list[TensorResult]:
    """Those at fault first, and then by share."""
    return sorted(tensors, key=lambda x: (not x.fault, -(x.share or 0.0), -x.error))


def _size(tensors: Sequence[TensorResult]) -> str:
    stored, values = sum(x.bytes for x in tensors), sum(x.values for x in tensors if x.bytes)
    return f"{size(stored)}, {8 * stored / values:.2f} bits a weight"


def _loss(tensor: TensorResult) -> Cell:
    if not tensor.fault:
        return Cell("ordinary", "quiet")
    return Cell(tensor.fault.kind.replace("_", " "), "bad")
