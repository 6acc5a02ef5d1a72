"""Puts a cast where a serving engine would write attention's keys and values to its cache.

That is as late as can be, but before their heads are repeated, before they are scaled, and before
tiles take their parts. Only the attention reads the cast. Its last axes are tokens and channels.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnprec.graph.attention import Reading, attention_readings
from nnprec.graph.axes import Axis, axis_before
from nnprec.graph.builder import Builder
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import Kind
from nnprec.graph.tensor import Tensor

_PASSING = (Role.READ, Role.RESULT, Role.OPERANDS, Role.TWIN)


class _Edge(NamedTuple):
    """From a tensor that holds keys or values, to a step on their way to a product."""

    source: Node
    tokens: Axis
    width: Axis
    reader: Node


def caches(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.role == Role.CACHE]


def with_caches(graph: Graph) -> Graph:
    """Later nodes get other numbers, and so other random draws. Use it only if a run asks."""
    if caches(graph):
        return graph
    paths = {reading: [*_path(graph, reading)] for reading in attention_readings(graph)}
    cuts: dict[int, tuple[Reading, _Edge]] = {}
    for part in ("keys", "values"):
        own = _unshared(graph, {x: path for x, path in paths.items() if x.part == part})
        cuts |= {edge.reader.index: (reading, edge) for reading, edge in _cuts(own)}
    return _inserted(graph, cuts) if cuts else graph


def _path(graph: Graph, reading: Reading) -> Iterator[_Edge]:
    """Back from the product, through steps that keep each token's vector but for a factor."""
    node, tokens, width = graph.nodes[reading.dot.args[reading.place]], *reading[3:5]
    while source := _source(graph, node):
        earlier, across = axis_before(node, source, tokens), axis_before(node, source, width)
        if not (earlier and across) or across.length != width.length:
            return
        if node.size // tokens.length < source.size // earlier.length:  # it picks keys from more
            return
        yield _Edge(source, earlier, across, node)
        node, tokens, width = source, earlier, across


def _source(graph: Graph, node: Node) -> Node | None:
    """What a step only copies, moves or scales. A file's codes are not yet keys."""
    operands = [graph.nodes[arg] for arg in dict.fromkeys(values_of(node))]
    if Trait.RESTORED in node.traits:
        return None
    if node.op in ("mul", "div") and len(operands) == 2:
        first, second = operands[::-1] if node.op == "mul" and operands[0].constant else operands
        return first if second.constant and second.size == 1 else None
    passes = node.kind is Kind.MOVEMENT or node.role in _PASSING
    return operands[0] if passes and len(operands) == 1 and not operands[0].integer else None


def _unshared(graph: Graph, paths: Mapping[Reading, list[_Edge]]) -> dict[Reading, list[_Edge]]:
    """Each as far as the first step whose result is also read by something else."""
    ways = {(edge.reader.index, edge.source.index) for path in paths.values() for edge in path}
    ways |= {(x.dot.index, x.dot.args[x.place]) for x in paths}
    shared = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        shared.update(x for x in node.args if node.index in shared and node.op != "dot")
        shared.update(x for x in node.args if (node.index, x) not in ways)
    return {x: [e for e in path if e.reader.index not in shared] for x, path in paths.items()}


def _cuts(paths: Mapping[Reading, list[_Edge]]) -> Iterator[tuple[Reading, _Edge]]:
    """On each path, the earliest edge that the cache must come before."""
    readers = defaultdict[Node, set[Node]](set)
    for edge in (edge for path in paths.values() for edge in path):
        readers[edge.source].add(edge.reader)

    def follows_cache(edge: _Edge) -> bool:
        step, forks = edge.reader, len(readers[edge.source]) > 1
        repeats, scales = step.size > edge.source.size, step.op in ("mul", "div")
        return step.role == Role.OPERANDS or repeats or scales or forks

    for reading, path in paths.items():
        if edges := [*filter(follows_cache, path)]:
            yield reading, edges[-1]


def _inserted(graph: Graph, cuts: Mapping[int, tuple[Reading, _Edge]]) -> Graph:
    builder, moved, made = Builder(graph.rows), list[int](), dict[object, int]()
    builder.layers = [*graph.layers]
    for node in graph.nodes:
        args = [moved[arg] for arg in node.args]
        if node.index in cuts:
            reading, edge = cuts[node.index]
            source, key = moved[edge.source.index], (reading.part, *edge[:3])
            if key not in made:
                builder.current = node.layer
                made[key] = _cached(builder.tensor(source), reading, edge).node.index
            args = [made[key] if arg == source else arg for arg in args]
        moved.append(len(builder.nodes))
        builder.nodes.append(replace(node, index=moved[-1], args=(*args,)))
    layers = (replace(x, results=[moved[index] for index in x.results]) for x in graph.layers)
    return graph.renumbered(builder.nodes, layers, dict(enumerate(moved)))


def _cached(x: Tensor, reading: Reading, edge: _Edge) -> Tensor:
    """In x's own layout."""
    inner, outer = sorted((edge.tokens, edge.width))
    between, before = outer.stride // (inner.stride * inner.length), outer.stride * outer.length
    shape = (x.node.size // before, outer.length, between, inner.length, inner.stride)
    order = (0, 2, 4, 3, 1) if edge.tokens < edge.width else (0, 2, 4, 1, 3)
    vectors = x.reshape(*shape).transpose(*order)
    cast = x.builder.cast(vectors, Role.CACHE, axis=-1, part=reading.part, attention=reading.layer)
    return cast.transpose(*_inverse(order)).reshape(*x.shape)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
