"""What the graph alone says of each layer's result: whether it needs rounding, and its sign."""

import math
from collections import Counter, defaultdict

import numpy as np

from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import INDEXED, MOVEMENT
from nnprec.precision.fixed import Span, exact_span

_READ = Span(0.5, 1.0)  # any step but 1, which a product would keep


def sources_of(graph: Graph) -> dict[int, set[int]]:
    """The layers whose results each layer reads."""
    sources: dict[int, set[int]] = defaultdict(set)
    for node in graph.nodes:
        for arg in map(graph.nodes.__getitem__, node.args):
            if arg.layer != node.layer and arg.index in graph.layers[arg.layer].results:
                sources[node.layer].add(arg.layer)
    return sources


def exact_layers(graph: Graph) -> set[int]:
    """Those that need no more fraction bits than they read: a ReLU, a reshape, a residual sum."""
    spans: dict[int, Span] = {}
    rounding = set()
    for node in graph.nodes:
        span = Span(math.inf, 0.0) if _is_filler(node) else exact_span(graph, node, spans)
        if node.index in graph.layers[node.layer].results:
            if not span or span.step != _READ.step:
                rounding.add(node.layer)
            span = _READ
        if span:
            spans[node.index] = span
    return sources_of(graph).keys() - rounding


def moving_layers(graph: Graph) -> set[int]:
    return _made_of(graph)


def products(graph: Graph) -> set[int]:
    """The layers that are one product with weights, and perhaps a bias."""
    weights = stored_in(graph, Role.WEIGHTS)
    return {layer for layer in _made_of(graph, "dot", "add") if len(weights[layer]) == 1}


def separate_biases(graph: Graph) -> dict[int, list[int]]:
    """For each layer that only adds a product's bias, as TensorFlow's BiasAdd does: that product's
    layer, and then any that only move its result there.
    """
    sources, biases = sources_of(graph), stored_in(graph, Role.PARAMETER)
    readers = Counter(source for read in sources.values() for source in read)
    readers.update(graph.nodes[index].layer for index in graph.outputs.values())
    moving, bare = moving_layers(graph), {x for x in products(graph) if not biases[x]}
    found = {}
    for layer in _made_of(graph, "add") - moving:
        if len(biases[layer]) != 1:
            continue
        chain = [layer]
        while len(read := sources[chain[0]]) == 1 and readers[min(read)] == 1:
            chain.insert(0, min(read))
            if chain[0] not in moving:
                break
        if chain[0] in bare:
            found[layer] = chain[:-1]
    return found


def never_negative(graph: Graph) -> set[int]:
    """The nodes of which no input could make a value negative."""
    found: set[int] = set()
    for node in graph.nodes:
        known = [arg in found for arg in _values(node)]
        keeping = node.op in ("cast", "max", "add", "sum", *MOVEMENT) and all(known)
        rectified = node.op == "maximum" and any(known)
        zero = _is_filler(node) and np.all(node.value >= 0)
        if keeping or rectified or zero or Trait.PROBABILITY in node.traits:
            found.add(node.index)
    return found


def padded_for_pools(graph: Graph) -> set[int]:
    """The values that are padded with -inf, as a max-pool's input is, and those moved into them."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        parts = (origin(graph, arg) for arg in node.args)
        pads = node.op == "concat" and any(_is_filler(x) and x.value == -math.inf for x in parts)
        if pads or (node.index in found and node.op in ("cast", *MOVEMENT)):
            found.update(_values(node))
    return found


def stored_in(graph: Graph, role: Role) -> dict[int, list[Node]]:
    """Each layer's casts of that role."""
    found: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.role == role and not node.integer:
            found[node.layer].append(node)
    return found


def _made_of(graph: Graph, *ops: str) -> set[int]:
    """The layers that compute nothing else."""
    allowed = {*ops, "cast", "constant", *MOVEMENT}
    others = {node.layer for node in graph.nodes if node.op not in allowed and not node.integer}
    return set(range(len(graph.layers))) - others


def _values(node: Node) -> tuple[int, ...]:
    return node.args[: 1 if node.op in INDEXED else None]


def _is_filler(node: Node) -> bool:
    """A ReLU's 0, or padding."""
    if node.op != "constant" or node.is_parameter or node.size != 1:
        return False
    return bool(np.all((node.value == 0) | (node.value == -math.inf)))
