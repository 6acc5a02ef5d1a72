"""The bytes that a precision needs: the parameters, and the results that are alive at once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from nnprec.engine.program import Program
from nnprec.graph.cache import caches
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.graph.primitives import Kind
from nnprec.graph.tiles import size_when_whole
from nnprec.numerics.formats import Format
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.casts import cast_format
from nnprec.precision.keys import Resolved
from nnprec.precision.scope import keys_by_node


def layer_bytes(program: Program, keys: Sequence[Resolved], results: bool = True) -> list[float]:
    """A price for each layer. In a single format, they add up to `total_bytes`.

    Results share their memory, so each pays the same part of its size: the most values that are
    alive at once, over all values. That does not depend on the formats, so a plan may mix prices.
    """
    graph = program.graph
    found = _parameter_bytes(program, keys)
    if results:
        part = _part_alive(program)
        for index, size in _result_bytes(program, keys).items():
            found[graph.nodes[index].layer] += part * size
    return found


def parameter_counts(program: Program) -> list[int]:
    """In each layer. One that layers share counts in the first."""
    layers: dict[int, int] = {}
    for cast, leaf in stored_tensors(program):
        layers.setdefault(leaf.index, cast.layer)
    codes = {node.index for node in program.constants if node.attrs.get("bits")}
    for node in program.nodes:
        for index in codes.intersection(node.args):
            layers.setdefault(index, node.layer)
    counts = [0] * len(program.graph.layers)
    for index, layer in layers.items():
        counts[layer] += program.graph.nodes[index].size
    return counts


def result_counts(program: Program) -> list[float]:
    """How many of one sample's results each layer pays for, as in `layer_bytes`."""
    counts, part = [0.0] * len(program.graph.layers), _part_alive(program)
    for index, values in _result_values(program).items():
        counts[program.graph.nodes[index].layer] += part * values
    return counts


def total_bytes(program: Program, keys: Sequence[Resolved], results: bool = True) -> int:
    total = sum(_parameter_bytes(program, keys))
    if results:
        total += _most_alive(program, _result_bytes(program, keys))
    return math.ceil(round(total, 3))


def cache_bytes(graph: Graph, keys: Sequence[Resolved]) -> float | None:
    """For one token of one sample, with its scales. None if the graph has no cache."""
    casts = caches(graph)
    bits = (
        cast.size / cast.shape[-2] * _bits_a_value(cast, cast_format(cast, keys[cast.owner]))
        for cast in casts
    )
    return sum(bits) / graph.rows / 8 if casts else None


def _result_values(program: Program) -> dict[int, float]:
    """For one sample, by node."""
    graph = program.graph
    return {
        index: size_when_whole(graph, index) / (1 if graph.nodes[index].constant else graph.rows)
        for index in sorted(program.results)
    }


def _part_alive(program: Program) -> float:
    values = _result_values(program)
    return _most_alive(program, values) / (sum(values.values()) or 1)


def _result_bytes(program: Program, keys: Sequence[Resolved]) -> dict[int, float]:
    nodes, own = program.graph.nodes, keys_by_node(program.graph, keys)
    values = _result_values(program).items()
    return {i: count * cast_format(nodes[i], own[i]).bits / 8 for i, count in values}


def _most_alive(program: Program, sizes: Mapping[int, float]) -> float:
    """A result lives until the last result that is made from it is complete, or to the end."""
    end = len(program.graph.nodes)
    needed_until = dict.fromkeys(program.graph.outputs.values(), end)
    changes = [0.0] * (end + 2)
    for node in reversed(program.nodes):
        until = needed_until.get(node.index, node.index)
        if node.index in sizes:
            changes[node.index] += sizes[node.index]
            changes[until + 1] -= sizes[node.index]
            until = node.index if sizes[node.index] else 0  # a first tile stands for the later ones
        for arg in node.args:
            needed_until[arg] = max(needed_until.get(arg, 0), until)
    return max(accumulate(changes))


def _parameter_bytes(program: Program, keys: Sequence[Resolved]) -> list[float]:
    """A parameter that layers share counts in the first that uses it in a given format."""
    own = keys_by_node(program.graph, keys)
    bits = [0.0] * len(program.graph.layers)
    counted: set[tuple[int, str]] = set()
    for cast, leaf in stored_tensors(program):
        format = cast_format(cast, own[cast.index])
        if (leaf.index, format.name) not in counted:
            counted.add((leaf.index, format.name))
            bits[cast.layer] += leaf.size * _bits_a_value(cast, format)
    codes = {node.index: node.size * node.attrs.get("bits", 0) for node in program.constants}
    for node in program.nodes:
        bits[node.layer] += sum(codes.pop(arg, 0) for arg in node.args)
    return [count / 8 for count in bits]


def stored_tensors(program: Program) -> Iterator[tuple[Node, Node]]:
    """Each cast that loads a parameter, with the constant that it loads."""
    for node in program.nodes:
        if node.role in (Role.PARAMETER, Role.WEIGHTS):
            yield from ((node, leaf) for leaf in _leaves(program.graph, node.args[0]))


def _leaves(graph: Graph, index: int) -> list[Node]:
    node = graph.nodes[index]
    if node.kind is Kind.MOVEMENT:
        return [leaf for arg in values_of(node) for leaf in _leaves(graph, arg)]
    return [node] if node.op == "constant" else []


def _bits_a_value(cast: Node, format: Format | ScaledFormat) -> float:
    """With its part of the scales and zero points."""
    if isinstance(format, Format) or not cast.size:
        return format.bits
    rows, terms = cast.shape[-2:] if cast.attrs["axis"] == -1 else cast.shape[:-3:-1]
    scales = format.scale_bits(math.prod(cast.shape[:-2]), rows, terms)
    return format.element.bits + scales / cast.size
