"""The words whose lengths a plan chooses, and the format that a length gives each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnprec.diagnose.fixed_formats import is_bounded
from nnprec.diagnose.ranges import FIXED_HEADROOM, peak_at
from nnprec.graph.movement import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.formats import Format, fixed_point
from nnprec.precision.keys import Keys
from nnprec.questions.plan.fixed.request import WordRequest
from nnprec.questions.plan.fixed.structure import (
    exact_layers,
    never_negative,
    sources_of,
    stored_in,
)
from nnprec.reference.model import ReferenceModel

Word = tuple[int, str]  # a layer, and its key: `storage` or `weights`


@dataclass(frozen=True)
class Range:
    """The magnitude that a word must hold."""

    reach: float
    signed: bool = True
    bounded: bool = False  # no value passes 1, and 1 itself may saturate by a last place

    def fits(self, format: Format) -> bool:
        return format.largest >= self.reach or (
            self.bounded and format.largest + format.smallest >= 1
        )

    def format(self, bits: int) -> Format:
        """With the most fraction bits. If the word is too short it has none, and does not fit."""
        integers = range(self.signed, bits + 1)
        formats = [fixed_point(i, bits - i, signed=self.signed) for i in integers]
        return next(filter(self.fits, formats), formats[-1])

    def keeping(self, fraction_bits: int, lengths: Sequence[int]) -> Format:
        """The shortest that has so many fraction bits, or else the longest."""
        formats = [self.format(bits) for bits in lengths]
        enough = (x for x in formats if self.fits(x) and x.fraction_bits >= fraction_bits)
        return next(enough, formats[-1])


class Words:
    """A layer that rounds nothing, such as a ReLU, follows the layers that it reads."""

    def __init__(
        self, reference: ReferenceModel, peaks: Mapping[int, float], request: WordRequest
    ) -> None:
        graph = reference.graph
        self._lengths, self._sources = request.lengths, sources_of(graph)
        self._exact = exact_layers(graph)
        self.ranges = _ranges(reference, peaks, request.keys)
        self._tied = _tied_weights(graph)
        self.free = [x for x in self.ranges if not self._follows(x) and x not in self._tied]

    def _follows(self, word: Word) -> bool:
        return word[0] in self._exact and word[1] == "storage"

    def leader(self, word: Word) -> Word:
        """The free word on whose length this one's depends. Of several, the last stands for all."""
        while self._follows(word):
            word = max(self._sources[word[0]]), "storage"
        return self._tied.get(word, word)

    def formats(self, lengths: Sequence[int]) -> dict[Word, Format]:
        """Of every word, from the lengths of the free ones."""
        found = {x: self.ranges[x].format(bits) for x, bits in zip(self.free, lengths, strict=True)}
        found |= {word: found[first] for word, first in self._tied.items()}
        for word in filter(self._follows, self.ranges):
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


def _ranges(reference: ReferenceModel, peaks: Mapping[int, float], keys: Keys) -> dict[Word, Range]:
    graph = reference.graph
    weights, parameters = stored_in(graph, Role.WEIGHTS), stored_in(graph, Role.PARAMETER)
    positive, wrap = never_negative(graph), keys.get("overflow") == "wrap"
    inner: dict[int, list[Node]] = defaultdict(list)  # the steps that the keys put in `storage`
    if "storage" in map(keys.get, ("operands", "compute", "accumulate")):
        for node in reference.program.live:
            inner[node.layer] += [node] * (not node.constant and not node.integer)

    def peak(nodes: Sequence[Node]) -> float:
        return max((peak_at(reference, peaks, node) for node in nodes), default=0.0)

    ranges: dict[Word, Range] = {}
    for number, layer in enumerate(graph.layers):
        results = [graph.nodes[index] for index in layer.results]
        alone = bool(results) and not (parameters[number] or inner[number])  # in the format
        signed = not (alone and positive.issuperset(layer.results))
        reach = FIXED_HEADROOM * peak([*results, *inner[number]])
        if alone and all(is_bounded(graph, node) for node in results):
            ranges[number, "storage"] = Range(1.0, signed, bounded=not wrap)
        else:
            ranges[number, "storage"] = Range(max(reach, peak(parameters[number])), signed)
        if weights[number]:
            ranges[number, "weights"] = Range(peak(weights[number]))
    return ranges
