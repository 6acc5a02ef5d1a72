"""The report of `plan` for a GGUF file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from nnprec.errors import counted
from nnprec.harm import MOST_KL
from nnprec.questions.plan.results import GgufMix, GgufPlan, Plan
from nnprec.report.assumptions import assumptions
from nnprec.report.document import (
    Answer,
    Cell,
    Column,
    Document,
    Heading,
    Paragraph,
    TableBlock,
    grouped,
)
from nnprec.report.phrases import divergence, percent, size
from nnprec.report.presentable import Record


def gguf_document(plan: Plan, found: GgufPlan, samples: int, everything: bool) -> Document:
    seen, unseen = samples - plan.unseen_samples, counted(plan.unseen_samples, "piece")
    tokens = counted(found.tokens, "token")
    lines = [
        f"Importance comes from {counted(seen, 'piece')} of the text, and prices from half of "
        "those. Each file is made with that importance.",
        "Each file runs in PyTorch, with what its matrices multiply rounded as llama.cpp's CPU "
        "kernels round it.",
    ]
    return [
        _answer(plan, found),
        *_caution(found),
        Paragraph(f"Wrote {found.file}." if found.file else "--export FILE.gguf writes it."),
        Heading("Confirmed", f"On {unseen} of {tokens} that planning did not see."),
        _files(found),
        Heading("The priced mix", "With shares of its predicted KL divergence."),
        _tensors(plan, found, everything),
        *assumptions(lines, everything),
    ]


def gguf_records(plan: Plan, found: GgufPlan) -> Sequence[Record]:
    return [
        {
            "tensor": name,
            "parameters": plan.parameters[name],
            "type": str(type),
            "priced_type": found.mix.types[name],
            "predicted_kl": found.prices.get(name),
            "stock_type": found.stock.types[name] if found.stock else None,
        }
        for name, type in plan.layers.items()
    ]


def _answer(plan: Plan, found: GgufPlan) -> Answer:
    def has(mix: GgufMix) -> str:
        taken = f"{size(mix.bytes)} ({plan.bits_per_weight:.2f} bits a weight)"
        return f"{taken} has a KL divergence of {divergence(mix.kl_divergence)}"

    mix, stock, name = found.mix, found.stock, f"llama.cpp's own {found.stock_name}"
    if stock is None:
        return Answer(f"A mix of {has(mix)}. llama.cpp has no mix of its own that fits.")
    if found.stock_wins:
        lost = f"The priced mix did worse, with {divergence(mix.kl_divergence)}."
        return Answer(f"The plan is {name}, which in {has(stock)}. {lost}")
    against = f"against {divergence(stock.kl_divergence)} for {name} ({size(stock.bytes)})"
    if stock.kl_divergence < mix.kl_divergence:
        against += ", which has types that --dtype leaves out"
    return Answer(f"A mix of {has(mix)}, {against}.")


def _caution(found: GgufPlan) -> list[Paragraph]:
    chosen = found.stock if found.stock and found.stock_wins else found.mix
    if chosen.kl_divergence <= MOST_KL:
        return []
    said = f"Over a KL divergence of {MOST_KL}, a model is degraded"
    return [Paragraph(f"{said}. If you can, give the file more bytes.")]


def _files(found: GgufPlan) -> TableBlock:
    mixes = {"priced mix": found.mix}
    if found.stock:
        mixes[str(found.stock_name)] = found.stock
    each = mixes.values()
    return TableBlock(
        [
            Column("file", [*map(Cell, mixes)], "name"),
            Column("size", [Cell(size(x.bytes)) for x in each]),
            Column("KL", [Cell(divergence(x.kl_divergence)) for x in each]),
            Column("±", [Cell(divergence(x.kl_error)) for x in each], optional=True),
            Column("predicted", [Cell(divergence(sum(found.prices.values())))], optional=True),
            Column("agree", [Cell(percent(x.agreement, 1)) for x in each]),
        ]
    )


def _tensors(plan: Plan, found: GgufPlan, everything: bool) -> TableBlock:
    """A row for the like tensors of all the blocks."""

    def row(name: str) -> str:
        return (name if everything else re.sub(r"\d+", "*", name)).removesuffix(".weight")

    rows, whole = grouped(found.prices, row), sum(found.prices.values()) or 1.0
    shares = [sum(found.prices[x] for x in names) / whole for names in rows.values()]
    columns = [
        Column("tensors", [*map(Cell, rows)], "name"),
        Column("share", [Cell(percent(x)) for x in shares]),
        Column("types", [_types(found.mix.types, x) for x in rows.values()], "text"),
    ]
    if found.stock:
        cells = [_types(found.stock.types, x) for x in rows.values()]
        columns.append(Column(f"in {found.stock_name}", cells, "text", optional=True))
    return TableBlock(columns)


def _types(types: Mapping[str, str], names: Sequence[str]) -> Cell:
    counts = Counter(types[name] for name in names).most_common()
    words = [f"{count} {type}" if len(counts) > 1 else type for type, count in counts]
    return Cell(", ".join(words))
