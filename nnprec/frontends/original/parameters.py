"""Pairs the parameters and the results of two graphs that were traced from the same code."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.frontends.original.ports import SAME_CONSTANT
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


def dropped_parameters(graph: Graph, original: Graph) -> dict[str, tuple[Node, str]]:
    """Those that only the original uses, by name, each with its module. Zeros are not missed."""
    own, named = _uses(graph), graph.parameters
    return {
        node.attrs["name"]: (node, place[0])
        for place, (node, _) in _uses(original).items()
        if place not in own and node.attrs["name"] not in named and node.value.any()
    }


def rounded_buffers(graph: Graph, original: Graph, parameters: Container[str]) -> set[str]:
    """Those that one model holds in 16 bits, as it may Gemma's scale of the embedding."""
    own, theirs = graph.parameters, original.parameters
    return {
        name
        for name in own.keys() & theirs.keys()
        if name not in parameters and own[name].shape == theirs[name].shape
        for a, b in [(own[name].value, theirs[name].value)]
        if not np.array_equal(a, b) and np.allclose(a, b, rtol=SAME_CONSTANT, atol=0)
    }


def _uses(graph: Graph) -> dict[tuple[str, str, int], tuple[Node, list[int]]]:
    """By the module that uses it, the last part of its name, and its turn among such."""
    stored, nodes = parameters_in(graph), graph.parameters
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
