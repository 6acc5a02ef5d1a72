"""The words whose lengths a plan chooses, and the format that a length gives each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.fixed_formats import is_bounded
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.formats import Format, fixed_point
from nnprec.questions.plan.fixed.request import WordRequest
from nnprec.questions.plan.fixed.structure import (
    exact_layers,
    never_negative,
    padded_for_pools,
    sources_of,
    stored_in,
)
from nnprec.reference.model import ReferenceModel

Word = tuple[int, str]  # a layer, and its key: `storage` or `weights`

_IN_STORAGE = (Role.INPUT, Role.PARAMETER, Role.RESULT)


@dataclass(frozen=True)
class Range:
    """The magnitudes that a word must hold."""

    reach: float
    signed: bool = True
    bounded: bool = False  # no value passes 1, and 1 itself may saturate by a last place
    divisor: float = math.inf  # the least that is divided by, which must not round to 0

    def reaches(self, format: Format) -> bool:
        return format.largest >= self.reach or (
            self.bounded and format.largest + format.smallest >= 1
        )

    def fits(self, format: Format) -> bool:
        return self.reaches(format) and format.smallest <= self.divisor

    def format(self, bits: int) -> Format:
        """With the most fraction bits. If the word is too short it has none, and does not fit."""
        formats = (fixed_point(i, bits - i, signed=self.signed) for i in range(self.signed, bits))
        return next(filter(self.reaches, formats), fixed_point(bits, 0, signed=self.signed))

    def keeping(self, fraction_bits: int, lengths: Sequence[int]) -> Format:
        """The shortest that has so many fraction bits, or else the longest."""
        formats = (self.format(bits) for bits in lengths if bits >= fraction_bits)
        enough = (x for x in formats if self.fits(x) and x.fraction_bits >= fraction_bits)
        return next(enough, self.format(lengths[-1]))


class Words:
    """A layer that rounds nothing, such as a ReLU, follows the layers that it reads."""

    def __init__(
        self, reference: ReferenceModel, reaches: Mapping[int, float], request: WordRequest
    ) -> None:
        graph = reference.graph
        self._lengths, self._sources = request.lengths, sources_of(graph)
        ranges = _ranges(reference, reaches, request)
        self.ranges = {word: x for word, x in ranges.items() if request.chooses(*word)}
        self._following = {
            (layer, "storage")
            for layer in exact_layers(graph)
            if all((x, "storage") in self.ranges for x in (layer, *self._sources[layer]))
        }
        tied = _tied_weights(graph).items()
        self._tied = {word: first for word, first in tied if self.ranges.keys() >= {word, first}}
        self.free = [x for x in self.ranges if x not in self._following and x not in self._tied]

    def leader(self, word: Word) -> Word:
        """The free word on whose length this one's depends. Of several, the last stands for all."""
        while word in self._following:
            word = max(self._sources[word[0]]), "storage"
        return self._tied.get(word, word)

    def formats(self, lengths: Sequence[int]) -> dict[Word, Format]:
        """Of every word, from the lengths of the free ones."""
        found = {x: self.ranges[x].format(bits) for x, bits in zip(self.free, lengths, strict=True)}
        found |= {word: found[first] for word, first in self._tied.items()}
        for word in sorted(self._following):
            read = (found[layer, "storage"].fraction_bits for layer in self._sources[word[0]])
            found[word] = self.ranges[word].keeping(max(read), self._lengths)
        return found

    def single(self, bits: int) -> Format | None:
        """The format of this length that every word could take."""
        format = Range(max(x.reach for x in self.ranges.values())).format(bits)
        return format if all(x.fits(format) for x in self.ranges.values()) else None


def _tied_weights(graph: Graph) -> dict[Word, Word]:
    """Layers that share their weights take the first one's format, so that one copy serves."""
    firsts: dict[frozenset[int], int] = {}
    weights, tied = stored_in(graph, Role.WEIGHTS), dict[Word, Word]()
    for layer in range(len(graph.layers)):
        moved = (origin(graph, (node.args or [node.index])[0]) for node in weights[layer])
        leaves = frozenset(node.index for node in moved)
        if leaves and (first := firsts.setdefault(leaves, layer)) != layer:
            tied[layer, "weights"] = first, "weights"
    return tied


def _ranges(
    reference: ReferenceModel, reaches: Mapping[int, float], request: WordRequest
) -> dict[Word, Range]:
    """`storage` holds a layer's results, its bias, and what a recurrent cell stores on the way."""
    graph, divisors = reference.graph, _least_divisors(reference)
    keys = [{**request.keys, **own} for own in request.kept]
    stored: dict[Word, list[Node]] = defaultdict(list)
    for node in (node for node in reference.program.nodes if not node.integer):
        inner = "storage" in map(keys[node.layer].get, ("operands", "compute", "accumulate"))
        if node.role == Role.WEIGHTS:
            stored[node.layer, "weights"].append(node)
        elif node.role in _IN_STORAGE or (inner and not node.constant):
            stored[node.layer, "storage"].append(node)
    # hls4ml pads a max-pool's input with the top bit set, which is least only if that is a sign.
    positive = never_negative(graph) - (padded_for_pools(graph) if request.hls else set())

    def range_of(word: Word) -> Range:
        nodes = stored[word]
        signed = not (nodes and all(node.index in positive for node in nodes))
        if nodes and all(is_bounded(graph, node) for node in nodes):
            return Range(1.0, signed, bounded=keys[word[0]].get("overflow") != "wrap")
        reach = max((reaches.get(node.index, 0.0) for node in nodes), default=0.0)
        least = min((divisors.get(node.index, math.inf) for node in nodes), default=math.inf)
        return Range(reach, signed, divisor=least)

    words = ((layer, key) for layer in range(len(graph.layers)) for key in ("storage", "weights"))
    return {word: range_of(word) for word in words if word[1] == "storage" or stored[word]}


def _least_divisors(reference: ReferenceModel) -> dict[int, float]:
    """Of stored tensors, such as a scaler's. No first-order price shows a division by 0."""
    graph = reference.graph
    divisors = (origin(graph, node.args[1]) for node in reference.program.nodes if node.op == "div")
    stored = {x.index for x in divisors if x.role and x.index in reference.program.frozen}
    sizes = {index: np.abs(reference.runner.constant(index).real) for index in stored}
    return {index: float(x[x > 0].min(initial=math.inf)) for index, x in sizes.items()}
