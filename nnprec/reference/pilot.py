"""A pass over the first few samples, which sets the scales that all batches must share."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from nnprec.engine.effort import Allowance, affordable, mpmath_work
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.reference.judged import JudgedStage, Selection
from nnprec.reference.points import Point, Points
from nnprec.reference.spot_check import SpotCheck
from nnprec.reference.trace import Trace

_MOST_EVALUATIONS = 64  # it needs only medians
_QUANTILE_VALUES = 1024  # which put about ten under the 1st percentile


class Pilot:
    """Its dictionaries are by node."""

    def __init__(self, model: Model, program: Program, points: Points, dps: int) -> None:
        self._model, self._program, self._dps = model, program, dps
        self._graph, self._outputs = model.graph, points.outputs
        self.typical_peaks: dict[int, float] = {}  # the median evaluation's largest magnitude
        self.quantiles: dict[int, tuple[float, float] | None] = {}
        self._norms: dict[int, float] = {}  # the median sample's
        self._constant_peaks: dict[int, float] = {}
        # Where mpmath cannot recompute a sample, it checks single steps while they are at hand.
        self._check: SpotCheck | None = None
        if not affordable(Allowance.MPMATH_CHECK, mpmath_work(program), 1):
            self._check = SpotCheck(program, dps, model.seed)
        self.step_error, self.has_begun = 0.0, False

    @np.errstate(all="ignore")
    def run(self, selection: Selection, trace_of: Callable[[Mapping[int, Array]], Trace]) -> None:
        model, program = self._model, self._program
        most = min(_MOST_EVALUATIONS, model.evaluations)
        trace = trace_of(model.feed(range(affordable(Allowance.PILOT, program.work, most, 1))))
        for found in selection.judge(trace):
            self.ride(found)
        if self._check and trace.original and program.original:  # whose values are the reference
            check = SpotCheck(program.original, self._dps, model.seed)
            for values in trace.original:
                check.check(values)
            self.step_error = check.worst
        self._check = None

    def ride(self, found: JudgedStage) -> None:
        """A model with a single evaluation needs no pass of the pilot's own."""
        self.has_begun = True
        self._note(found)
        if self._check:
            self._check.check(found)
            self.step_error = self._check.worst

    def scale(self, point: Point) -> float:
        """The typical norm of one sample."""
        return math.hypot(*(self._norms[index] for index in point.nodes)) or 1.0

    @property
    def scales(self) -> dict[int, float]:
        """The same, for each output's node or tiles."""
        return {index: self.scale(point) for point in self._outputs for index in point.nodes}

    @property
    def output_scales(self) -> Array:
        """The same, as (outputs, 1)."""
        return np.array([[self.scale(point)] for point in self._outputs])

    def typical_value(self, output: int) -> float:
        """The size of one of this node's values. Of tiles, the first is known in time for all."""
        first = self._graph.nodes[self._program.parts_of(output)[0]]
        return (self._norms[first.index] or 1.0) / math.sqrt(first.size / self._graph.rows)

    def constant_peak(self, index: int) -> float:
        """A stored tensor's largest finite magnitude."""
        if index not in self._constant_peaks:
            self._constant_peaks[index] = peak(np.asarray(self._graph.nodes[index].value, float))
        return self._constant_peaks[index]

    def _note(self, found: JudgedStage) -> None:
        for index, peaks in found.peaks.items():
            self.typical_peaks[index] = float(np.sort(peaks)[len(peaks) // 2])
        for index, judged in found.judged.items():
            self._norms[index] = float(np.median(judged.uncancelled))
            self.quantiles[index] = _quantiles(judged.live_reference)
        for index in found.values.keys() - self._constant_peaks.keys():
            if self._graph.nodes[index].is_parameter:  # while it is at hand
                self._constant_peaks[index] = peak(found.values[index])


def _quantiles(values: Array) -> tuple[float, float] | None:
    """The 1st percentile and the median of the nonzero magnitudes."""
    some = np.abs(values.flat[:: values.size // _QUANTILE_VALUES | 1])  # odd, unlike most widths
    some = np.sort(some[some > 0])
    return (float(some[len(some) // 100]), float(some[len(some) // 2])) if len(some) else None
