"""The first batches of a training step, against which its real and simulated runs are held.

Its gradients are as many as the weights. So the reference's are not kept: each is compared as the
backward pass gives it, and as many runs as possible share one pass.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError
from nnprec.measure.gradients import is_zero
from nnprec.measure.measurement import Measurement
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.precision.modes import has_no_mode, is_native, mode_of, precision_in
from nnprec.reference.judged import JudgedStage, JudgedValues, Rider
from nnprec.reference.model import ReferenceModel
from nnprec.reference.points import Point
from nnprec.witness.first_samples import Departs, FirstSamples, Kept, KeptDigits, signed_digits


class _Norms(NamedTuple):
    """Of one output in one run."""

    error: float
    size: float
    uncancelled: float


_ByNode = dict[int, _Norms]


class FirstBatches(FirstSamples):
    fewest = 1

    def __init__(self, reference: ReferenceModel) -> None:
        super().__init__(reference)
        self._real: dict[tuple[str, str], _ByNode] = {}  # by mode and device
        self._simulated: dict[str, _ByNode] = {}  # by `_name`

    def measured_with(
        self, precisions: Sequence[Precision], measure: Callable[[Sequence[Rider]], Measurement]
    ) -> Measurement:
        """Takes the real runs that these precisions will ask for, in the same pass if it can."""
        native = [x.keys for x in precisions if is_native(x.keys) and not has_no_mode(x.keys)]
        asked = [(mode_of(keys), keys.get("device")) for keys in native]
        runs = [(mode, self.witness.device_for(device)) for mode, device in asked]
        riders = []
        for mode, device in dict.fromkeys([(self.witness.modes[0], "cpu"), *runs]):
            with suppress(RunFailed, UserError):  # which is raised again when it is asked for
                riders.append(self._real_rider(mode, device))
        if not (self.reference is self.whole and self.whole.takes_riders):
            plain = (precision_in(*each) for each in dict.fromkeys(asked))
            self._pass([*riders, *map(self._simulated_rider, plain)])
            return measure(())
        found, points = measure(riders), self.reference.points
        for precision, run in zip(precisions, found.runs, strict=False):
            sizes = np.array([run.stats.error[:, 0], found.norms, found.uncancelled]).T
            self._simulated[_name(precision)] = {
                point.node: _Norms(*own)
                for point, own in zip(points.outputs, sizes[points.at_outputs], strict=True)
            }
        return found

    def of_real(self, mode: str, device: str) -> Kept:
        if (mode, device) not in self._real:
            self._pass([self._real_rider(mode, device)])
        return self._kept(self._real[mode, device])

    def of_simulated(self, precision: Precision) -> Kept:
        if _name(precision) not in self._simulated:
            self._pass([self._simulated_rider(precision)])
        return self._kept(self._simulated[_name(precision)])

    def most_simulated(self) -> list[float]:
        parts = [[x.part for x in self._kept(run).outputs] for run in self._simulated.values()]
        return [*np.max(parts, 0)] if parts else super().most_simulated()

    def first_departure(self, precision: Precision, device: str, departs: Departs) -> str:
        """The owner of the first gradient that departs, in the order of the backward pass."""
        graph, points = self.reference.graph, self.reference.points.outputs
        with suppress(RunFailed, UserError):
            both = self.of_real(mode_of(precision.keys), device), self.of_simulated(precision)
            each = zip(points, *(x.outputs for x in both), strict=True)
            if found := [x.node for x, real, ours in each if x.is_gradient and departs(real, ours)]:
                return str(graph.layers[graph.nodes[min(found)].layer].module)
        return ""

    def _real_rider(self, mode: str, device: str) -> Rider:
        values, found = dict(self.real(mode, device)), _ByNode()
        self._real[mode, device] = found

        def ride(stage: JudgedStage) -> None:
            for index in stage.judged.keys() & values.keys():
                found[index] = self._norms(stage.judged[index], values.pop(index))

        return ride

    def _simulated_rider(self, precision: Precision) -> Rider:
        (simulation,) = simulations_of(self.reference, [precision])
        walk, found = simulation.walk(self.feed, 0), _ByNode()
        self._simulated[_name(precision)] = found

        def see(stage: JudgedStage, index: int, value: Array) -> None:
            found[index] = self._norms(stage.judged[index], value)

        return lambda stage: walk.advance(stage.stage, stage.judged, partial(see, stage))

    @np.errstate(all="ignore")
    def _pass(self, riders: Sequence[Rider]) -> None:
        reference = self.reference
        for stage in reference.judge(reference.trace(self.feed), reference.points.output_nodes):
            for ride in riders:
                ride(stage)

    def _norms(self, truth: JudgedValues, value: Array) -> _Norms:
        sizes = truth.error_figures(value, self.samples)[0], truth.norms, truth.uncancelled
        return _Norms(*map(np.hypot.reduce, sizes))

    def _kept(self, found: _ByNode) -> Kept:
        """Terms that cancel cost digits, but are no fault of a graph's.

        A gradient whose terms are all 0 has no size of its own, and takes the largest one's.
        """
        points = self.reference.points.outputs
        largest = max((found[x.node].size for x in points if x.is_gradient), default=0.0)

        def kept(point: Point) -> KeptDigits:
            error, size, uncancelled = found[point.node]
            excused = float(signed_digits(error, uncancelled or largest))
            whole = excused if is_zero(size, uncancelled) else float(signed_digits(error, size))
            return KeptDigits(whole, excused, point.size * self.samples, self.samples)

        return Kept([*map(kept, points)], [], [])


def _name(precision: Precision) -> str:
    """Its label only counts its layer rules."""
    return repr((sorted(precision.keys.items()), precision.layers))
