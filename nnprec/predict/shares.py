"""Where the output's error arises, by layer and source."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnprec.graph.nodes import INPUT_LAYER, Graph, Node, Role
from nnprec.results import Source, SourceShare

_BY_ROLE: dict[Role, Source] = {
    Role.INPUT: "input",
    Role.READ: "operands",
    Role.OPERANDS: "operands",
    Role.PARAMETER: "storage",
    Role.WEIGHTS: "weights",
    Role.CONSTANT: "compute",
    Role.RESULT: "result",
    Role.CODES: "codes",
    Role.MODE: "compute",
}


def source_of(node: Node) -> Source:
    if node.role == Role.TWIN:
        source: Source = node.attrs["source"]
        return source
    if node.role:
        return _BY_ROLE[node.role]
    if node.op == "noise":
        return "noise"
    return "accumulate" if node.primitive.accumulates else "compute"


def shares(
    graph: Graph, variances: Mapping[int, float], overflow: tuple[int, float] | None = None
) -> list[SourceShare]:
    """`overflow` is the node where one arises, and the share of the error that is its doing."""
    variances = {
        index: min(variance, 1e300) for index, variance in variances.items() if variance > 0
    }
    total = sum(variances.values())
    parts = {index: variance / total for index, variance in variances.items()}
    if overflow:
        culprit, share = overflow
        share = share if parts else 1.0
        parts = {index: part * (1 - share) for index, part in parts.items()}
        parts[culprit] = parts.get(culprit, 0.0) + share
    merged: dict[tuple[str, Source], float] = defaultdict(float)
    for index, part in parts.items():
        node = graph.nodes[index]
        layer = graph.layers[node.layer]
        merged[layer.part_of or layer.name, source_of(node)] += part
    ranked = sorted(merged.items(), key=lambda item: -item[1])
    return [
        SourceShare(layer=layer, source=source, share=share)
        for (layer, source), share in ranked
        if share > 0
    ]


def with_measured(
    linear: Sequence[SourceShare], measured: Mapping[str, float]
) -> list[SourceShare]:
    """The `measured` layers get those shares, and the others split the rest as to first order."""
    totals: dict[str | None, float] = defaultdict(float)
    for each in linear:
        totals[each.layer if each.layer in measured else None] += each.share
    rest = max(1 - sum(measured.values()), 0.0)

    def rescaled(x: SourceShare) -> SourceShare:
        total = totals[x.layer if x.layer in measured else None]
        return replace(x, share=x.share * measured.get(x.layer, rest) / total)

    found = [*map(rescaled, linear)]
    found += [
        SourceShare(layer=layer, source="input" if layer == INPUT_LAYER else "result", share=share)
        for layer, share in measured.items()
        if layer not in totals
    ]
    return sorted((x for x in found if x.share > 0), key=lambda x: -x.share)
