"""The magnitude that each stored value must reach: on the samples, and in the converter's range."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnprec.diagnose.ranges import FIXED_HEADROOM, peak_at
from nnprec.graph.nodes import Node, Role
from nnprec.measure.measurement import Measurement, measure
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.reference.masks import VANISHING
from nnprec.reference.model import ReferenceModel

_POINTS = 1024  # corners of the converter's range, and as many points inside it
_MASK_DEPTH = 32 * math.log(2)  # exp(-x) is under the last place of any 32-bit word from here on

Feed = dict[int, Array]


@dataclass(frozen=True)
class Magnitudes:
    """By node."""

    roomy: Mapping[int, float]  # with a spare bit for what other inputs could make larger
    tight: Mapping[int, float]
    in_range: Mapping[int, float]  # for the inputs that a converter can give, if there is one


def magnitudes(reference: ReferenceModel, saturating: bool) -> Magnitudes:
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
    masks = _mask_depths(reference, found, roomy) if saturating else {}
    return Magnitudes(roomy | masks, tight | masks, in_range and in_range | masks)


def _peak(reference: ReferenceModel, peaks: Mapping[int, float], node: Node) -> float:
    """An embedding's rows must all fit, and not only those that the samples took."""
    if node.role and node.index in reference.program.frozen:  # it may be computed, or joined
        return peak(np.asarray(reference.runner.constant(node.index).real, float))
    whole = peak_at(reference, {}, node) if node.role == Role.PARAMETER else 0.0
    return max(peak_at(reference, peaks, node), whole)


def _ends(reference: ReferenceModel) -> dict[int, tuple[Array, Array]]:
    """Of each input that `quantize` gives a range."""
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
    if not (ends := _ends(reference)):
        return {}
    model, random = reference.model, np.random.default_rng(reference.model.seed)
    count = len(reference.program.batches(_POINTS)[0])
    given = model.feed(range(min(count, model.evaluations)))
    peaks: dict[int, float] = {}

    def run(places: Feed) -> dict[int, Array]:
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
    for batch in reference.program.batches(reference.model.evaluations) if nodes else ():
        trace = reference.trace(reference.model.feed(batch))
        for index, judged in reference.judged_values(trace, nodes).items():
            peaks[index] = max(peaks[index], peak(judged.live_reference))
    return peaks
