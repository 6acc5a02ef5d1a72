"""Which matrix products have weights, and which of those are heads, routers or adapters."""

from collections.abc import Container, Mapping
from itertools import islice
from typing import Literal
from weakref import WeakKeyDictionary

from nnprec.graph.adapters import adapter_products
from nnprec.graph.flow import downstream, origin, since_products
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.graph.passes import Names, parameters_in, parts_of_gradients, trained
from nnprec.graph.routers import router_products

Spared = Literal["head", "router", "adapter"]
_SPARED = WeakKeyDictionary[Graph, Mapping[Spared, list[Node]]]()


def operand_casts(graph: Graph, dot: Node) -> list[Node]:
    """Whole numbers, such as a mask, have none."""
    return [x for arg in dot.args[:2] if (x := origin(graph, arg)).op == "cast"]


def weighted_products(graph: Graph) -> dict[int, Names]:
    """With the parameters that their weights are made from.

    In a training step each has two more: for its input's gradient, and for that of its weights.
    """
    stored, found = parameters_in(graph), dict[int, Names]()
    dots = [node for node in graph.nodes if node.op == "dot"]
    for dot in dots:
        weights = [x for x in operand_casts(graph, dot) if x.role == Role.WEIGHTS]
        if weights and not _counts_positions(graph, dot):
            found[dot.index] = Names().union(*(stored.get(x.index, ()) for x in weights))
    if trained(graph):
        multiplied, parts = Names().union(*found.values()), parts_of_gradients(graph)
        found |= {x.index: names for x in dots if (names := multiplied & {*parts.get(x.index, ())})}
    return found


def weightless_products(graph: Graph) -> set[int]:
    """Those such as attention's, with their operands' casts."""
    products, weighted, others = weighted_products(graph), set[int](), set[int]()
    for node in graph.nodes:
        if node.op == "dot":
            kind = weighted if node.index in products else others
            kind.update((node.index, *(x.index for x in operand_casts(graph, node))))
    return others - weighted


def _counts_positions(graph: Graph, dot: Node) -> bool:
    """Rotary embeddings write frequencies times whole numbers as a product of one term."""
    if graph.nodes[dot.args[0]].shape[-1] != 1:
        return False
    for arg in dot.args[:2]:
        node = origin(graph, arg)
        while node.op == "cast":
            node = origin(graph, node.args[0])
        if node.integer or (node.args and all(graph.nodes[x].integer for x in node.args)):
            return True
    return False


def vocabularies(graph: Graph) -> set[int]:
    """The rows of the largest table that is looked up, and of those that the first integer input
    leads to. Tables of positions or of token types are neither."""
    first = next((i for i in graph.inputs.values() if graph.nodes[i].integer), None)
    if first is None:
        return set()
    follows = downstream(graph.nodes, [first], lambda node: node.integer)
    rows, led = set[int](), set[int]()
    for node in graph.nodes:
        if node.op == "take" and not node.integer:
            table = graph.nodes[node.args[0]]
            if table.constant or "name" in origin(graph, table.index).attrs:  # or being trained
                rows.add(table.shape[-2])
                if node.args[1] in follows:
                    led.add(table.shape[-2])
    return led | {max(rows)} if rows else set()


def heads(graph: Graph) -> list[Node]:
    """The products that give an output a score for each token of a vocabulary."""
    return spared_products(graph)["head"] if vocabularies(graph) else []


def _heads(graph: Graph, adapters: Container[int]) -> list[Node]:
    """A classifier may chance to have as many classes as a table has rows. But it has fewer of
    them than features, and one row of scores for a sample.
    """
    sizes, found = vocabularies(graph), {}
    if not sizes:
        return []
    for output in _scores(graph):
        if (dot := _only_product(graph, output, adapters)) and dot.shape[-1] in sizes:
            weights = graph.nodes[dot.args[1]]
            many = dot.shape[-1] > weights.shape[-2] or dot.size > dot.shape[-1] * _samples(graph)
            if many and origin(graph, weights.index).role == Role.WEIGHTS:
                found[dot.index] = dot
    return [*found.values()]


def head_layers(graph: Graph) -> set[int]:
    return _layers_of(graph, heads(graph))


def spared_products(graph: Graph) -> Mapping[Spared, list[Node]]:
    """Those with weights that serving leaves wide. A search asks again for each of its runs."""
    if graph not in _SPARED:
        adapters = adapter_products(graph)
        routers = router_products(graph, weighted_products(graph).keys() - adapters)
        _SPARED[graph] = {
            "head": _heads(graph, adapters),
            "router": [graph.nodes[index] for index in sorted(routers)],
            "adapter": [graph.nodes[index] for index in sorted(adapters)],
        }
    return _SPARED[graph]


def spared_layers(graph: Graph) -> set[int]:
    return _layers_of(graph, [dot for dots in spared_products(graph).values() for dot in dots])


def _layers_of(graph: Graph, dots: list[Node]) -> set[int]:
    """In a training step, with those of their backward products."""
    if dots and trained(graph):
        products = weighted_products(graph)
        own = {products[dot.index] for dot in dots} - {Names()}
        dots = [*dots, *(graph.nodes[index] for index, names in products.items() if names in own)]
    return {dot.layer for dot in dots}


def _scores(graph: Graph) -> list[int]:
    """The outputs. A step's loss may have several terms, so each softmax in it counts too."""
    gradients = trained(graph)
    wholes = (index for index in graph.outputs.values() if index not in gradients)
    outputs = [tile for index in wholes for tile in graph.nodes[index].tiles or [index]]
    in_loss = (node for loss in outputs if gradients for node in since_products(graph, loss))
    return outputs + [node.index for node in in_loss if node.op == "exp"]


def _samples(graph: Graph) -> int:
    """In one evaluation. That of a training step is a batch."""
    shape = graph.nodes[next(iter(graph.inputs.values()))].shape
    return shape[0] if shape and trained(graph) else graph.rows


def _only_product(graph: Graph, output: int, adapters: Container[int]) -> Node | None:
    """That which the output is made from, with no residual path around it."""
    dots = (x for x in since_products(graph, output) if x.op == "dot" and x.index not in adapters)
    products = [*islice(dots, 2)]
    return products[0] if len(products) == 1 else None


def weighted_layers(graph: Graph) -> set[int]:
    """Those with a product that has weights."""
    return {node.layer for node in graph.nodes if node.role == Role.WEIGHTS}
