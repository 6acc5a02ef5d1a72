"""Finds which of a converted model's results are which of its original's.

Converters rename, fuse, fold and split layers, and give a tensor's name to another. So results are
matched by their values on a few samples, and names only settle what values cannot. A result's
*sketch* is a few of its values. A bad conversion is measured, but another model is refused.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.frontends.original.ports import constant_values, paired_outputs, sample_size, unrelated
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.products import weighted_layers
from nnprec.numerics.arrays import Array
from nnprec.numerics.jit import statistic
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import original_feed

_MOST_EVALUATIONS = 256  # that are sketched
_TIED = 1 + 1e-9  # the ratio of two distances that only float64's rounding parts
_VALUES = 1024  # in the sketch of a result
_LARGEST = 1e300  # stands for an infinity
_FIRST_WEIGHTS = 4  # the tensors of each model that are compared, if no results are alike

Twins = dict[int, int]  # the original's node, for a node of the converted graph


def match(model: Model) -> Twins:
    """Every output that varies has a twin."""
    graph, original = model.graph, model.graph.original
    assert original
    own, theirs = _both_sketches(model)
    twins = _by_values(graph, original, own, theirs)
    outputs = paired_outputs(graph, original)
    # A name must serve for a layer that has lost its effect, and so only repeats an earlier twin,
    # and for one whose weights are ruined. An optimiser may give other layers another layout.
    firsts = {*{twin: index for index, twin in sorted(twins.items(), reverse=True)}.values()}
    named = {i: j for i, j in _by_names(graph, original).items() if i not in firsts}
    if all(_is_alike(own[i], theirs[j]) for i, j in outputs.items() if i in own and j in theirs):
        weighted = weighted_layers(graph)
        sure = {i: j for i, j in named.items() if i in twins or graph.nodes[i].layer in weighted}
        return twins | sure | outputs
    _require_kinship(graph, original, twins)
    return twins | named | outputs  # since values cannot show where the two part


def _both_sketches(model: Model) -> tuple[dict[int, Array], dict[int, Array]]:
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
    own = _sketches(program, feed, _results(graph), samples)
    theirs = _sketches(original, original_feed(graph, feed), _results(original.graph), samples)
    return own, theirs


def output_sketch(model: Model) -> Array:
    """Of all the outputs, on the first evaluation."""
    graph = model.graph
    outputs = _results(graph) & {*graph.outputs.values()}
    found = _sketches(Program(graph), model.feed(range(1)), outputs, graph.rows)
    return np.concatenate([*found.values()])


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
        apart = _distances(np.array([own[i] for i in nodes]), np.array([theirs[j] for j in others]))
        least, last = apart.min(0) * _TIED, None
        for index, row in zip(nodes, apart, strict=True):
            nearest = np.flatnonzero(row <= row.min() * _TIED)
            mutual = row[nearest[0]] <= least[nearest[0]]
            restored = Trait.RESTORED in graph.traits_of_result(index)
            if mutual or restored:
                twin = _among_equals(graph, original, index, [others[j] for j in nearest], last)
                ends = (own[index].min(), own[index].max()) if restored else (None, np.inf)
                if _is_alike(own[index], np.clip(theirs[twin], *ends)):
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


def _sketches(
    program: Program, feed: Mapping[int, Array], nodes: Collection[int], samples: int
) -> dict[int, Array]:
    """With nothing rounded. Results of one size give their values at the same places."""
    found: dict[int, Array] = {}

    def step(node: Node, args: list[Array]) -> Array:
        value = FLOAT64.step(node, args)
        if node.index in nodes:
            some = value.flat[_places(node.size * samples // program.graph.rows)]
            found[node.index] = np.clip(np.nan_to_num(some), -_LARGEST, _LARGEST)
        return value

    given = {index: FLOAT64.lift(x) for index, x in feed.items()}
    evaluate(program.live, step, given, (), ReferenceRunner(program, FLOAT64).constants)
    return found


@cache
def _places(size: int) -> Array:
    return np.random.default_rng(size).choice(size, min(size, _VALUES), replace=False)


def _distances(rows: Array, others: Array) -> Array:
    """Between each row and each other: the mean of |a - b| / (|a| + |b|).

    Each value counts alike, so neither a mask nor a few large values hide the rest.
    """
    found = np.empty((len(rows), len(others)))
    _distances_into(found, rows, others)
    return np.asarray(found / rows.shape[1])


def _is_alike(sketch: Array, other: Array) -> bool:
    """At most half as far apart as they are by chance, with the values in another order."""
    own, by_chance = _distances(sketch[None], np.array([other, np.roll(other, 1)]))[0]
    return bool(own <= by_chance / 2 and (by_chance > 0 or sketch.any()))


@statistic
def _distances_into(out: Array, rows: Array, others: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(others)):
            total = 0.0
            for k in range(rows.shape[1]):
                a, b = rows[i, k], others[j, k]
                total += abs(a - b) / (abs(a) + abs(b) + 5e-324)
            out[i, j] = total


def _require_kinship(graph: Graph, original: Graph, twins: Collection[int]) -> None:
    """Some result that depends on weights is alike in both, or some of the first weights are."""
    if any(node.role == Role.WEIGHTS for node in graph.ancestors(twins)):
        return
    first = [*islice(_weights(graph), _FIRST_WEIGHTS)]
    for node in first:
        others = (x for x in _weights(original) if x.size == node.size > 1)
        own = constant_values(graph, node.index)
        theirs = (constant_values(original, x.index) for x in islice(others, _FIRST_WEIGHTS))
        if any(_correlate(own, values) for values in theirs):
            return
    where = f"from '{graph.layers[first[0].layer].name}' on, " if first else ""
    raise unrelated(f"{where}no result resembles one of the original's, and no weights do")


def _weights(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.role == Role.WEIGHTS)


@np.errstate(all="ignore")
def _correlate(a: Array, b: Array) -> bool:
    """Codes have another scale than weights. n values correlate by about 1 / sqrt(n) by chance."""
    return bool(np.corrcoef(a, b)[0, 1] > min(0.5 + 3 / math.sqrt(len(a)), 0.99))
