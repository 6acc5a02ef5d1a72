"""Walks over a file's nodes, those in subgraphs included."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import NodeProto


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested(attribute.g.node)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and then what its subgraphs take from outside."""
    captured: list[str] = []
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {"", *(value.name for value in (*graph.input, *graph.initializer))}
        for inner in graph.node:
            captured += [name for name in reads(inner) if name not in own]
            own.update(inner.output)
        captured += [value.name for value in graph.output if value.name not in own]
    return [*node.input, *dict.fromkeys(captured)]


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for inner in nested([node]):
        for ports in (inner.input, inner.output):
            ports[:] = [names.get(name, name) for name in ports]


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """As they are, if that will do. ONNX Runtime's float16 converter adds its casts at the end."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    if all(max(before, default=-1) < position for position, before in enumerate(needs)):
        return list(nodes)
    users = defaultdict(list)
    for position, before in enumerate(needs):
        for other in before:
            users[other].append(position)
    ready, order = [position for position, before in enumerate(needs) if not before], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for user in users[done]:
            needs[user].remove(done)
            if not needs[user]:
                heapq.heappush(ready, user)
    # Nodes in a cycle come last, where the reader names the value that they lack.
    return [nodes[i] for i in (*order, *(i for i, before in enumerate(needs) if before))]


def live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[int], set[str]]:
    """The positions of the nodes that reach the outputs, and the values that are needed."""
    needed, live = set(outputs), []
    for position in reversed(range(len(nodes))):
        if needed.intersection(nodes[position].output):
            needed.update(filter(None, reads(nodes[position])))
            live.append(position)
    return live[::-1], needed
