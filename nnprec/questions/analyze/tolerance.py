"""The atol and rtol within which a correct implementation stays of the exact result.

numpy.allclose allows atol + rtol |reference|, and Polygraphy the larger of the two. These hold
under both.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import NormalDist

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose, goes_via_one, loosest_order, lost_bits, order_is_open
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Fact
from nnprec.harm import is_broken
from nnprec.measure.measurement import RunErrors
from nnprec.measure.outputs import SHAPES, extremes
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.formats import EXACT, FLOAT32
from nnprec.numerics.norms import norms
from nnprec.precision.rules import Accumulate
from nnprec.precision.table import Table
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.results import Run, Tolerance

_MISS_RATE = 1e-3  # of Gaussian errors, for all of an output's values together
_OTHER_KERNELS = 1.5  # how much larger their errors may be, besides the order of their sums
_OTHER_PEAK = 1.8  # how much the largest of many errors may grow when the roundings fall otherwise
_LONE_PEAK = 3.0  # and how much more, if it stands alone
_FEW_VALUES = 64  # whose errors say little of their spread
_DRAWS = 16  # simulated kernels, which give an RMS error to 1 / sqrt(2 x 16) = 18%
_LIBRARY_DRAWS = 4  # fewer, since only the largest of many values counts


def with_tolerances(figures: RunFigures, run: Run) -> Run:
    """For each measured output of a forward pass that is rounded and keeps a digit.

    They may take further runs.
    """
    if figures.errors is None or figures.reference.model.step:
        return run
    outputs, layers = [*run.outputs], figures.simulation.table.layers
    others = _OtherKernels(figures)
    for i, point in enumerate(figures.reference.points.outputs):
        if layers[point.layer].storage != EXACT and not is_broken(outputs[i].digits):
            outputs[i] = replace(
                outputs[i], tolerance=_tolerance(figures, figures.errors, others, i)
            )
    return replace(run, outputs=outputs, output=outputs[run.outputs.index(run.output)])


def _tolerance(
    figures: RunFigures, errors: RunErrors, others: "_OtherKernels", output: int
) -> Tolerance:
    """Of several shapes, the one that allows least on average."""
    reference, simulation, prediction = figures.reference, figures.simulation, figures.prediction
    point, table = reference.points.outputs[output], simulation.table
    stats = errors.outputs[output].errors
    count = max(point.values, 1)
    position = len(reference.points.layers) + output
    reach = -NormalDist().inv_cdf(_MISS_RATE / (2 * count)) * _OTHER_KERNELS

    # The measured errors may have been lucky, so the predicted ones are a floor under them.
    measured = float(errors.stats.relative_errors()[position])
    predicted = float(prediction.relative_errors[position]) if prediction else 0.0
    luck = predicted / measured if 0 < measured < predicted < math.inf else 1.0
    alone = stats.shaped_peaks / np.maximum(stats.shaped_norms, np.finfo(float).tiny)
    largest = np.maximum(
        stats.shaped_peaks * (_OTHER_PEAK + _LONE_PEAK * alone),
        stats.shaped_norms / math.sqrt(count) * reach,
    )
    largest *= luck * others.slack
    keys = table.layers[point.layer]
    if count < _FEW_VALUES and (redrawn := others.redrawn.get(point.node)) is not None:
        largest = redrawn * reach
    elif keys.storage.holds(FLOAT32) and (library := others.libraries.get(point.node)) is not None:
        largest = np.maximum(largest, library * reach / _OTHER_KERNELS)

    absolute, relative = SHAPES.T * largest
    best = np.argmin(absolute + relative * stats.magnitude / count)
    last_place = 2.0 ** (1 - keys.storage.precision)
    finest = 4 * 2.0**-keys.compute.precision if goes_via_one(table, point.layer) else 0.0
    return Tolerance(
        atol=_rounded_up(max(absolute[best], finest, keys.storage.smallest)),
        rtol=_rounded_up(
            max(relative[best] / reference.pilot.typical_value(point.node), last_place)
        ),
    )


def _kernel_slack(reference: ReferenceModel, table: Table, variances: Mapping[int, float]) -> float:
    """How much the error grows with sequential sums, the worst order, and a library's functions."""
    total, worst = sum(variances.values()), 0.0
    for index, variance in variances.items():
        rule, node = table.rules.get(index), reference.graph.nodes[index]
        growth = 4.0 ** lost_bits(node, rule)
        if isinstance(rule, Accumulate) and order_is_open(table, node.layer):
            terms, order = reference.program.fan_in(node), rule.accumulator.order
            steps = 2 * math.log2(terms + 2) if order.tree else order.run + terms // order.run
            growth = terms / steps
            if rule.accumulator.unit:  # truncation's errors add in line until a promotion
                growth = (min(terms, loosest_order(rule).run) / order.run) ** 2
        worst += variance * max(growth, 1.0)
    return math.sqrt(worst / total) if 0 < total < math.inf else 1.0


class _OtherKernels:
    """What other correct kernels may do. Each kind runs only once, for all the outputs."""

    def __init__(self, figures: RunFigures) -> None:
        self._figures = figures
        self._reference, self._simulation = figures.reference, figures.simulation

    @cached_property
    def slack(self) -> float:
        return _kernel_slack(self._reference, self._simulation.table, self._figures.variances)

    @cached_property
    def redrawn(self) -> dict[int, Array]:
        """A few errors say little of their spread. If it is cheap, other kernels are simulated."""
        program, evaluations = self._reference.program, self._reference.model.evaluations
        if not affordable(Allowance.TOLERANCE, program.batch_work(evaluations), 1):
            return {}
        return self._spreads(
            [self._simulation, *Loose.draws(self._simulation, _DRAWS)], evaluations
        )

    @cached_property
    def libraries(self) -> dict[int, Array]:
        """In 1 + erf or a sigmoid a library's errors are absolute, so they fall on other values."""
        program, most = self._reference.program, self._reference.model.evaluations
        if not any(_errs_absolutely(self._simulation.table, node) for node in program.live):
            return {}
        evaluations = affordable(Allowance.LIBRARY_ERRORS, program.work, most, 1)
        return self._spreads(Loose.libraries(self._simulation, _LIBRARY_DRAWS), evaluations)

    @np.errstate(all="ignore")
    def _spreads(self, variants: Sequence[Simulation], evaluations: int) -> dict[int, Array]:
        """By output and shape of tolerance, the largest RMS error of a value over the variants.

        An output is left out if they overflow or stagnate there, and so are not correct.
        """
        reference, feed = self._reference, self._reference.model.feed(range(evaluations))
        walks = [each.walk(feed, 0) for each in variants]
        totals, peaks = (defaultdict[int, Array](lambda: np.zeros(())) for _ in range(2))
        for found in reference.judge(reference.trace(feed), reference.points.output_nodes):
            spreads = dict.fromkeys(found.judged, np.zeros(()))
            for walk in walks:
                walk.advance(found.stage, found.judged, partial(_add_error, spreads, found.judged))
            for index, truth in found.judged.items():
                spread, output = spreads[index] / math.sqrt(len(walks)), truth.whole.index
                errors_row, true_row = (x.reshape(1, -1) for x in (spread, truth.live_reference))
                _, _, shaped, _ = extremes(
                    errors_row, true_row, reference.pilot.typical_value(output)
                )
                peaks[output] = np.maximum(peaks[output], shaped)
                totals[output] = np.hypot(totals[output], [norms(spread)[0], norms(truth.norms)[0]])
        kept = {i: digits(error, size, math.inf) for i, (error, size) in totals.items()}
        return {index: x for index, x in peaks.items() if not is_broken(kept[index])}


def _add_error(
    spreads: dict[int, Array], judged: Mapping[int, JudgedValues], index: int, value: Array
) -> None:
    spreads[index] = np.hypot(spreads[index], judged[index].error(value))


def _errs_absolutely(table: Table, node: Node) -> bool:
    """A sum such as 1 + erf x keeps the function's error, though its own value may be tiny."""
    nodes = table.graph.nodes
    for term in (nodes[arg] for arg in node.args if node.op in ("add", "sub")):
        while term.op == "cast":
            term = nodes[term.args[0]]
        levels_off = term.primitive.has(Fact.EXPONENTIAL | Fact.SATURATES)
        if levels_off and lost_bits(term, table.rules.get(term.index)):
            return True
    return goes_via_one(table, node.layer)


def _rounded_up(value: float) -> float:
    """To two digits, for pasting."""
    return float(f"{value * 1.05:.1e}")
