"""Columns of shares, and a large model's table by kind of module."""

from collections.abc import Sequence

from nnprec.errors import listed
from nnprec.report.blocks import VISIBLE, LayerRow
from nnprec.report.causes import module_shares
from nnprec.report.document import Cell, Column, Document, Heading, Paragraph, TableBlock
from nnprec.report.phrases import percent
from nnprec.results import Report, Run

_LARGEST = 2  # modules that are named


def share_cell(share: float) -> Cell:
    return Cell(percent(share), bar=min(share, 1))


def share_cells(shares: Sequence[float], bars: bool = True) -> list[Cell]:
    """To a tenth of a percent. The largest remainders are rounded up, so that they add to 100%."""
    tenths = [int(1000 * share) for share in shares]
    remainders = sorted(range(len(shares)), key=lambda i: tenths[i] - 1000 * shares[i])
    for index in remainders[: round(1000 * sum(shares)) - sum(tenths)]:
        tenths[index] += 1
    return [
        Cell(f"{count / 1000:.1%}", bar=min(share, 1) if bars else None)
        for count, share in zip(tenths, shares, strict=True)
    ]


def kind_table(report: Report, rows: Sequence[LayerRow]) -> Document:
    runs = [run for run in report.runs if run.sources]
    if not runs or sum(any(row.share(run) >= VISIBLE for run in runs) for row in rows) < 2:
        return []
    alone = len(runs) == 1
    shares = (
        Column(
            run.dtype if len(report.runs) > 1 else "share",
            share_cells([row.share(run) for row in rows], alone),
        )
        for run in runs
    )
    names = Column("kind", [Cell(row.name) for row in rows], "name")
    return [Heading("Shares by kind of module", "in all blocks"), TableBlock([names, *shares])]


def largest_shares(run: Run) -> Document:
    """One module of one block shows in neither table."""
    ranked = sorted(module_shares(run).items(), key=lambda item: -item[1])[:_LARGEST]
    named = [f"{name} ({percent(share)})" for name, share in ranked if share >= 0.05]
    return [Paragraph(f"Most arises in {listed(named)}.")] if named else []
