"""Pairs the parameters and the results of two graphs that were traced from the same code."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from nnprec.graph.nodes import VIEW, Graph, Node
from nnprec.graph.passes import parameters_in

_PASSING = "to", VIEW  # layers that come and go with the dtype, and compute nothing


@dataclass(frozen=True)
class Pair:
    """One use of a parameter. A tied table has two, and the other model's may not be tied."""

    own: Node
    original: Node
    layers: Sequence[int]  # of the converted graph, in which it meets the samples
    original_layers: Sequence[int]

    @property
    def name(self) -> str:
        return str(self.own.attrs["name"])


def paired_parameters(graph: Graph, original: Graph, wanted: Container[str]) -> list[Pair] | None:
    """In the order of their use. None unless each that is wanted has a partner of its shape."""
    theirs, pairs = _uses(original), []
    for place, (node, layers) in _uses(graph).items():
        if node.attrs["name"] in wanted:
            if place not in theirs or theirs[place][0].shape != node.shape:
                return None
            pairs.append(Pair(node, theirs[place][0], layers, theirs[place][1]))
    return pairs


def _uses(graph: Graph) -> dict[tuple[str, str, int], tuple[Node, list[int]]]:
    """By the module that uses it, the last part of its name, and its turn among such."""
    stored = parameters_in(graph)
    nodes = {node.attrs["name"]: node for node in graph.nodes if node.is_parameter}
    found = defaultdict[tuple[str, str], dict[str, dict[int, None]]](dict)
    for node in graph.nodes:
        if node.index not in stored:
            for name in sorted(x for arg in node.args for x in stored.get(arg, ())):
                place = graph.layers[node.layer].module, name.rpartition(".")[2]
                found[place].setdefault(name, {})[node.layer] = None
    return {
        (*place, turn): (nodes[name], [*layers])
        for place, names in found.items()
        for turn, (name, layers) in enumerate(names.items())
    }


def twins_by_module(graph: Graph, original: Graph) -> dict[int, int]:
    """In each module that takes the same steps in both. Values would mislead: a ruined layer
    resembles none of the original's, and one with another's weights resembles that other.
    """
    theirs, twins = _results_by_module(original), dict[int, int]()
    for module, own in _results_by_module(graph).items():
        if _steps(graph, own) == _steps(original, others := theirs.get(module, [])):
            twins |= {x.index: twin.index for x, twin in zip(own, others, strict=True)}
    return twins


def _results_by_module(graph: Graph) -> Mapping[str, list[Node]]:
    found = defaultdict[str, list[Node]](list)
    for layer in graph.layers[1:]:
        if layer.type not in _PASSING:
            nodes = (graph.nodes[index] for index in layer.results)
            found[layer.module] += [node for node in nodes if node.size and not node.constant]
    return found


def _steps(graph: Graph, results: Sequence[Node]) -> list[tuple[str, float]]:
    return [(graph.layers[node.layer].type, node.size / graph.rows) for node in results]
