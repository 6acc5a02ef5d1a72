"""A pass over the first few samples, which sets the scales that all batches must share."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Event

import numpy as np

from nnprec.engine.effort import Allowance, affordable, mpmath_work
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import peak
from nnprec.reference.judged import JudgedStage, Rider, Selection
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
        most = min(_MOST_EVALUATIONS, model.evaluations)
        self.evaluations = affordable(Allowance.PILOT, program.work, most, 1)
        self.typical_peaks: dict[int, float] = {}  # the median evaluation's largest magnitude
        self.quantiles: dict[int, tuple[float, float] | None] = {}
        self._norms: dict[int, float] = {}  # the median sample's
        self._constant_peaks: dict[int, float] = {}
        # Where mpmath cannot recompute a sample, it checks single steps while they are at hand.
        self._check: SpotCheck | None = None
        if not affordable(Allowance.MPMATH_CHECK, mpmath_work(program), 1):
            self._check = SpotCheck(program, dps, model.seed, self.evaluations)
        self.step_error, self.has_begun = 0.0, False
        self._has_scales: Event | None = None  # while it rides, for which other batches wait

    @np.errstate(all="ignore")
    def run(self, selection: Selection, trace_of: Callable[[Mapping[int, Array]], Trace]) -> None:
        model, original, self.has_begun = self._model, self._program.original, True
        trace = trace_of(model.feed(range(self.evaluations)))
        for found in selection.judge(trace):
            self._see(found)
        if self._check and trace.original and original:  # whose values are the reference
            check = SpotCheck(original, self._dps, model.seed, self.evaluations)
            for values in trace.original:
                check.check(values)
            self.step_error = check.worst
        self._check = None

    @contextmanager
    def riding(self) -> Iterator[Rider]:
        """In place of `run`, on a first batch that holds its evaluations."""
        self.has_begun, has_scales = True, Event()
        needed = [self._program.parts_of(x.node)[0] for x in self._outputs if not x.is_gradient]

        def ride(found: JudgedStage) -> None:
            self._see(found)
            if all(index in self._norms for index in needed):
                has_scales.set()

        self._has_scales = has_scales
        try:
            yield ride
        finally:
            has_scales.set()  # no batch may wait for one that has failed
            self._has_scales = self._check = None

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
        if (has_scales := self._has_scales) and first.index not in self._norms:
            has_scales.wait()
        return (self._norms[first.index] or 1.0) / math.sqrt(first.size / self._graph.rows)

    def constant_peak(self, index: int) -> float:
        """A stored tensor's largest finite magnitude."""
        if index not in self._constant_peaks:
            self._constant_peaks[index] = peak(np.asarray(self._graph.nodes[index].value, float))
        return self._constant_peaks[index]

    def _see(self, found: JudgedStage) -> None:
        count, rows = self.evaluations, self._graph.rows
        if self._check:
            self._check.check(found)
            self.step_error = self._check.worst
        for index, peaks in found.peaks.items():
            ordered = np.sort(peaks[:count])
            self.typical_peaks[index] = float(ordered[len(ordered) // 2])
        for index, judged in found.judged.items():
            first = judged.of_first(count, rows)
            self._norms[index] = float(np.median(first.uncancelled))
            self.quantiles[index] = _quantiles(first.live_reference)
        for index in found.values.keys() - self._constant_peaks.keys():
            if self._graph.nodes[index].is_parameter:  # while it is at hand
                self._constant_peaks[index] = peak(found.values[index])


def _quantiles(values: Array) -> tuple[float, float] | None:
    """The 1st percentile and the median of the nonzero magnitudes."""
    some = np.abs(values.flat[:: values.size // _QUANTILE_VALUES | 1])  # odd, unlike most widths
    some = np.sort(some[some > 0])
    return (float(some[len(some) // 100]), float(some[len(some) // 2])) if len(some) else None
