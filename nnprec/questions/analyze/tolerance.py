"""The atol and rtol within which a correct implementation stays of the exact result.

numpy.allclose allows atol + rtol |reference|, and Polygraphy the larger of the two. These hold
under both.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import (
    Loose,
    goes_via_one,
    lost_bits,
    order_is_open,
    saturates,
)
from nnprec.graph.nodes import Node
from nnprec.measure.batches import Reading
from nnprec.measure.outputs import SHAPES, shaped_errors
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.norms import norms
from nnprec.precision.table import Accumulate, Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import Tolerance

_MISS_RATE = 1e-3  # of Gaussian errors, for all of an output's values together
_OTHER_KERNELS = 1.5  # how much larger their errors may be, besides the order of their sums
_OTHER_PEAK = 1.8  # how much the largest of many errors may grow when the roundings fall otherwise
_LONE_PEAK = 3.0  # and how much more, if it stands alone
_FEW_VALUES = 64
_DRAWS = 16
_LIBRARY_DRAWS = 4
_LIBRARY_WORK = 3e6  # for one, unless a single evaluation takes more
_DRAW_WORK = 3e7  # at most, for one
_NODE_WORK = 1e5


def tolerance(subject: ReferenceModel, reading: Reading, output: int) -> Tolerance:
    """Of several shapes, the one that allows least on average."""
    point, tally, table = subject.outputs[output], reading.outputs[output], reading.simulation.table
    count = max(subject.size(point) * subject.model.samples.count / subject.graph.rows, 1)
    position = len(subject.layers) + output
    reach = -NormalDist().inv_cdf(_MISS_RATE / (2 * count)) * _OTHER_KERNELS

    # The measured errors may have been lucky, so the predicted ones are a floor under them.
    measured = float(np.hypot.reduce(reading.tally.error[position]))
    predicted = float(reading.predicted[position])
    luck = predicted / measured if 0 < measured < predicted < math.inf else 1.0
    alone = tally.shaped_peaks / np.maximum(tally.shaped_norms, np.finfo(float).tiny)
    largest = np.maximum(
        tally.shaped_peaks * (_OTHER_PEAK + _LONE_PEAK * alone),
        tally.shaped_norms / math.sqrt(count) * reach,
    )
    largest *= luck * _kernel_slack(subject, table, reading.variances)
    if count < _FEW_VALUES and (redrawn := _redrawn(subject, reading, point.nodes[0])) is not None:
        largest = redrawn * reach
    elif (library := _library_errors(subject, reading.simulation, point.nodes[0])) is not None:
        largest = np.maximum(largest, library * reach / _OTHER_KERNELS)

    absolute, relative = SHAPES.T * largest
    best = np.argmin(absolute + relative * tally.magnitude / count)
    keys = table.layers[point.layer]
    last_place = 2.0 ** (1 - keys.storage.precision)
    finest = 4 * 2.0**-keys.compute.precision if goes_via_one(table, point.layer) else 0.0
    return Tolerance(
        atol=_rounded_up(max(absolute[best], finest, keys.storage.smallest)),
        rtol=_rounded_up(max(relative[best] / subject.typical_value(point.nodes[0]), last_place)),
    )


def _kernel_slack(subject: ReferenceModel, table: Table, variances: Mapping[int, float]) -> float:
    """How much the error grows with sequential sums, the worst order, and a library's functions."""
    total, worst = sum(variances.values()), 0.0
    for index, variance in variances.items():
        rule, node = table.rules.get(index), subject.graph.nodes[index]
        growth = 4.0 ** lost_bits(node, rule)
        if isinstance(rule, Accumulate) and order_is_open(table, node.layer):
            terms, order = subject.program.fan_in(node), rule.accumulator.order
            steps = 2 * math.log2(terms + 2) if order.tree else order.run + terms // order.run
            growth = terms / steps
        worst += variance * max(growth, 1.0)
    return math.sqrt(worst / total) if 0 < total < math.inf else 1.0


def _redrawn(subject: ReferenceModel, reading: Reading, index: int) -> Array | None:
    """A few errors say little of their spread. If it is cheap, other kernels are simulated."""
    program, evaluations = subject.program, subject.model.evaluations
    if program.work * evaluations + _NODE_WORK * len(program.live) > _DRAW_WORK:
        return None
    draws = Loose.draws(reading.simulation, _DRAWS)
    return _spread(subject, [reading.simulation, *draws], index, evaluations)


def _library_errors(subject: ReferenceModel, simulation: Simulation, index: int) -> Array | None:
    """In 1 + erf or a sigmoid they are absolute, so they fall on other values than rounding's."""
    table, graph = simulation.table, subject.graph
    absolute = any(_errs_absolutely(table, node) for node in subject.program.live)
    if not absolute or not table.layers[graph.nodes[index].layer].storage.holds(FLOAT32):
        return None
    evaluations = min(math.ceil(_LIBRARY_WORK / subject.program.work), subject.model.evaluations)
    return _spread(subject, Loose.libraries(simulation, _LIBRARY_DRAWS), index, evaluations)


def _errs_absolutely(table: Table, node: Node) -> bool:
    nodes = table.graph.nodes
    for term in (nodes[arg] for arg in node.args if node.op in ("add", "sub")):
        while term.op == "cast":
            term = nodes[term.args[0]]
        if saturates(term) and lost_bits(term, table.rules.get(term.index)):
            return True
    return goes_via_one(table, node.layer)


def _spread(
    subject: ReferenceModel, variants: Sequence[Simulation | Loose], index: int, evaluations: int
) -> Array | None:
    """For each shape of tolerance, the largest of the values' RMS errors over the variants."""
    feed = subject.model.feed(range(evaluations))
    values = subject.reference.run(feed).of
    with np.errstate(all="ignore"):
        gauge = subject.gauges(values, evaluations, [index])[index]
        errors = np.array([gauge.error(each.run(feed, 0, {index})[index]) for each in variants])
        spread = np.hypot.reduce(errors) / math.sqrt(len(errors))
    if digits(norms(spread)[0], norms(gauge.norms)[0], math.inf) < 1:
        return None  # they overflow or stagnate, and so are not correct
    sizes = np.abs(gauge.live_reference) / subject.typical_value(index)
    return np.array([shaped.max() for shaped in shaped_errors(spread, sizes)])


def _rounded_up(value: float) -> float:
    """To two digits, for pasting."""
    return float(f"{value * 1.05:.1e}")
