"""What a table must know of fixed point: the steps of exact values, and activations' tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnprec.graph.movement import MOVEMENT, values_of
from nnprec.graph.nodes import Graph, Layer, Lookup, Node
from nnprec.numerics.formats import Format, fixed_point
from nnprec.numerics.rules import Rounding

HLS_ENTRIES = Rounding(fixed_point(8, 10), "down", wrap=True)  # hls4ml's table_t
_HLS_TABLES = {"sigmoid": Lookup(1024, -8, 8), "tanh": Lookup(1024, -4, 4)}
_KEEPING = frozenset({"cast", "neg", "abs", "maximum", "max", "select", *MOVEMENT})


class Span(NamedTuple):
    """A value is a multiple of `step`, and no larger than `reach`."""

    step: float
    reach: float

    @classmethod
    def of(cls, format: Format) -> "Span | None":
        return cls(format.smallest, max(format.largest, -format.lowest)) if format.fixed else None

    @property
    def bits(self) -> float:
        """0 for a value that is always 0, as a recurrent layer's first state is."""
        return math.log2(self.reach / self.step) if self.reach else 0.0


def exact_span(node: Node, spans: Mapping[int, Span], terms: int) -> Span | None:
    """Of a step's unrounded result, if its operands are in fixed point. A sum has so many terms."""
    values = values_of(node)
    if not values or not all(arg in spans for arg in values):
        return None
    parts = [spans[arg] for arg in values]
    if node.op in ("mul", "dot"):
        count = terms if node.op == "dot" else 1
        parts[:2] = [Span(parts[0].step * parts[1].step, parts[0].reach * parts[1].reach * count)]
    elif node.op in ("sum", "cumsum"):
        return Span(parts[0].step, parts[0].reach * terms)
    elif node.op not in _KEEPING | {"add", "sub"}:
        return None
    return _joined(parts, added=node.op not in _KEEPING)


def _joined(parts: Sequence[Span], added: bool) -> Span:
    reaches = [part.reach for part in parts]
    return Span(min(part.step for part in parts), sum(reaches) if added else max(reaches))


def table_of(layer: Layer, hls: bool) -> Lookup | None:
    """hls4ml has no other sigmoid or tanh than a table's."""
    return layer.lookup or (_HLS_TABLES.get(layer.type.lower()) if hls else None)


def flattened_channels(graph: Graph, dot: Node) -> int:
    """Of the image that a dense layer reads flattened, or 1. hls4ml keeps the channels last."""
    flat = node = graph.nodes[dot.args[0]]
    while len(node.shape) == 2 and node.op in ("cast", "reshape"):
        node = graph.nodes[node.args[0]]
    is_image = len(flat.shape) == 2 < len(node.shape) and node.shape[0] == flat.shape[0]
    return node.shape[1] if is_image else 1


def index_rounding(lookup: Lookup) -> Rounding:
    """Of x / step to an entry's number, counted from x = 0. C's cast to int goes toward zero."""
    first, last = round(lookup.low / lookup.step), round(lookup.high / lookup.step) - 1
    whole = fixed_point(max(-first, last).bit_length() + 1, 0, "table index")
    return Rounding(replace(whole, largest=float(last), least=float(first)), "toward_zero")
