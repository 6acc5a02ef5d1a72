"""First samples whose reference is not kept, since it is too large, or too costly to compute twice.

Each output, or tile, is compared as the reference gives it. So as many runs as possible *ride* on
one pass, which is the measurement's own if its first batch holds these samples.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np

from nnprec.engine.effort import is_large
from nnprec.engine.program import Program
from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError
from nnprec.harm import FLOOR
from nnprec.measure.batch import Watcher
from nnprec.measure.gradients import is_zero
from nnprec.measure.measurement import Measurement
from nnprec.measure.readings import simulations_of
from nnprec.numerics.arrays import Array, Shape
from nnprec.precision.keys import Precision
from nnprec.precision.modes import has_no_mode, is_native, mode_of, precision_in
from nnprec.reference.judged import JudgedStage, JudgedValues, Rider, tiles_of
from nnprec.reference.model import ReferenceModel
from nnprec.reference.points import Point
from nnprec.witness.first_samples import (
    Departs,
    FirstSamples,
    Kept,
    KeptDigits,
    Norms,
    changed_part,
    first_evaluations,
    outputs_are_huge,
    signed_digits,
)

_MOST_HELD_BYTES = 2**28
_SHORT_JOB = 16  # times the first samples

Measure = Callable[[Sequence[Rider], Sequence[Watcher | None]], Measurement]


@dataclass(frozen=True)
class _Figures:
    """Of one run, by the outputs' nodes."""

    norms: dict[int, Norms] = field(default_factory=dict)
    changed: dict[int, float] = field(default_factory=dict)


class _StoredTiles:
    """A real run's outputs that come in tiles. Gigabytes of them wait in a temporary file."""

    def __init__(self, program: Program, outputs: dict[int, Array], place: str) -> None:
        """It takes them out of `outputs`."""
        self._file = SpooledTemporaryFile(_MOST_HELD_BYTES)  # noqa: SIM115
        finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int, np.dtype[Any], Shape]] = {}
        wholes = {output: outputs.pop(output) for output in program.tiles}
        for index, tile in tiles_of(program):
            x = wholes[tile.whole.index][..., tile.rows, :]
            self._places[index] = self._file.tell(), x.nbytes, x.dtype, x.shape
            try:
                self._file.write(x.tobytes())
            except OSError as error:
                cause = f"its outputs could not be kept in a temporary file ({error.strerror})"
                raise RunFailed(cause, place) from None

    def read(self, tile: int) -> Array:
        start, size, dtype, shape = self._places[tile]
        self._file.seek(start)
        return np.frombuffer(self._file.read(size), dtype).reshape(shape)


class RidingSamples(FirstSamples):
    def __init__(self, reference: ReferenceModel, runs: Sequence[Precision] = ()) -> None:
        """If all the job's `runs` are given, the graph need only be good enough for those."""
        super().__init__(reference)
        self._runs = [*map(_name, runs)]
        self._real: dict[tuple[str, str], _Figures] = {}  # by mode and device
        self._simulated: dict[str, _Figures] = {}  # by `_name`

    def measured_with(
        self, precisions: Sequence[Precision], measure: Measure, simulates: bool
    ) -> Measurement:
        """Takes the real runs that these precisions will ask for, in the same pass if it can."""
        native = [x.keys for x in precisions if is_native(x.keys) and not has_no_mode(x.keys)]
        asked = [(mode_of(keys), keys.get("device")) for keys in native]
        runs = [(mode, self.witness.device_for(device)) for mode, device in asked]
        riders = []
        self.reference.executor.announce("Running the model")
        for mode, device in dict.fromkeys([(self.witness.modes[0], "cpu"), *runs]):
            with suppress(RunFailed, UserError):  # which is raised again when it is asked for
                riders.append(self._real_rider(mode, device))
        plain = {_name(x): x for x in (precision_in(*each) for each in asked) if simulates}
        if not (self.reference is self.whole and self.whole.takes_riders(len(self.evaluations))):
            self._pass([*riders, *map(self._simulated_rider, plain.values())])
            return measure((), ())
        watchers = [self._watcher(x) if plain.pop(_name(x), None) else None for x in precisions]
        riders += map(self._simulated_rider, plain.values())
        return measure(riders, watchers if simulates else ())

    def of_real(self, mode: str, device: str) -> Kept:
        if (mode, device) not in self._real:
            self._pass([self._real_rider(mode, device)])
        return self._kept(self._real[mode, device])

    def of_simulated(self, precision: Precision) -> Kept:
        if _name(precision) not in self._simulated:
            self._pass([self._simulated_rider(precision)])
        return self._kept(self._simulated[_name(precision)])

    def most_simulated(self) -> list[float]:
        if not self._runs or not self._simulated.keys() >= {*self._runs}:
            return super().most_simulated()
        parts = [[x.part for x in self._kept(self._simulated[run]).outputs] for run in self._runs]
        return [*np.max(parts, 0, initial=FLOOR)]  # a wrong graph may be why they are broken

    def _real_rider(self, mode: str, device: str) -> Rider:
        values, found = dict(self.real(mode, device)), _Figures()
        tiles = _StoredTiles(self.reference.program, values, self.witness.place)
        self._real[mode, device] = found

        def ride(stage: JudgedStage) -> None:
            for index, truth in stage.judged.items():
                if truth.tile or index in values:
                    self._add(found, truth, tiles.read(index) if truth.tile else values.pop(index))

        return ride

    def _simulated_rider(self, precision: Precision) -> Rider:
        (simulation,) = simulations_of(self.reference, [precision])
        walk, watch = simulation.walk(self.feed, 0), self._watcher(precision)

        def ride(stage: JudgedStage) -> None:
            outputs = stage.judged.keys() & self._nodes
            walk.advance(stage.stage, outputs, lambda i, value: watch(stage.judged[i], value))

        return ride

    def _watcher(self, precision: Precision) -> Watcher:
        found = self._simulated[_name(precision)] = _Figures()
        return partial(self._add, found)

    @np.errstate(all="ignore")
    def _pass(self, riders: Sequence[Rider]) -> None:
        reference = self.reference
        for stage in reference.judge(reference.trace(self.feed), reference.points.all_output_nodes):
            for ride in riders:
                ride(stage)

    def _add(self, found: _Figures, truth: JudgedValues, value: Array) -> None:
        if truth.node.index not in self._nodes:
            return
        index, count, rows = truth.whole.index, len(self.evaluations), self.reference.graph.rows
        truth = truth.of_first(count, rows)
        value = value if truth.node.constant else value[:count]
        if index in (point.node for point in self.reference.points.integer_outputs):
            found.changed[index] = changed_part(truth, value)
            return
        own, before = self._norms(truth, value), found.norms.get(index)
        found.norms[index] = Norms(*map(np.hypot, before, own)) if before else own

    def _kept(self, found: _Figures) -> Kept:
        points = self.reference.points
        outputs = [self._digits(found.norms[x.node], x.size) for x in points.outputs]
        return self._with_integers(outputs, [found.changed[x.node] for x in points.integer_outputs])


class FirstBatches(RidingSamples):
    """Of a training step."""

    def first_departure(self, precision: Precision, device: str, departs: Departs) -> str:
        """The owner of the first gradient that departs, in the order of the backward pass."""
        graph, points = self.reference.graph, self.reference.points.outputs
        with suppress(RunFailed, UserError):
            both = self.of_real(mode_of(precision.keys), device), self.of_simulated(precision)
            each = zip(points, *(x.outputs for x in both), strict=True)
            if found := [x.node for x, real, ours in each if x.is_gradient and departs(real, ours)]:
                return str(graph.layers[graph.nodes[min(found)].layer].module)
        return ""

    def _kept(self, found: _Figures) -> Kept:
        """Terms that cancel cost digits, but are no fault of a graph's.

        A gradient whose terms are all 0 has no size of its own, and takes the largest one's.
        """
        points = self.reference.points.outputs
        totals = {index: [*map(np.hypot.reduce, x[:3])] for index, x in found.norms.items()}
        largest = max((totals[x.node][1] for x in points if x.is_gradient), default=0.0)

        def kept(point: Point) -> KeptDigits:
            error, size, uncancelled = totals[point.node]
            excused = float(signed_digits(error, uncancelled or largest))
            whole = excused if is_zero(size, uncancelled) else float(signed_digits(error, size))
            return KeptDigits(whole, excused, point.size * self.samples, self.samples)

        return Kept([*map(kept, points)], [], [])


def riding_samples(
    reference: ReferenceModel, runs: Sequence[Precision] = ()
) -> RidingSamples | None:
    """None if the model has no real run, or is better confirmed by a pass of its own.

    That costs little beside a small or a long job, and shows a wrong graph before the work starts.
    """
    model = reference.model
    if not model.witness:
        return None
    if outputs_are_huge(reference):
        return (FirstBatches if model.step else RidingSamples)(reference, runs)
    count = first_evaluations(reference)
    is_short = model.evaluations <= _SHORT_JOB * count and is_large(reference.program)
    return RidingSamples(reference) if is_short and reference.takes_riders(count) else None


def _name(precision: Precision) -> str:
    """Its label only counts its layer rules."""
    return repr((sorted(precision.keys.items()), precision.layers))
