"""What some steps of a run show against float64: each parameter's gradient digits, underflows and
lost updates, and the loss scales that would help.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add

import numpy as np

from nnprec.diagnose.loss_scale import ScaleRange, ScaleSurvey
from nnprec.harm import SMALL, is_broken
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, Format
from nnprec.numerics.norms import all_finite
from nnprec.questions.train.average import MovingAverage
from nnprec.questions.train.gradients import mean_gradient, summed
from nnprec.questions.train.loop import TakenStep, batches_by_step, first_weights
from nnprec.questions.train.non_finite import FirstNonFinite, first_non_finite
from nnprec.questions.train.objective import Objective, rounded
from nnprec.questions.train.optimizers import settled_step
from nnprec.questions.train.problem import Params, TrainingBatch
from nnprec.questions.train.tallies import ErrorNorms, LayerStats, Share, norm

_STRAY_ZEROS = 0.005  # a module's gradient with fewer is not worth a pass to find their cause
DAMAGED = 0.3  # a step whose gradient keeps fewer digits is searched for an overflow


@dataclass(frozen=True)
class SampledStep:
    step: TakenStep
    reference: Params  # the float64 gradient, at the same weights
    size: float  # its norm
    underflows: int


@dataclass(frozen=True)
class OverflownNorm:
    """The first time that clipping found the norm of finite gradients to be infinite."""

    step: int
    norm: float
    largest: str  # the parameter with the greatest part in it


class TrainingStats:
    """`see` gets every step of one run, and `finish` then the last."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.problem = objective, objective.problem
        self._floorless = Objective(self.problem, objective.precision, underflow=False)
        self.parameters = {name: LayerStats() for name in self.problem.layer_of}
        self.sizes: list[float] = []  # of the whole float64 gradient, at each sampled step
        self.non_finite: FirstNonFinite | None = None
        self.overflown_norm: OverflownNorm | None = None
        self.skipped = 0
        # A loss scale must not overflow the first of these, and should rescue the second.
        self.largest_gradient: SampledStep | None = None
        self.most_underflows: SampledStep | None = None
        self.average: MovingAverage | None = None
        self._sampled = set(np.linspace(1, self.problem.steps, self.problem.sampled_steps).round())
        self._is_due = False
        self._surveys: dict[int, ScaleSurvey] = {}  # by the rows of a batch
        self._moved: dict[str, Array] = {}
        self._average_moved: dict[str, Array] = {}

    def see(self, step: TakenStep, sound: bool) -> None:
        """A step is `sound` if it leaves finite weights."""
        _note_moves(self._moved, step.weights, step.update.weights)
        if config := self.problem.train.ema:
            self.average = self.average or MovingAverage(self.objective, config, step.weights)
            before = self.average.values
            self.average.add(step.update.weights, step.batches[0].seed)
            _note_moves(self._average_moved, before, self.average.values)
        if (cut := step.clipped) and cut.norm == math.inf and not self.overflown_norm:
            own = {name: float(each) for name, each in cut.true_norms.items()}
            if math.isfinite(whole := math.hypot(*own.values())):
                largest = max(own, key=own.__getitem__)
                self.overflown_norm = OverflownNorm(step.number, whole, largest)
        self.skipped += step.skipped
        self._is_due |= step.number in self._sampled or not sound
        if self._is_due and not step.skipped:
            self._is_due = False
            self._add(step)

    def finish(self, last: TakenStep) -> None:
        if not self.sizes:  # every step was skipped
            self._add(last)
        elif last.skipped:  # perhaps for a reason that no scale can mend
            exact = self._exact(last.weights, last.batches[0])
            self.sizes.append(norm(*exact.values()))
            self.non_finite = self.non_finite or first_non_finite(self.objective, last)
        for name, stats in self.parameters.items():
            stats.still = Share.of_false(self._moved[name])
            if (settings := self.problem.train.optimizer.of(name)).is_adam:
                squares = last.update.state[name][1]
                decayed = rounded(squares * settings.betas[1], self.objective.master[name], 0)
                stats.lasting_squares = Share.of((decayed == squares) & (squares > 0), squares > 0)
            if self.average:
                stats.still_average = Share.of_false(self._average_moved[name])
                stats.stuck_average = Share.of(*self.average.stuck(name, SMALL))
                stats.slow_average = Share.of(*self.average.stuck(name, SMALL**2))

    @cached_property
    def layers(self) -> dict[str, LayerStats]:
        """Once the run has finished."""
        return self._by_layer(self.parameters)

    def digits(self, seen: SampledStep, gradient: Params, scale: float) -> dict[str, float]:
        """By layer, of a gradient at one sampled step."""
        own = {name: LayerStats() for name in self.parameters}
        for name, stats in own.items():
            stats.compare(gradient[name], scale, seen.reference[name])
        return {layer: stats.digits for layer, stats in self._by_layer(own).items()}

    def _by_layer(self, parameters: Mapping[str, LayerStats]) -> dict[str, LayerStats]:
        parts: dict[str, list[LayerStats]] = {}
        for name, layer in self.problem.layer_of.items():
            parts.setdefault(layer, []).append(parameters[name])
        return {layer: reduce(add, each) for layer, each in parts.items()}

    def _add(self, step: TakenStep) -> None:
        reference = mean_gradient(self.problem, step.batches, partial(self._exact, step.weights))
        underflows = self._underflows(step, reference)
        own = {name: LayerStats() for name in self.parameters}
        for name, stats in own.items():
            stats.compare(step.gradient[name], step.scale, reference[name])
            stats.underflow = Share.of(underflows[name], reference[name] != 0)
            if (error := step.summed.errors.get(name)) and math.isfinite(error.size):
                stats.accumulated = ErrorNorms(error.error / step.scale, error.size / step.scale)
            if not step.skipped:
                self._add_update(stats, step, name)
            self.parameters[name] += stats
        self.sizes.append(math.hypot(*(stats.gradient.size for stats in own.values())))
        self._note_sums(step, reference)
        if not self.problem.is_module:  # whose scale comes from its range, with less memory
            count = sum(int(stats.underflow.part) for stats in own.values())
            seen = SampledStep(step, reference, self.sizes[-1], count)
            self.largest_gradient = max(self.largest_gradient or seen, seen, key=lambda x: x.size)
            self.most_underflows = max(
                self.most_underflows or seen, seen, key=lambda x: x.underflows
            )
        least = min(stats.digits for stats in self._by_layer(own).values())
        if not self.non_finite and (least < DAMAGED or (is_broken(least) and self._may_hide())):
            self.non_finite = first_non_finite(self.objective, step)

    def _may_hide(self) -> bool:
        """An overflow that leaves a module's gradients finite. It is sought in the first step."""
        formats = self.objective.simulation(self.problem.rows).table.formats
        return self.problem.is_module and len(self.sizes) == 1 and any(map(is_cramped, formats))

    def _exact(self, weights: Params, batch: TrainingBatch) -> Params:
        """With `snr` it takes the simulation's draws, so only the dtype makes them differ."""
        if self.problem.train.gradient.type == "snr":
            share = 1 / self.problem.train.accumulate_steps
            return self.objective.float64.gradient(weights, batch, share)
        values = self._survey(batch.rows).exact_gradients(self._feed(weights, batch))
        return {name: values[i] for name, i in self.problem.graph(batch.rows).gradients.items()}

    def _underflows(self, step: TakenStep, reference: Params) -> Params:
        """Zeros that more range would prevent, unlike those of cancellation or a ReLU's branch."""
        zeros = {name: (step.gradient[name] == 0) & (reference[name] != 0) for name in reference}
        stray = _STRAY_ZEROS if self.problem.is_module else 0.0
        spared: Params = step.gradient
        if any(np.count_nonzero(each) > stray * each.size for each in zeros.values()):
            spared = summed(self._floorless, step.weights, step.batches, step.scale).gradient
        for name, rounding in self.objective.sums.items():
            least = max(rounding.format.smallest, self.objective.storage[name].format.smallest)
            if zeros[name].any():
                zeros[name] &= (np.abs(reference[name]) * step.scale < least) | (spared[name] != 0)
        return zeros

    def _add_update(self, stats: LayerStats, step: TakenStep, name: str) -> None:
        update, settings = step.update, self.problem.train.optimizer.of(name)
        fall, state = update.falls[name], update.state[name]
        gradient, distance = (step.clipped or step.summed).gradient[name], np.abs(fall)
        # An update is lost too where rate x gradient underflows to 0 inside the optimiser.
        meant = (fall != 0) | ((gradient != 0) & (settings.rate > 0))
        unmoved = update.weights[name] == step.weights[name]
        stats.lost = Share.of(meant & unmoved, meant)
        stats.lost_distance = Share.of(distance * unmoved, distance)
        if name in update.undecayed:
            sizes = np.abs(step.weights[name])
            stats.lost_decay = Share.of(sizes * update.undecayed[name], sizes)
        stats.state_overflows = all_finite(gradient) and not all(map(all_finite, state))
        if settings.is_adam:
            empty, moving = state[1] == 0, state[0] != 0
            stats.vanished_squares = Share.of(moving & empty, moving)
            stats.zero_denominators = int(np.count_nonzero(empty & ~np.isfinite(fall)))
            if stats.vanished_squares.part:  # with its square, no step is much over the rate
                stats.overlong = Share.of(distance[empty & (distance > settings.rate)], distance)
            if self.problem.is_module and not self.objective.master[name].format.holds(FLOAT32):
                stats.lost_later = self._lost_later(step, name, stats.lost.whole)

    def _lost_later(self, step: TakenStep, name: str, count: float) -> Share:
        """With these updates cut to the RMS that Adam's have in a long run."""
        weights, fall = step.weights[name], step.update.falls[name]
        later = settled_step(self.problem.train.optimizer.of(name)) * math.sqrt(count)
        if later < (size := norm(fall)):
            fall = fall * (later / size)
        unmoved = rounded(weights - fall, self.objective.master[name], 0) == weights
        return Share.of(np.abs(fall) * unmoved, np.abs(fall))

    # The loss scales that are safe

    def _survey(self, rows: int) -> ScaleSurvey:
        if rows not in self._surveys:
            self._surveys[rows] = ScaleSurvey(self.objective.simulation(rows))
        return self._surveys[rows]

    def _feed(self, weights: Params, batch: TrainingBatch) -> dict[int, Array]:
        return self.objective.feed(weights, batch, 1 / self.problem.train.accumulate_steps)

    def _note_sums(self, step: TakenStep, reference: Params) -> None:
        """The sum over batches must fit too, and then in the format that the optimiser reads."""
        if step.summed.errors:
            survey = self._survey(self.problem.rows)
            for name, rounding in self.objective.sums.items():
                survey.must_fit(reference[name], rounding.format)
                survey.must_fit(reference[name], self.objective.master[name].format)

    def _first_feed(self) -> dict[int, Array]:
        problem = self.problem
        _, batches = next(batches_by_step(problem, np.arange(problem.count), problem.config.seed))
        return self._feed(first_weights(self.objective), batches[0])

    def highest_first_scale(self) -> float:
        survey = self._survey(self.problem.rows)
        survey.exact_gradients(self._first_feed())
        return survey.high

    def scale_range(self, last: TakenStep | None) -> ScaleRange | None:
        """For the sampled steps. It is confirmed at the first step, and at the `last` if given."""
        if self.problem.train.gradient.type == "snr":  # it has no backward pass
            return None
        feeds, rows = [self._first_feed()], self.problem.rows
        if last and last.batches[0].rows == rows:
            feeds.append(self._feed(last.weights, last.batches[0]))
        if not (found := self._survey(rows).safe_range(feeds)):
            return None
        high = min(survey.high for survey in self._surveys.values())
        return (found[0], high) if found[0] <= high else None


def is_cramped(format: Format) -> bool:
    """Whether float32 has more range to offer."""
    return format.largest < FLOAT32.largest / 2


def _note_moves(moved: dict[str, Array], before: Params, after: Params) -> None:
    for name, value in before.items():
        if name not in moved:
            moved[name] = after[name] != value
        elif not moved[name].all():
            moved[name] |= after[name] != value
