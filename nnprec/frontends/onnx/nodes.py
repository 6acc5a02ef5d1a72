"""Walks over a file's nodes, those in subgraphs included."""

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
    _, *inside = nested([node])
    own = {name for inner in inside for name in inner.output}
    return [*node.input, *(name for inner in inside for name in inner.input if name not in own)]


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for inner in nested([node]):
        for ports in (inner.input, inner.output):
            ports[:] = [names.get(name, name) for name in ports]


def live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[int], set[str]]:
    """The positions of the nodes that reach the outputs, and the values that are needed."""
    needed, live = set(outputs), []
    for position in reversed(range(len(nodes))):
        if needed.intersection(nodes[position].output):
            needed.update(filter(None, reads(nodes[position])))
            live.append(position)
    return live[::-1], needed
