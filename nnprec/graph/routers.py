"""Finds a mixture's routers by their form.

A router is a product with weights whose results compete, in a softmax or for the largest, and then
weigh whole vectors that other weights make, or are about to multiply.
"""

from collections.abc import Container, Iterator
from heapq import heappop, heappush

from nnprec.graph.axes import Axis, axis_before
from nnprec.graph.flow import origin, readers_of, since_products, values_of
from nnprec.graph.nodes import Graph, Node, Role

_Readers = dict[int, list[Node]]
_CONTESTS = ("max", "sum")  # a softmax has both, and a rank is a sum of comparisons


def router_products(graph: Graph, weighted: Container[int]) -> set[int]:
    """Of the `weighted` ones, which leave out adapters. A shared expert's gate counts too."""
    if not (competing := [x for x in _competing(graph) if x.index in weighted]):
        return set()
    readers = readers_of(graph.nodes)
    routers = [x for x in competing if _weighs_experts(graph, x, readers, weighted)]
    inputs = (_copied(graph, router.args[0]) for router in routers)
    gates = (x for each in inputs for x in _multiplying(each, readers) if x.shape[-1] == 1)
    return {x.index for x in (*routers, *gates) if x.index in weighted}


def _competing(graph: Graph) -> Iterator[Node]:
    """The products whose results a maximum, a softmax's sum or a count of ranks takes all of."""
    todo, seen = [], set[tuple[Node, Axis, bool]]()
    for node in (x for x in graph.nodes if x.op in _CONTESTS and not x.constant):
        terms = graph.nodes[node.args[0]]
        todo.append((terms, Axis.of(terms.shape, -1), node.op == "max" or node.integer))
    while todo:
        node, axis, competes = state = todo.pop()
        if state in seen or node.constant or axis.length < 2 or node.op == "abs":
            continue
        seen.add(state)
        if node.op == "dot" and competes:
            place = 1 if origin(graph, node.args[1]).role == Role.WEIGHTS else 0
            if axis == Axis.of(node.shape, place - 2):
                yield node
        for source in map(graph.nodes.__getitem__, values_of(node)):
            if earlier := axis_before(node, source, axis):
                todo.append((source, earlier, competes or node.op == "exp"))


def _weighs_experts(graph: Graph, dot: Node, readers: _Readers, weighted: Container[int]) -> bool:
    """Follows its results in order, until they meet what a product beside it has made.

    They must have competed by then. A channel gate weighs first, and a maximum may come later.
    """
    earlier = {node.index for node in graph.ancestors([dot.index])}

    def comes_from_expert(node: Node) -> bool:
        products = (x for x in since_products(graph, node.index) if x.index in weighted)
        return any(x.index not in earlier for x in products)

    scores, todo = {dot.index}, [reader.index for reader in readers[dot.index]]
    contested = set[int]()
    while todo:
        node = graph.nodes[heappop(todo)]
        has_competed = node.op in _CONTESTS or not contested.isdisjoint(node.args)
        others = [graph.nodes[x] for x in node.args if x not in scores]
        others = [x for x in others if not (x.constant or x.integer)]
        from_experts = any(map(comes_from_expert, others))
        if has_competed and node.op == "dot" and from_experts:
            return True
        if has_competed and node.op == "mul" and others and _is_spread(graph, node, scores):
            fed = any(x.index in weighted for x in _multiplying(node, readers))
            if from_experts or fed:
                return True
        if not (node.index in scores or node.op == "dot" or from_experts):
            scores.add(node.index)
            if has_competed:
                contested.add(node.index)
            for reader in readers[node.index]:
                heappush(todo, reader.index)
    return False


def _is_spread(graph: Graph, mul: Node, scores: Container[int]) -> bool:
    """Whether one score multiplies many values."""
    own = (graph.nodes[arg] for arg in mul.args if arg in scores)
    return any(min(x.size, _copied(graph, x.index).size) < mul.size for x in own)


def _copied(graph: Graph, index: int) -> Node:
    """The step that made a value, which has only been stored and moved since."""
    *_, last = graph.lineage(index, lambda node: node.primitive.copies)
    return last


def _multiplying(node: Node, readers: _Readers) -> Iterator[Node]:
    """The products that take a copy of this value."""
    for reader in readers[node.index]:
        if reader.op == "dot":
            yield reader
        elif reader.primitive.copies:
            yield from _multiplying(reader, readers)
