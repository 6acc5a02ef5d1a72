"""Where the output's error arises, by layer and source."""

from collections import defaultdict
from collections.abc import Mapping

from nnprec.analysis.results import Source, SourceShare
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import ACCUMULATIONS

_BY_ROLE: dict[str, Source] = {
    "input": "input",
    "read": "operands",
    "operands": "operands",
    "parameter": "weights",
    "weights": "weights",
    "constant": "compute",
    "result": "result",
    "codes": "result",
}


def source_of(node: Node) -> Source:
    if node.op == "cast":
        return _BY_ROLE[node.attrs["role"]]
    if node.op == "noise":
        return "noise"
    return "accumulate" if node.op in ACCUMULATIONS else "compute"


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
        merged[graph.layers[node.layer].name, source_of(node)] += part
    ranked = sorted(merged.items(), key=lambda item: -item[1])
    return [
        SourceShare(layer=layer, source=source, share=share)
        for (layer, source), share in ranked
        if share > 0
    ]
