"""Finds which of a converted model's results are which of its original's.

Converters rename, fuse, fold and split layers, and give a tensor's name to another. So results are
matched by their values on a few samples, and names only settle what values cannot.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.frontends.original.kinship import require_kinship
from nnprec.frontends.original.outputs import paired_outputs
from nnprec.frontends.original.ports import sample_size
from nnprec.frontends.original.sketches import distances, is_alike, sketches
from nnprec.graph.nodes import Graph, Trait
from nnprec.graph.products import weighted_layers
from nnprec.numerics.arrays import Array
from nnprec.reference.original import original_feed

_MOST_EVALUATIONS = 256
_TIED = 1 + 1e-9

Twins = dict[int, int]  # the original's node, for a node of the converted graph


def match(model: Model) -> Twins:
    """Every output that varies has a twin."""
    graph, original = model.graph, model.graph.original
    assert original
    own, theirs = _sketches(model)
    twins = _by_values(graph, original, own, theirs)
    outputs = paired_outputs(graph, original)
    # A name must serve for a layer that has lost its effect, and so only repeats an earlier twin,
    # and for one whose weights are ruined. An optimiser may give other layers another layout.
    firsts = {*{twin: index for index, twin in sorted(twins.items(), reverse=True)}.values()}
    named = {i: j for i, j in _by_names(graph, original).items() if i not in firsts}
    if all(is_alike(own[i], theirs[j]) for i, j in outputs.items() if i in own and j in theirs):
        weighted = weighted_layers(graph)
        sure = {i: j for i, j in named.items() if i in twins or graph.nodes[i].layer in weighted}
        return twins | sure | outputs
    require_kinship(graph, original, twins)
    return twins | named | outputs  # since values cannot show where the two part


def _sketches(model: Model) -> tuple[dict[int, Array], dict[int, Array]]:
    """Of both models' results, on samples that are spread over the data."""
    graph = model.graph
    program = Program(graph)
    original = program.original
    assert original
    most = min(_MOST_EVALUATIONS, model.evaluations)
    count = affordable(Allowance.MATCHING, program.work, most, 1)
    spread = (model.evaluations * i // count for i in range(count))
    feeds = [model.feed(range(i, i + 1)) for i in spread]
    feed = {index: np.concatenate([each[index] for each in feeds]) for index in feeds[0]}
    samples = count * graph.rows
    own = sketches(program, feed, _results(graph), samples)
    theirs = sketches(original, original_feed(graph, feed), _results(original.graph), samples)
    return own, theirs


def _results(graph: Graph) -> set[int]:
    nodes = (graph.nodes[index] for layer in graph.layers for index in layer.results)
    return {node.index for node in nodes if node.size and not node.constant}


def _by_size(graph: Graph, nodes: Iterable[int]) -> Mapping[float, list[int]]:
    groups = defaultdict(list)
    for index in sorted(nodes):
        groups[sample_size(graph, index)].append(index)
    return groups


def _by_values(
    graph: Graph, original: Graph, own: Mapping[int, Array], theirs: Mapping[int, Array]
) -> Twins:
    """Each must be the other's nearest, so a product that still lacks its bias has no twin.

    A value that is restored from codes is a copy, which clipping may have taken further away.
    """
    twins: Twins = {}
    candidates = _by_size(original, theirs)
    for size, nodes in _by_size(graph, own).items():
        if not (others := candidates.get(size)):
            continue
        apart = distances(np.array([own[i] for i in nodes]), np.array([theirs[j] for j in others]))
        least, last = apart.min(0) * _TIED, None
        for index, row in zip(nodes, apart, strict=True):
            nearest = np.flatnonzero(row <= row.min() * _TIED)
            mutual = row[nearest[0]] <= least[nearest[0]]
            restored = Trait.RESTORED in graph.traits_of_result(index)
            if mutual or restored:
                twin = _among_equals(graph, original, index, [others[j] for j in nearest], last)
                ends = (own[index].min(), own[index].max()) if restored else (None, np.inf)
                if is_alike(own[index], np.clip(theirs[twin], *ends)):
                    twins[index] = last = twin
    return {index: twin for index, twin in twins.items() if graph.nodes[index].layer}


def _among_equals(
    graph: Graph, original: Graph, index: int, equals: Sequence[int], last: int | None
) -> int:
    """Results may be equal on these samples only, as before and after a mask that hides nothing."""
    own = graph.layers[graph.nodes[index].layer]

    def rank(twin: int) -> tuple[bool, ...]:
        layer = original.layers[original.nodes[twin].layer]
        later = last is None or twin >= last
        return layer.name == own.name, later, layer.type.lower() == own.type.lower()

    return max(equals, key=rank)


def _by_names(graph: Graph, original: Graph) -> Twins:
    layers = {layer.name: layer.results for layer in original.layers}
    own, theirs = _results(graph), _results(original)
    return {
        index: twin
        for layer in graph.layers[1:]
        for index, twin in zip(layer.results, layers.get(layer.name, ()), strict=False)
        if index in own
        and twin in theirs
        and sample_size(graph, index) == sample_size(original, twin)
    }
