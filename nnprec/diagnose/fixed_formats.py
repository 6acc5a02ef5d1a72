"""Which fixed-point format a step needs, which key sets it, and how the user spells it."""

import math
from dataclasses import replace

from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import ACCUMULATIONS, MOVEMENT
from nnprec.numerics.formats import Format, fixed_point
from nnprec.precision.hls import in_format, is_hls
from nnprec.precision.keys import FORMAT_KEYS
from nnprec.precision.rules import Quantize, with_rounding
from nnprec.precision.table import Table

MOST_BITS = 53
_ROLE_KEYS = {Role.WEIGHTS: "weights", Role.OPERANDS: "operands", Role.READ: "operands"}
_PASSING = frozenset({"cast", "neg", "abs", "max", "maximum", *MOVEMENT})


def fixed_format(table: Table, node: Node) -> Format | None:
    """Of a step that the keys put in fixed point. Scaled integers and a file's codes are not."""
    rule = table.rules.get(node.index)
    storage = table.layers[node.layer].storage
    if rule is None and node.role == Role.RESULT and not node.integer:  # already in that format
        return storage if storage.fixed else None
    if rule is None or isinstance(rule, Quantize) or node.role == Role.CODES:
        return None
    return rule.rounding.format if rule.rounding.format.fixed else None


def is_signed(format: Format) -> bool:
    return format.lowest < 0


def integer_bits_for(size: float, signed: bool) -> int:
    """The least I with size < 2^I, and one for any sign."""
    return math.frexp(size)[1] + signed


def with_integer_bits(format: Format, count: int, signed: bool) -> Format:
    """In the same word, unless that would leave no fraction bit where there was one."""
    fraction = format.bits - count
    if fraction <= 0:
        fraction = max(min(format.fraction_bits, MOST_BITS - count), 0)
    return fixed_point(count, fraction, signed=signed)


def key_of(table: Table, node: Node) -> str:
    """One not set on its own follows `storage`. A layer's dtype would undo those that were set."""
    key = "accumulate" if node.op in ACCUMULATIONS else "compute"
    if node.role and node.role != Role.CONSTANT:
        key = _ROLE_KEYS.get(node.role, "storage")
    given = table.given_keys(node.layer)
    own = [x for x in FORMAT_KEYS if given.get(x, "storage") != "storage"]
    if key in own:
        return key
    return "storage" if own else "dtype"


def spelt(table: Table, layer: int, format: Format, key: str = "dtype") -> str:
    """As an ap_fixed type where the layer's dtype is one. Only a dtype takes its modes."""
    dtype = table.given_keys(layer).get("dtype", "")
    if not is_hls(dtype):
        return format.name
    return in_format(dtype if key == "dtype" else "ap_fixed<16,6>", format)


def is_bounded(graph: Graph, node: Node) -> bool:
    """Within [-1, 1] for any input, as a tanh, a sigmoid or a softmax is."""
    if node.op == "tanh" or Trait.PROBABILITY in node.traits:
        return True
    varying = [graph.nodes[arg] for arg in node.args if not graph.nodes[arg].constant]
    passes = node.op in _PASSING and bool(varying)
    return passes and all(is_bounded(graph, each) for each in varying)


def wrapping(table: Table) -> Table:
    """The same, but fixed-point values that vary wrap around."""
    rules = dict(table.rules)
    for index, rule in table.rules.items():
        node = table.graph.nodes[index]
        if fixed_format(table, node) and not (node.constant or is_bounded(table.graph, node)):
            rules[index] = with_rounding(rule, replace(rule.rounding, wrap=True))
    return replace(table, rules=rules)
