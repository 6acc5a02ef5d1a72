"""Which matrix products have weights, and which of those is a language model's head."""

from nnprec.graph.flow import downstream, origin
from nnprec.graph.nodes import Graph, Node, Role


def weightless_products(graph: Graph) -> set[int]:
    """Those such as attention's, with their operands' casts.

    In a backward pass, a product belongs with the forward one whose operand it uses again.
    """
    weighted: set[int] = set()
    others: set[int] = set()
    for node in graph.nodes:
        if node.op == "dot":
            operands = [origin(graph, arg) for arg in node.args[:2]]
            found = any(x.role == Role.WEIGHTS or x.index in weighted for x in operands)
            kind = weighted if found and not _counts_positions(graph, node) else others
            kind.update((node.index, *(x.index for x in operands if x.op == "cast")))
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
    """The products that give an output a score for each token of a vocabulary.

    A classifier may chance to have as many classes as a table has rows. But it has fewer of them
    than features, and one row of scores for a sample.
    """
    sizes, found = vocabularies(graph), {}
    if not sizes:
        return []
    for output in graph.outputs.values():
        if (dot := _only_product(graph, output)) and dot.shape[-1] in sizes:
            weights = graph.nodes[dot.args[1]]
            many = dot.shape[-1] > weights.shape[-2] or dot.size > dot.shape[-1] * graph.rows
            if many and origin(graph, weights.index).role == Role.WEIGHTS:
                found[dot.index] = dot
    return [*found.values()]


def _only_product(graph: Graph, output: int) -> Node | None:
    """That which the output is made from, with no residual path around it."""
    seen, todo, products = {output}, [output], list[Node]()
    while todo and len(products) < 2:
        node = graph.nodes[todo.pop()]
        if node.op == "dot":
            products.append(node)
        else:
            todo += [arg for arg in node.args if arg not in seen]
            seen.update(node.args)
    return products[0] if len(products) == 1 else None


def weighted_layers(graph: Graph) -> set[int]:
    """Those with a product that has weights."""
    return {node.layer for node in graph.nodes if node.role == Role.WEIGHTS}
