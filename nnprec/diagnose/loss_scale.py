"""The loss scales at which no gradient of a training step overflows, and underflow does no harm.

A backward pass is linear in the scale. So one float64 pass shows the largest scale that fits, and
underflow's error, which goes as 1 / scale, leads to the least in a simulated pass or two.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from nnprec.diagnose.ranges import without_floor
from nnprec.engine.batches import with_loss_scale
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import LOSS, LOSS_SCALE, Model
from nnprec.engine.program import Program
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulation
from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Node
from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.numerics.norms import all_finite, norms, peak
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table, range_limits
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner

ScaleRange = tuple[float, float]
Feed = Mapping[int, Array]

_LEAST, _MOST = 2.0**-126, 2.0**127  # a scale is a float32
_MARGIN = 1.125  # a simulated value may be this much larger than float64's
_HALVINGS = 2  # of a largest scale that its simulation does not confirm
_IDLE = 2.0**-20  # a least scale below this is no one's concern, and so is not confirmed
_SPREAD = 2.0**10  # between a step's RMS and its least values that count, which a CPU may flush
_ROOMY = 2.0**32  # a format with this much more range than another never runs out first
_PROBE = 16  # the first probe puts a typical step this far under the normal numbers
_TOLERATED = 2.0  # underflow may multiply a gradient's error by this, which costs 0.3 digits


def loss_scale_range(model: Model, precision: Precision) -> ScaleRange | None:
    """The least and the largest safe power of two for a step. None if no scale is safe."""
    program, scale = Program(model.graph), model.graph.inputs[LOSS_SCALE]
    table = build_table(model.graph, precision, dynamic=True)
    survey = ScaleSurvey(Simulation(program, table, model.seed))

    def feed(batch: int) -> Feed:
        given = exact_inputs(model.feed(range(batch, batch + 1)))
        return {**given, scale: np.ones_like(given[scale])}

    for batch in range(1, affordable(Allowance.PREDICTION, program.work, model.evaluations)):
        survey.exact_gradients(feed(batch))
    return survey.safe_range([feed(0)])


def with_settled_scale(model: Model, precisions: Sequence[Precision]) -> Model:
    """A dynamic scale falls until nothing overflows, and grows back. Runs share the least."""
    if not (model.step and model.step.dynamic):
        return model
    ranges = [found for each in precisions if (found := loss_scale_range(model, each))]
    grown = max([model.step.loss_scale, *(low for low, _ in ranges)])
    return with_loss_scale(model, min([grown, *(high for _, high in ranges)]))


class ScaleSurvey:
    """In each feed, the input `LOSS_SCALE` has the value that it takes at a loss scale of 1."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, graph = simulation, simulation.program.graph
        self._scale = graph.inputs[LOSS_SCALE]
        self._gradients = {index for name, index in graph.outputs.items() if name != LOSS}
        self._constants = ReferenceRunner(simulation.program, FLOAT64).constants
        scaled = downstream(graph.nodes, [self._scale])
        limits = {i: x for i, x in range_limits(simulation.table).items() if i in scaled}
        room = _ROOMY * min(limits.values(), default=0.0)
        rules = simulation.table.rules
        self._formats = {i: rules[i].rounding.format for i in limits if limits[i] <= room}
        self._highest = _MOST
        self._normal_at: dict[int, float] = {}  # the scale at which a step's RMS is a normal number

    def exact_gradients(self, feed: Feed) -> dict[int, Array]:
        """By node, in float64. The survey takes in the magnitudes on the way."""

        def step(node: Node, args: list[Array]) -> Array:
            value = FLOAT64.step(node, args)
            if (format := self._formats.get(node.index)) and value.size:
                self.must_fit(value, format)
                if rms := float(norms(value)[0]) / math.sqrt(value.size):
                    before = self._normal_at.get(node.index, 0.0)
                    self._normal_at[node.index] = max(before, format.smallest_normal / rms)
            return value

        steps = self._simulation.steps_between(feed, self._gradients)
        values = evaluate(steps, step, feed, self._gradients, self._constants)
        return {index: values[index] for index in self._gradients}

    def must_fit(self, values: Array, format: Format) -> None:
        """These values, at a scale of 1, are held in this format."""
        if size := peak(values):
            self._highest = min(self._highest, format.largest / (_MARGIN * size))

    def safe_range(self, feeds: Sequence[Feed]) -> ScaleRange | None:
        """It is confirmed on these feeds, and leaves room for all the magnitudes seen so far."""
        low = _LEAST
        for feed in feeds:
            if (least := self._least_scale(feed)) is None:
                return None
            low = max(low, least)
        return (low, self.high) if low <= self.high else None

    @property
    def high(self) -> float:
        """The largest scale at which all the magnitudes so far fit."""
        return _power_below(max(self._highest, _LEAST))

    def _least_scale(self, feed: Feed) -> float | None:
        exact = self.exact_gradients(feed)
        normal = max(self._normal_at.values(), default=0.0)
        enough = _power_above(min(max(_SPREAD * normal, _LEAST), _MOST))
        if enough < _IDLE:
            return None if self._at_the_top(self._simulation, feed, {}) is None else enough
        if (ordinary := self._at_the_top(self._floorless(), feed, exact)) is None:
            return None
        # A gradient that is all noise, since its true value is 0, has nothing to lose.
        unit = max((10**-format.digits for format in self._formats.values()), default=0.0)
        ordinary = {index: max(error, unit / 2) for index, error in ordinary.items() if error < 1}
        scale = min(_power_above(max(median(self._normal_at.values()) / _PROBE, _LEAST)), self.high)
        while (errors := self._errors(self._simulation, feed, scale, exact)) is not None:
            growth = max((errors[index] / error for index, error in ordinary.items()), default=1.0)
            if growth <= _TOLERATED:
                return scale
            if scale == self.high:  # the best that there is, unless it breaks a gradient
                broken = any(errors[i] > max(SMALL, _TOLERATED * x) for i, x in ordinary.items())
                return None if broken else scale
            # Underflow's error adds to the ordinary one in squares.
            needed = math.sqrt((growth**2 - 1) / (_TOLERATED**2 - 1))
            scale = min(_power_above(scale * needed), self.high)
        return None

    def _floorless(self) -> Simulation:
        table = self._simulation.table
        rules = {**table.rules, **{i: without_floor(table.rules[i]) for i in self._formats}}
        return replace(self._simulation, table=replace(table, rules=rules))

    def _at_the_top(
        self, simulation: Simulation, feed: Feed, exact: Mapping[int, Array]
    ) -> dict[int, float] | None:
        """The errors at the largest scale, which it lowers if the simulation overflows there."""
        for _ in range(_HALVINGS + 1):
            if (errors := self._errors(simulation, feed, self.high, exact)) is not None:
                return errors
            self._highest /= 2
        return None

    def _errors(
        self, simulation: Simulation, feed: Feed, scale: float, exact: Mapping[int, Array]
    ) -> dict[int, float] | None:
        """The relative errors of the `exact` gradients. None if any gradient is not finite."""
        scaled = {**feed, self._scale: feed[self._scale] * scale}
        found = simulation.compute(scaled, self._gradients, simulation.seed)
        if not all(all_finite(found[index]) for index in self._gradients):
            return None
        return {
            index: float(norms(FLOAT64.lift(found[index]) / scale - true)[0] / size)
            for index, true in exact.items()
            if (size := norms(true)[0])
        }


def _power_below(value: float) -> float:
    return math.ldexp(1.0, math.frexp(value)[1] - 1)


def _power_above(value: float) -> float:
    below = _power_below(value)
    return below if below == value else 2 * below
