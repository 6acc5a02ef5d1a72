"""The atol and rtol within which a correct implementation stays."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from nnprec.analysis.measure.outputs import ABSOLUTE_PARTS
from nnprec.analysis.results import Tolerance
from nnprec.analysis.subject import Subject
from nnprec.analysis.sweep import Reading
from nnprec.engine.table import Accumulate, Table

_MISS_RATE = 1e-3  # of Gaussian errors, for all of an output's values together
_OTHER_DRAW = 2.0  # how much the largest error may grow when the same roundings fall otherwise


def order_slack(subject: Subject, table: Table, variances: Mapping[int, float]) -> float:
    """How much the error grows if every sum is one sequential run, the worst order in use."""
    total, worst = sum(variances.values()), 0.0
    for index, variance in variances.items():
        rule, growth = table.rules.get(index), 1.0
        if isinstance(rule, Accumulate):
            terms, order = (
                subject.program.fan_in(subject.graph.nodes[index]),
                rule.accumulator.order,
            )
            runs = math.ceil(terms / order.run)
            growth = (
                terms / (2 * math.log2(terms + 1)) if order.tree else terms / (order.run + runs)
            )
        worst += variance * max(growth, 1.0)
    return math.sqrt(worst / total) if total > 0 else 1.0


def tolerance(subject: Subject, reading: Reading, output: int) -> Tolerance:
    """Of several splits between atol and rtol, the one that allows least on average."""
    point, tally, table = subject.outputs[output], reading.outputs[output], reading.simulation.table
    count = subject.size(point) * subject.model.samples.count / subject.graph.rows
    position = len(subject.layers) + output
    # A few values may be lucky, so the predicted error is a floor under the measured one.
    measured = float(np.hypot.reduce(reading.tally.error[position]))
    predicted = float(reading.predicted[position])
    typical = tally.shaped_norms / math.sqrt(count)
    if math.isfinite(predicted) and predicted > measured:
        typical = typical * (predicted / measured) if measured else typical + predicted
    reach = NormalDist().inv_cdf(1 - _MISS_RATE / (2 * max(count, 1)))
    largest = np.maximum(tally.shaped_peaks * _OTHER_DRAW, typical * reach * math.sqrt(_OTHER_DRAW))
    largest *= order_slack(subject, table, reading.variances)

    atol = largest * ABSOLUTE_PARTS
    rtol = largest * (1 - ABSOLUTE_PARTS) / subject.typical_value(point.nodes[0])
    best = np.argmin(atol + largest * (1 - ABSOLUTE_PARTS) * tally.magnitude / count)
    last_place = 2.0 ** -table.layers[point.layer].storage.precision
    return Tolerance(atol=_rounded_up(atol[best]), rtol=_rounded_up(max(rtol[best], last_place)))


def _rounded_up(value: float) -> float:
    """To two digits, for pasting."""
    return float(f"{value * 1.05:.1e}")
