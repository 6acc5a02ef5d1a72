"""Finds attention by its form: a product, an exponential, and a product that sums over its keys.

So it does not matter which operator, or whose code, the steps came from.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from nnprec.graph.axes import Axis, axis_before
from nnprec.graph.flow import values_of
from nnprec.graph.nodes import Graph, Node, Trait

Part = Literal["keys", "values"]
_SUMMED, _FREE = (-1, -2), (-2, -1)  # the axes of a product's first and second operand


class Reading(NamedTuple):
    """A product's operand that holds keys or values."""

    part: Part
    dot: Node
    place: int
    tokens: Axis
    width: Axis  # of a head
    layer: int  # of the attention, which is that of its scores


def attention_readings(graph: Graph) -> list[Reading]:
    """One attention may have several products of each kind, as when it is worked in tiles."""
    found: dict[tuple[int, int], Reading] = {}
    for dot in (node for node in graph.nodes if node.op == "dot" and node.size):
        operands = [graph.nodes[arg] for arg in dot.args[:2]]
        if not all(map(_varies, operands)):
            continue
        for place, (weights, values) in ((1, operands), (0, operands[::-1])):
            tokens, width = (Axis.of(values.shape, axes[place]) for axes in (_SUMMED, _FREE))
            for keys in _keys_behind(graph, weights, Axis.of(weights.shape, _SUMMED[1 - place])):
                own = Reading("values", dot, place, tokens, width, keys.layer)
                for each in (keys, own):
                    found.setdefault((each.dot.index, each.place), each)
    return [*found.values()]


def _varies(node: Node) -> bool:
    return bool(node.size) and not (node.constant or node.integer)


def _keys_behind(graph: Graph, weights: Node, tokens: Axis) -> Iterator[Reading]:
    """Goes back value by value. A softmax's sum and its maximum lose the axis, and so end there."""
    todo, seen = [(weights, tokens, False)], set[tuple[Node, Axis, bool]]()
    while todo:
        node, tokens, raised = state = todo.pop()
        if state in seen:
            continue
        seen.add(state)
        if node.op == "dot" and raised:
            yield from _keys_of(graph, node, tokens)
        raised = raised or node.op == "exp" or Trait.PROBABILITY in node.traits
        for source in filter(_varies, map(graph.nodes.__getitem__, values_of(node))):
            if axis := axis_before(node, source, tokens):
                todo.append((source, axis, raised))


def _keys_of(graph: Graph, scores: Node, tokens: Axis) -> Iterator[Reading]:
    """The operand that brings the axis of the tokens, unless it is a parameter."""
    if (position := tokens.within(scores.shape)) not in _FREE:
        return
    place = _FREE.index(position)
    keys = graph.nodes[scores.args[place]]
    if _varies(keys):
        now, then = (Axis.of(node.shape, _FREE[place]).stride for node in (scores, keys))
        tokens = Axis(tokens.stride // now * then, tokens.length)
        width = Axis.of(keys.shape, _SUMMED[place])
        yield Reading("keys", scores, place, tokens, width, scores.layer)
