"""What a table must know of fixed point: the steps of exact values, and activations' tables."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Layer, Lookup, Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.formats import Format, fixed_point
from nnprec.numerics.rules import Rounding

HLS_ENTRIES = Rounding(fixed_point(8, 10), "down", wrap=True)  # hls4ml's table_t
_HLS_TABLES = {"sigmoid": Lookup(1024, -8, 8), "tanh": Lookup(1024, -4, 4)}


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


def exact_span(graph: Graph, node: Node, spans: Mapping[int, Span]) -> Span | None:
    """Of a step's unrounded result, if its operands are in fixed point."""
    if node.op == "constant" and not node.shape and not node.is_parameter and node.value == 0:
        return Span(math.inf, 0.0)  # such as a ReLU's
    values, primitive = values_of(node), node.primitive
    if not values or not all(arg in spans for arg in values):
        return None
    parts = [spans[arg] for arg in values]
    if primitive.keeps_sizes:
        return Span(min(part.step for part in parts), max(part.reach for part in parts))
    if node.op in ("mul", "dot"):
        parts[:2] = [Span(parts[0].step * parts[1].step, parts[0].reach * parts[1].reach)]
    elif primitive.kind is not Kind.ADDITION:
        return None
    if primitive.accumulates:
        terms = max(graph.nodes[node.args[0]].shape[-1], 1)
        parts[0] = Span(parts[0].step, parts[0].reach * terms)
    return Span(min(part.step for part in parts), sum(part.reach for part in parts))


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
