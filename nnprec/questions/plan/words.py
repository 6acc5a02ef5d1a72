"""The words whose lengths a plan chooses, and the format that a length gives each.

A word's integer bits follow from the magnitudes that it must reach, on the samples and in the
converter's range. The rest of its length is fraction.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.ranges import FIXED_HEADROOM, is_bounded, peak_at
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.measure.measurement import Measurement, measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, Format, fixed_point
from nnprec.numerics.norms import peak
from nnprec.precision.keys import Precision
from nnprec.prove.search import split_inputs
from nnprec.questions.analyze.worst_case import flat_box, proved_peaks
from nnprec.questions.plan.request import WordRequest
from nnprec.questions.plan.structure import (
    exact_layers,
    never_negative,
    padded_for_pools,
    sources_of,
    stored_in,
)
from nnprec.reference.masks import VANISHING
from nnprec.reference.model import ReferenceModel

Word = tuple[int, str]  # a layer, and its key: `storage` or `weights`

_IN_STORAGE = (Role.INPUT, Role.PARAMETER, Role.RESULT)
_POINTS = 1024  # corners of the converter's range, and as many points inside it
_ROOM_FOR_ERRORS = 1.125  # over an exact value's proved range. An error of one digit fits in it
_MASK_DEPTH = 32 * math.log(2)  # exp(-x) is under the last place of any 32-bit word from here on


@dataclass(frozen=True)
class WordRange:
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


class WordFormats:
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
        format = WordRange(max(x.reach for x in self.ranges.values())).format(bits)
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
) -> dict[Word, WordRange]:
    """`storage` holds a layer's results, its bias, and what a recurrent cell stores on the way."""
    graph, divisors = reference.graph, _least_divisors(reference)
    keys = [{**request.keys, **own} for own in request.kept]
    stored: dict[Word, list[Node]] = defaultdict(list)
    for node in (node for node in reference.program.nodes if not node.integer):
        inner = "storage" in map(keys[node.layer].get, ("operands", "compute", "accumulate"))
        if node.role == Role.PARAMETER and "constants" in keys[node.layer]:
            continue
        if node.role == Role.WEIGHTS:
            stored[node.layer, "weights"].append(node)
        elif node.role in _IN_STORAGE or (inner and not node.constant):
            stored[node.layer, "storage"].append(node)
    # hls4ml pads a max-pool's input with the top bit set, which is least only if that is a sign.
    positive = never_negative(graph) - (padded_for_pools(graph) if request.hls else set())

    def range_of(word: Word) -> WordRange:
        nodes = stored[word]
        signed = not (nodes and all(node.index in positive for node in nodes))
        if nodes and all(is_bounded(graph, node) for node in nodes):
            return WordRange(1.0, signed, bounded=keys[word[0]].get("overflow") != "wrap")
        reach = max((reaches.get(node.index, 0.0) for node in nodes), default=0.0)
        least = min((divisors.get(node.index, math.inf) for node in nodes), default=math.inf)
        return WordRange(reach, signed, divisor=least)

    words = ((layer, key) for layer in range(len(graph.layers)) for key in ("storage", "weights"))
    return {word: range_of(word) for word in words if word[1] == "storage" or stored[word]}


def _least_divisors(reference: ReferenceModel) -> dict[int, float]:
    """Of stored tensors, such as a scaler's. No first-order price shows a division by 0."""
    graph = reference.graph
    divisors = (origin(graph, node.args[1]) for node in reference.program.nodes if node.op == "div")
    stored = {x.index for x in divisors if x.role and x.index in reference.program.frozen}
    sizes = {index: np.abs(reference.runner.constant(index).real) for index in stored}
    return {index: float(x[x > 0].min(initial=math.inf)) for index, x in sizes.items()}


@dataclass(frozen=True)
class Reaches:
    """The magnitude that each node's value must reach, by node."""

    roomy: Mapping[int, float]  # as proved, or else with a spare bit for other inputs
    tight: Mapping[int, float]
    in_range: Mapping[int, float]  # found in `input.range`, or in a converter's, if there is one


def reaches_of(reference: ReferenceModel, saturating: bool) -> Reaches:
    found = measure(reference, [], "Finding ranges")
    in_range = _peaks_in_range(reference)
    roomy, tight = {}, {}
    for node in reference.program.nodes:
        seen, possible = _peak(reference, found.peaks, node), in_range.get(node.index, 0.0)
        steady = node.constant or node.role in (Role.PARAMETER, Role.WEIGHTS)
        tight[node.index] = max(seen, possible)
        roomy[node.index] = tight[node.index] * (1 if steady else FIXED_HEADROOM)
        if node.role == Role.INPUT:  # the converter clips it
            roomy[node.index] = max(FIXED_HEADROOM * seen, possible)
    if reference.model.box:
        reference.executor.announce("Proving the ranges")
        (exact,) = simulations_of(reference, [Precision({"dtype": EXACT.name})])
        for index, size in proved_peaks(reference.model, exact).items():
            is_input = reference.graph.nodes[index].role == Role.INPUT
            roomy[index] = size if is_input else size * _ROOM_FOR_ERRORS
    masks = _mask_depths(reference, found, roomy) if saturating else {}
    return Reaches(roomy | masks, tight | masks, in_range | masks if in_range else {})


def _peak(reference: ReferenceModel, peaks: Mapping[int, float], node: Node) -> float:
    """An embedding's rows must all fit, and not only those that the samples took."""
    if node.role and node.index in reference.program.frozen:  # it may be computed, or joined
        return peak(np.asarray(reference.runner.constant(node.index).real, float))
    whole = peak_at(reference, {}, node) if node.role == Role.PARAMETER else 0.0
    return max(peak_at(reference, peaks, node), whole)


def declared_ends(reference: ReferenceModel) -> dict[int, tuple[Array, Array]]:
    """Of each input, from `input.range` or else from the range of `quantize`."""
    if reference.model.box:
        box = flat_box(reference.model)
        lows, highs = (split_inputs(reference.graph, x[None]) for x in (box.low, box.high))
        return {index: (lows[index][0], highs[index][0]) for index in lows}
    ends = {}
    for node in reference.program.nodes:
        if node.op == "noise" and (quantizer := node.attrs["noise"].quantizer):
            low, high = (np.broadcast_to(x, node.shape) for x in (quantizer.low, quantizer.high))
            if np.isfinite(high - low).all():
                ends[node.args[0]] = low, high
    return ends


@np.errstate(all="ignore")
def _peaks_in_range(reference: ReferenceModel) -> dict[int, float]:
    """At random corners and inner points, and then at the corners where each layer is largest.

    Of many inputs, random corners reach only about sqrt(n) of a sum's n. So each result's largest
    value is regressed on the corners' signs, and the slopes' own signs give its worst two corners.
    """
    if not (ends := declared_ends(reference)):
        return {}
    model, random = reference.model, np.random.default_rng(reference.model.seed)
    count = len(reference.program.batches(_POINTS)[0])
    given = model.feed(range(min(count, model.evaluations)))
    peaks: dict[int, float] = {}

    def run(places: dict[int, Array]) -> dict[int, Array]:
        """Each place is from 0 at the low end to 1 at the high. Gives each result's top value."""
        rows = len(next(iter(places.values())))
        feed = {index: x[np.arange(rows) % len(x)] for index, x in given.items()}
        feed |= {i: low + places[i] * (high - low) for i, (low, high) in ends.items()}
        tops = {}
        for found in reference.trace(feed, erring=True):
            for index, own in found.peaks.items():
                peaks[index] = max(peaks.get(index, 0.0), float(own.max()))
                if index in reference.program.results and len(own) > 1 and own.any():
                    values = np.nan_to_num(found.values[index].real.reshape(rows, -1))
                    tops[index] = values[:, abs(values).max(0).argmax()]
        return tops

    inside = {index: random.random((count, *low.shape)) for index, (low, _) in ends.items()}
    corners = {index: np.rint(x) for index, x in inside.items()}
    run(inside)
    tops = [x - x.mean() for x in run(corners).values()]
    for start in range(0, len(tops), count):
        worst = {i: np.tensordot(tops[start : start + count], x, 1) > 0 for i, x in corners.items()}
        run(worst)
        run({index: ~x for index, x in worst.items()})
    return peaks


def _mask_depths(
    reference: ReferenceModel, found: Measurement, roomy: Mapping[int, float]
) -> dict[int, float]:
    """A mask of -1e9 may saturate, as long as it stays far enough below the live values.

    Going back from the exponential, an operand must also outweigh what is added to it, and must
    be deeper by any factor that shrinks it on the way.
    """
    program = reference.program
    large = {x.index for x in program.nodes if x.constant and roomy[x.index] > VANISHING}
    masks: dict[int, Node] = {}  # those that were written as masks, and the sums that they reach
    for node in program.nodes:
        given = not node.args or any(arg in masks or arg in large for arg in node.args)
        if given and node.index in found.masked:
            masks[node.index] = node
    live = _live_peaks(reference, masks.keys() & program.results)
    depths = {index: FIXED_HEADROOM * live.get(index, 0.0) + _MASK_DEPTH for index in masks}
    for index, node in reversed(masks.items()):
        others = [roomy[arg] for arg in node.args if arg not in masks]
        for arg in masks.keys() & node.args:
            depth = depths[index]
            if node.op in ("add", "sub"):
                depth += sum(others)
            elif node.op == "dot":  # the mask is its bias
                depth += math.prod(others) * program.fan_in(node)
            elif node.op in ("mul", "div") and roomy[index]:
                depth *= max(roomy[arg] / roomy[index], 1.0)
            depths[arg] = max(depths[arg], depth)
    return depths


def _live_peaks(reference: ReferenceModel, nodes: set[int]) -> dict[int, float]:
    """Without the masked values. It takes a pass."""
    peaks = dict.fromkeys(nodes, 0.0)
    if not nodes:
        return peaks
    for batch in reference.program.batches(reference.model.evaluations):
        trace = reference.trace(reference.model.feed(batch))
        for index, judged in reference.judged_values(trace, nodes).items():
            peaks[index] = max(peaks[index], peak(judged.live_reference))
    return peaks
