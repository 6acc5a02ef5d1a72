"""Finds low-rank adapters by their form: x W + (x A) B, where x A is narrower than both ends."""

from collections.abc import Iterator

from nnprec.graph.flow import origin, values_of
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.graph.passes import parameters_in

_DEPTH = 6  # of nested sums: enough for a bias and several adapters on one layer


def adapter_products(graph: Graph) -> set[int]:
    """Both of each adapter's. That of an embedding has one, after a lookup of its own."""
    forms = _Forms(graph)
    found: set[int] = set()
    for node in graph.nodes:
        if node.op == "add":
            terms = [*forms.terms(node)]
            for up in (x for x in terms if x.op == "dot"):
                found.update(*(forms.adapter(up, base) for base in terms if base is not up))
    return found


class _Forms:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._steady = graph, parameters_in(graph)

    def adapter(self, up: Node, base: Node) -> set[int]:
        """Its products, if `up` is the second of an adapter on `base`."""
        rank = self._graph.nodes[up.args[0]].shape[-1]
        if up.index in self._steady:  # it is added to the weights themselves
            factors = (self._unscaled(self._graph.nodes[arg]) for arg in up.args[:2])
            stored = not any(x.args for x in factors)  # unlike a layer's, on learnt queries
            is_update = stored and base.index in self._steady and base.size == up.size
            return {up.index} if is_update and rank < min(up.shape[-2:]) else set()
        down = self._input(up)
        if down is None or (shared := self._input(down)) is None or shared is not self._input(base):
            return set()
        narrow = base.size == up.size > down.size
        if down.op == base.op == "dot":
            narrow &= rank < self._graph.nodes[base.args[0]].shape[-1]
        return {x.index for x in (down, up) if x.op == "dot"} if narrow else set()

    def terms(self, add: Node) -> Iterator[Node]:
        """Of the sum, and of the sums in it."""
        terms = [add]
        for _ in range(_DEPTH):
            sums = (x for x in terms if x.op == "add")
            terms = [self._unscaled(self._graph.nodes[arg]) for x in sums for arg in x.args]
            yield from (x for x in terms if x.op != "add")

    def _input(self, node: Node) -> Node | None:
        """What a product with weights multiplies, or what a lookup in a table goes by."""
        if self._is_lookup(node):
            return self._unscaled(self._graph.nodes[node.args[1]])
        roles = [origin(self._graph, arg).role for arg in node.args[:2] if node.op == "dot"]
        if Role.WEIGHTS not in roles:
            return None
        return self._unscaled(self._graph.nodes[node.args[1 - roles.index(Role.WEIGHTS)]])

    def _is_lookup(self, node: Node) -> bool:
        return node.op == "take" and node.args[0] in self._steady

    def _unscaled(self, node: Node) -> Node:
        """The step that made a value, before it was moved, scaled or given a bias."""
        while node.primitive.copies or node.op in ("mul", "div", "add"):
            operands = [self._graph.nodes[arg] for arg in values_of(node)]
            if node.index in self._steady:
                varying = [x for x in operands if x.size > 1]
            else:
                varying = [x for x in operands if x.index not in self._steady]
            if len(varying) != 1 or self._is_lookup(node):
                break
            node = varying[0]
        return node
