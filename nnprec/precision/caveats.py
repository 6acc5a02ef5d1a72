"""Where a simulation is not what its keys may suggest, in words for a report's assumptions."""

from collections.abc import Iterable, Iterator

from nnprec.errors import listed
from nnprec.graph.movement import MOVEMENT
from nnprec.precision.fixed import table_of
from nnprec.precision.table import Table

# What dense, convolution, ReLU and max-pooling layers and sums of layers are made of.
_AS_IN_HLS4ML = frozenset({"input", "noise", "cast", "dot", "add", "max", "maximum", *MOVEMENT})


def caveats(tables: Iterable[Table]) -> list[str]:
    lines = (line for table in tables for line in (*idle_keys(table), *_unlike_hls4ml(table)))
    return [*dict.fromkeys(lines)]


def idle_keys(table: Table) -> Iterator[str]:
    wraps = any(rule.rounding.wrap for rule in table.rules.values())
    if not wraps and any(keys.wrap for keys in table.layers):
        yield f"overflow=wrap does nothing in {table.precision.dtype}: only fixed point wraps."


def _unlike_hls4ml(table: Table) -> Iterator[str]:
    layers = table.graph.layers
    unlike = [
        layers[node.layer].name
        for node in table.graph.nodes
        if node.layer
        and table.layers[node.layer].hls
        and not (node.constant or node.op in _AS_IN_HLS4ML or table_of(layers[node.layer], True))
    ]
    if unlike:
        yield (
            f"hls4ml's own arithmetic is not modelled in {listed([*dict.fromkeys(unlike)], 4)}: "
            "the true function is taken there, so hls4ml may lose more."
        )
