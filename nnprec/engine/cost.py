"""The bytes that a precision needs: the parameters, and one sample's layer results."""

import math
from collections.abc import Iterator, Sequence

from nnprec.engine.program import Program
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.formats import Format
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.casts import cast_format
from nnprec.precision.keys import Resolved
from nnprec.precision.scope import keys_by_node


def layer_bytes(program: Program, keys: Sequence[Resolved], results: bool = True) -> list[float]:
    """A parameter that layers share counts in the first that uses it in a given format."""
    graph = program.graph
    own = keys_by_node(graph, keys)
    bits = [0.0] * len(graph.layers)
    counted: set[tuple[int, str]] = set()
    for node in (graph.nodes[index] for index in sorted(program.results) if results):
        size = node.size / (1 if node.constant else graph.rows)
        bits[node.layer] += size * cast_format(node, own[node.index]).bits
    for cast, leaf in stored_tensors(program):
        format = cast_format(cast, own[cast.index])
        if (leaf.index, format.name) not in counted:
            counted.add((leaf.index, format.name))
            bits[cast.layer] += leaf.size * _bits_a_value(cast, format)
    codes = {node.index: node.size * node.attrs.get("bits", 0) for node in program.constants}
    for node in program.nodes:
        bits[node.layer] += sum(codes.pop(arg, 0) for arg in node.args)
    return [count / 8 for count in bits]


def total_bytes(program: Program, keys: Sequence[Resolved], results: bool = True) -> int:
    return math.ceil(round(sum(layer_bytes(program, keys, results)), 3))


def stored_tensors(program: Program) -> Iterator[tuple[Node, Node]]:
    """Each cast that loads a parameter, with the constant that it loads."""
    for node in program.nodes:
        if node.role in (Role.PARAMETER, Role.WEIGHTS):
            yield from ((node, leaf) for leaf in _leaves(program.graph, node.args[0]))


def _leaves(graph: Graph, index: int) -> list[Node]:
    node = graph.nodes[index]
    if node.op == "concat":
        return [leaf for arg in node.args for leaf in _leaves(graph, arg)]
    if node.op in MOVEMENT:
        return _leaves(graph, node.args[0])
    return [node] if node.op == "constant" else []


def _bits_a_value(cast: Node, format: Format | ScaledFormat) -> float:
    """With its part of the scales and zero points."""
    if isinstance(format, Format) or not cast.size:
        return format.bits
    rows, terms = cast.shape[-2:] if cast.attrs["axis"] == -1 else cast.shape[:-3:-1]
    scales = format.scale_bits(math.prod(cast.shape[:-2]), rows, terms)
    return format.element.bits + scales / cast.size
