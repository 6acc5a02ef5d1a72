"""What went wrong in a run, or will in a longer one, with the cures that are worth trying."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from nnprec.diagnose.loss_scale import ScaleRange
from nnprec.diagnose.ranges import format_at
from nnprec.diagnose.remedies.settings import Setting
from nnprec.diagnose.severity import WARNING, severity_rank
from nnprec.diagnose.wording import evidence, largest_value, number, smallest_value
from nnprec.errors import counted
from nnprec.graph.nodes import Layer, Role
from nnprec.harm import FLOOR, SMALL, is_broken
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.norms import all_finite
from nnprec.precision.keys import resolve
from nnprec.questions.train import remedies
from nnprec.questions.train.loop import TakenStep
from nnprec.questions.train.non_finite import FirstNonFinite, born_in_float64
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import settled_step
from nnprec.questions.train.problem import TrainingProblem
from nnprec.questions.train.remedies import Cure
from nnprec.questions.train.results import TrainingOutcome, TrainingPart
from nnprec.questions.train.stats import DAMAGED, SCALE_HEADROOM, LayerStats, TrainingStats
from nnprec.results import Code, Severity

_NOTABLE = 0.05  # Adam's second moment is reported if it underflows for this share of weights
_STALLING = 0.2  # a run that falls behind is blamed on a layer that loses this share of updates
_FAINT = 1e-6  # a layer's gradient is noted below this share of the largest layer's
_EXPLOSION = 100.0  # a gradient has exploded at this many times the first step's
_MOST = 0.5
_LONG_RUN = 10_000  # steps

_WIDER_STATE = "Keep the optimiser's state in a wider format, with {}"
_WIDER_WEIGHTS = "Keep a wider copy of the weights, with {}"


@dataclass(frozen=True)
class ScaleTrial:
    """The same run again, with another loss scale."""

    scale: float
    digits: dict[str, float]  # of each layer's gradient
    final_loss: float | None


@dataclass(frozen=True)
class Trouble:
    """A finding, before its cures have been tried."""

    code: Code
    part: TrainingPart
    severity: Severity
    layer: str
    message: str
    cures: Sequence[Cure]  # the mildest first


def _by_share(share: float) -> Severity | None:
    """Of a way that the weights should go, and do not. A tenth costs it its one digit."""
    return "error" if share >= _MOST else "warning" if share >= SMALL else None


@dataclass(frozen=True)
class TrainingDiagnosis:
    run_stats: TrainingStats
    last: TakenStep
    outcome: TrainingOutcome
    behind: bool  # whether it falls behind float64, even if the outcome is a worse one
    reference_outcome: TrainingOutcome
    scale_range: ScaleRange | None = None
    trial: ScaleTrial | None = None

    def troubles(self) -> list[Trouble]:
        """Root causes first."""
        found = [*self._unfit_start(), *self._clipping(), *self._optimizer_state()]
        found += self._explosion(explained=bool(found))
        found += self._accumulation()
        if first := self.run_stats.non_finite:
            if not (self._problem.is_module and self._exploded):  # which overflows any format
                found += self._non_finite(first)
        elif self.last.skipped and not math.isfinite(self.run_stats.sizes[-1]):
            gradient = self.last.gradient
            found.append(
                self._invalid_in_float64(next(x for x in gradient if not all_finite(gradient[x])))
            )
        if self.outcome == "diverges" and not any(x.severity == "error" for x in found):
            found.append(self._unexplained())
        if self.outcome != "diverges":  # divergence makes small gradients and updates irrelevant
            found += self._vanishing()
            found += self._lost_updates_ahead() if self._problem.is_module else self._lost_updates()
            found += [*self._lost_decay(), *self._stuck_average(), *self._lasting_squares()]
        return sorted(found, key=lambda each: severity_rank(each.severity))

    @property
    def _problem(self) -> TrainingProblem:
        return self.run_stats.problem

    @property
    def _objective(self) -> Objective:
        return self.run_stats.objective

    @property
    def _dtype(self) -> str:
        assert self._objective.precision
        return self._objective.precision.dtype

    def _layers(self) -> Iterator[tuple[str, str, LayerStats]]:
        """Each with the name of its first parameter, which stands for its formats."""
        first = {layer: name for name, layer in reversed(self._problem.layer_of.items())}
        return ((layer, first[layer], stats) for layer, stats in self.run_stats.layers.items())

    def _master(self, name: str) -> Format:
        return self._objective.master[name].format

    def _is_unbiased(self, name: str) -> bool:
        """Stochastic rounding drops most small changes too, but makes up for them."""
        return self._objective.keys[name].rounding == "stochastic"

    @property
    def _harm(self) -> Severity:
        return "error" if self.behind or self.outcome == "diverges" else "warning"

    # Values that are not finite

    def _unfit_start(self) -> Iterator[Trouble]:
        for name, layer in self._problem.layer_of.items():
            if not all_finite(self.last.weights[name]):
                message = f"{name} starts past {largest_value(self._master(name))}"
                cures = [Cure("Start from smaller weights, or use a format with more range")]
                yield Trouble(
                    "constant_out_of_range", "first_weights", "error", layer, message, cures
                )

    @property
    def _exploded(self) -> bool:
        sizes = self.run_stats.sizes
        return self.outcome == "diverges" and not max(sizes) <= _EXPLOSION * sizes[0]

    def _explosion(self, explained: bool) -> Iterator[Trouble]:
        if explained or not self._exploded:
            return
        sizes = self.run_stats.sizes
        layer, name, _ = max(self._layers(), key=lambda each: each[2].rms)
        peak = number(max(sizes)) if math.isfinite(max(sizes)) else "past float64's range"
        message = f"The gradient's norm grows from {number(sizes[0])} at the first step to {peak}"
        yield Trouble("exploding_gradient", "update", "error", layer, message, self._calmer(name))

    def _calmer(self, name: str) -> list[Cure]:
        """For divergence."""
        optimizer = self._problem.train.optimizer
        if self.reference_outcome != "diverges" or optimizer.type == "conjugate_gradient":
            return [remedies.wider_master("Try {}, or a wider dtype", self._master(name))]
        words = "float64 diverges too, so the format is not to blame. Try {}"
        return [remedies.lower_rate(words, optimizer.rate / 10)]

    def _unexplained(self) -> Trouble:
        layer_of, last = self._problem.layer_of, self.last
        name = next((x for x, value in last.update.weights.items() if not all_finite(value)), None)
        if name is None:
            layer, name, _ = [*self._layers()][-1]
            message, cures = "The loss grows out of bounds", self._calmer(name)
            return Trouble("exploding_gradient", "update", "error", layer, message, cures)
        if math.isfinite(self.run_stats.sizes[-1]):
            message = f"The update of step {last.number:,} leaves weights that are not finite"
            return Trouble(
                "invalid", "update", "error", layer_of[name], message, self._calmer(name)
            )
        return self._invalid_in_float64(name)

    def _invalid_in_float64(self, name: str) -> Trouble:
        message = f"At step {self.last.number:,} the gradient is not finite, even in float64"
        words = "Look for a naive variant, or a norm of values that are all zero"
        layer = self._problem.layer_of[name]
        if self._problem.is_module and (born := born_in_float64(self._objective, self.last)):
            layer, side = born.module or born.name, "backward" if born.backward else "forward"
            message += f". That begins with {born.type} in the {side} pass{_of_line(born)}"
            words = "No format helps. `nnprec analyze --gradients` says what to change there"
        return Trouble("invalid", "backward", "error", layer, message, [Cure(words)])

    def _non_finite(self, first: FirstNonFinite) -> Iterator[Trouble]:
        hazard, last = first.hazard, self.last
        layer = first.table.graph.layers[hazard.node.layer]
        where = "the backward pass" if first.backward else "the forward pass"
        if first.in_loss:
            where += " of the loss"
        where += _of_line(layer)
        message = f"{evidence(first.table, hazard)}, in {where} at step {first.step:,}"
        if not hazard.too_large:
            format = format_at(first.table, hazard.node).name
            message += f". It meets a zero or a negative value in {format}, but not in float64"
        code = "exploding_gradient" if first.backward and hazard.too_large else hazard.code
        name = (self._problem.is_module and layer.module) or layer.name
        lower = self._lower_scale(first)
        if last.skipped and lower:  # a dynamic scale will get there by itself
            if self.run_stats.skipped == last.number:
                message += (
                    f". The loss scale is still falling, and skipped {counted(last.number, 'step')}"
                )
                yield Trouble(code, "loss_scale", "warning", name, message, [lower])
            return
        least = min(stats.digits for stats in self.run_stats.layers.values())
        # A module's mask may overflow harmlessly, beside a gradient that is merely rough.
        ruined = last.skipped or least < (DAMAGED if self._problem.is_module else FLOOR)
        part: TrainingPart = "loss_scale" if lower else "backward" if first.backward else "forward"
        cures = [lower] if lower else self._more_room(first, name)
        yield Trouble(code, part, "error" if ruined else "warning", name, message, cures)

    def _lower_scale(self, first: FirstNonFinite) -> Cure | None:
        """If the loss scale is to blame."""
        words, safe = "Lower the loss scale, with {}", self.scale_range
        if not (first.backward and first.hazard.too_large):
            return None
        if safe and (self._problem.is_module or self._objective.is_dynamic):
            fits = first.scale <= safe[1]
            return None if fits else remedies.with_scale(words, remedies.safest_scale(safe))
        if first.scale <= first.excess or self._objective.is_dynamic:
            return None
        lower = 2.0 ** math.floor(math.log2(first.scale / first.excess / SCALE_HEADROOM))
        return remedies.with_scale(words, max(lower, 1))

    def _more_room(self, first: FirstNonFinite, layer: str) -> list[Cure]:
        """What would have kept a value finite."""
        node, words = first.hazard.node, "Scale the data down, or use more range, with {}"
        if self._problem.is_module:
            cures = [remedies.in_float32(layer), *remedies.more_range(self._dtype)]
            return [*cures, remedies.with_dtype("Train in float32, with {}", FLOAT32.name)]
        if format_at(first.table, node).largest > FLOAT32.largest / 2:
            return [remedies.with_dtype(words, FLOAT64.name)]
        if node.op == "cast" and node.role != Role.CONSTANT:
            return [remedies.with_dtype(words, "bfloat16")]
        setting = Setting(
            "accumulate" if node.primitive.accumulates else "compute", "float32", layer
        )
        return [remedies.with_setting("Widen this layer's arithmetic, with {}", setting)]

    # On the way to the optimiser

    def _vanishing(self) -> Iterator[Trouble]:
        largest = max(stats.rms for stats in self.run_stats.layers.values())
        for layer, name, stats in self._layers():
            if stats.vanishes:
                keys = self._objective.keys[name]
                limit = f"against {smallest_value(self._least_format(name))}"
                if keys.operands != keys.storage:
                    limit = f"and they come from {keys.operands.name} operands"
                message = (
                    f"{_percent(stats.underflow.value)} of its gradients underflow to zero: "
                    f"their RMS is {number(stats.rms)}, {limit}"
                )
                severity: Severity = "error" if is_broken(stats.digits) else self._harm
                cures = self._module_scaling() if self._problem.is_module else [self._scaling()]
                yield Trouble("vanishing_gradient", "loss_scale", severity, layer, message, cures)
            elif stats.rms < _FAINT * largest:
                message = (
                    f"Its gradient's RMS is {number(stats.rms)}, against up to {number(largest)}"
                )
                cure = Cure(
                    "The network does this in float64 too. Residual connections, norms or "
                    "activations that do not saturate keep gradients alive"
                )
                yield Trouble("vanishing_gradient", "backward", "info", layer, message, [cure])

    def _least_format(self, name: str) -> Format:
        """Of those that a gradient goes through. Under autocast, its own is not the narrowest."""
        objective = self._objective
        assert objective.precision
        formats = [objective.storage[name].format, objective.sums[name].format]
        if self._problem.is_module:
            formats.append(resolve(objective.precision.keys, FLOAT32).storage)
        return max(formats, key=lambda format: format.smallest)

    def _module_scaling(self) -> list[Cure]:
        cures = [*remedies.more_range(self._dtype)]
        if (safe := self.scale_range) and self.last.scale < safe[0]:
            words = "Raise the loss scale, with {}"
            return [remedies.with_scale(words, remedies.safest_scale(safe)), *cures]
        return cures or [Cure("No larger --loss-scale helps: it takes a format with more range")]

    def _scaling(self) -> Cure:
        rest = "a format with more range, or a network that keeps its gradients alive"
        if not (trial := self.trial):
            return Cure(f"No larger --loss-scale helps: it takes {rest}")
        cure = remedies.with_scale("{}", trial.scale)
        if trial.final_loss is None:
            return Cure(
                f"Tried: with {cure.words} the run diverges. Try a smaller scale, or {rest}"
            )
        before = sum(not is_broken(stats.digits) for stats in self.run_stats.layers.values())
        after = sum(not is_broken(digits) for digits in trial.digits.values())
        words = (
            f"Tried: with {cure.words}, {after} of {len(trial.digits)} layers' gradients keep a "
            f"digit or more, against {before} now, and the loss ends at {trial.final_loss:.4g}"
        )
        if after < len(trial.digits):
            words += f". The others need {rest}"
        return replace(cure, words=words, is_tried=True)

    def _accumulation(self) -> Iterator[Trouble]:
        count = self._problem.train.accumulate_steps
        for layer, name, stats in self._layers():
            total, format = stats.accumulated, self._objective.sums[name].format
            if not total.size or total.digits >= FLOOR + WARNING:
                continue
            code: Code = "stagnation"
            message = (
                f"Adding up the gradients of {counted(count, 'step')} or ranks in {format.name} "
                f"keeps {total.digits:.1f} digits of their sum"
            )
            if not math.isfinite(total.error):
                code = "overflow"
                message = f"The sum over steps or ranks goes past {largest_value(format)}"
            severity: Severity = "error" if is_broken(total.digits) else "warning"
            yield Trouble(
                code, "accumulation", severity, layer, message, [remedies.wider_sum(format)]
            )

    def _clipping(self) -> Iterator[Trouble]:
        if found := self.run_stats.overflown_norm:
            format = self._master(found.largest)
            message = (
                f"At step {found.step:,} the gradient's norm, {number(found.norm)}, is infinite in "
                f"{format.name}, so clipping multiplies every gradient by 0. "
                f"{found.largest} has the greatest part in it"
            )
            cure = remedies.wider_master("Clip wider copies of the gradients, with {}", format)
            layer = self._problem.layer_of[found.largest]
            yield Trouble("overflow", "clipping", "error", layer, message, [cure])

    # In the optimiser

    def _optimizer_state(self) -> Iterator[Trouble]:
        for layer, name, stats in self._layers():
            format = self._master(name)
            wider = [remedies.wider_master(_WIDER_STATE, format)]
            if stats.zero_denominators:
                eps = self._problem.train.optimizer.of(name).eps
                message = (
                    f"Adam divides by zero at step {self.last.number:,}: in {format.name}, "
                    f"a weight's second moment is 0, and so is an eps of {eps:g}"
                )
                cures = wider if eps else [Cure("Give the optimiser an eps above 0")]
                yield Trouble("underflow", "eps", "error", layer, message, cures)
            elif severity := self._harm_of_vanished_squares(stats):
                message = (
                    f"Adam's second moment underflows {format.name} for "
                    f"{_percent(stats.vanished_squares.value)} of the weights, "
                    "whose steps are then divided by eps alone"
                )
                yield Trouble("underflow", "second_moment", severity, layer, message, wider)
            elif stats.state_overflows and not self._exploded:
                message = (
                    f"The optimiser's state overflows {format.name}, though the gradient does not"
                )
                yield Trouble("overflow", "optimizer_state", "error", layer, message, wider)

    def _harm_of_vanished_squares(self, stats: LayerStats) -> Severity | None:
        if self._problem.is_module:  # where eps is the larger anyway, a square is not missed
            return _by_share(stats.overlong.value)
        squares = stats.vanished_squares
        notable = squares.value >= _NOTABLE or self._harm == "error"
        return self._harm if squares.part and notable else None

    def _lasting_squares(self) -> Iterator[Trouble]:
        """It follows from the format and beta alone, so it is said once."""
        for layer, name, stats in self._layers() if self._problem.is_module else ():
            if stats.lasting_squares.value >= _MOST and not self._is_unbiased(name):
                format, beta = self._master(name), self._problem.train.optimizer.of(name).betas[1]
                message = (
                    f"Adam's second moments cannot decay: in {format.name}, {beta:g} times one "
                    "rounds back to it. In a long run they only grow, and the steps get too short"
                )
                cures = [remedies.wider_master(_WIDER_STATE, format)]
                yield Trouble("stagnation", "second_moment", "warning", layer, message, cures)
                return

    def _lost_updates(self) -> Iterator[Trouble]:
        """In a run that has gone its whole way, and so shows whether they matter."""
        for layer, name, stats in self._layers():
            stalls = self.behind and stats.lost.value >= _STALLING
            if self._is_unbiased(name) or not (stalls or stats.lost_distance.value >= SMALL):
                continue
            format, words = self._master(name), _WIDER_WEIGHTS
            message = (
                f"{_percent(stats.lost.value)} of its updates are too small "
                f"to change a {format.name} weight"
            )
            if format == self._objective.keys[name].storage:
                words += ", or try --set rounding=stochastic"
            severity: Severity = "error" if stalls else "warning"
            cures = [remedies.wider_master(words, format)]
            yield Trouble("lost_updates", "update", severity, layer, message, cures)

    def _lost_updates_ahead(self) -> Iterator[Trouble]:
        """Each module goes by its worst parameter, since a bias at 0 would hide a weight at 1.

        What float32 loses is too small to add up to anything, unless the whole model loses it.
        """
        parameters = self.run_stats.parameters
        stalled = sum(parameters.values(), LayerStats()).lost_distance.value >= _MOST
        found: dict[str, Trouble] = {}
        for name in sorted(parameters, key=lambda name: parameters[name].lost_distance.value):
            harmless = self._is_unbiased(name) or (
                self._master(name).holds(FLOAT32) and not stalled
            )
            if not harmless and (trouble := self._lost_updates_of(name, parameters[name])):
                found[trouble.layer] = trouble
        yield from (found[layer] for layer in self.run_stats.layers if layer in found)

    def _lost_updates_of(self, name: str, stats: LayerStats) -> Trouble | None:
        format, size = self._master(name), number(float(np.abs(self.last.weights[name]).mean()))
        if severity := _by_share(stats.lost_distance.value):
            update = stats.lost_distance.whole / stats.lost.whole
            message = (
                f"{_percent(stats.lost.value)} of the updates of {name} are too small to change a "
                f"{format.name} weight: they average {update:.1e}, and its weights {size}, "
                f"of which {_percent(stats.still.value)} "
                f"never moved in {counted(self.last.number, 'step')}"
            )
        elif stats.lost_later.value >= _MOST:
            later = settled_step(self._problem.train.optimizer.of(name))
            message = (
                f"{name} moves now. But as its batches come to disagree, Adam's steps shorten to "
                f"about {later:.1e}. Most of those cannot change {format.name} weights of {size}"
            )
        else:
            return None
        layer, cure = self._problem.layer_of[name], remedies.wider_master(_WIDER_WEIGHTS, format)
        return Trouble("lost_updates", "update", severity or "warning", layer, message, [cure])

    def _lost_decay(self) -> Iterator[Trouble]:
        """It goes by how much a long run should shrink the weights: a tenth is an error."""
        found: dict[str, Trouble] = {}
        for name, stats in self.run_stats.parameters.items():
            settings, format = self._problem.train.optimizer.of(name), self._master(name)
            rate = settings.rate * settings.decay / (1 - settings.momentum)
            shrinking = -math.expm1(-_LONG_RUN * rate)
            if stats.lost_decay.value < _MOST or shrinking < SMALL**3 or self._is_unbiased(name):
                continue
            how = f"{settings.decay:g} times a weight is too small to change its gradient"
            if settings.type == "adamw":
                how = f"a weight times 1 - {number(rate)} rounds back to itself"
            message = (
                f"{_percent(stats.lost_decay.value)} of the weight decay of {name} does nothing: "
                f"in {format.name}, {how}. Over {_LONG_RUN:,} steps it should take "
                f"{shrinking:.1%} off the weights"
            )
            severity: Severity = "error" if shrinking >= SMALL else "warning"
            layer, cures = (
                self._problem.layer_of[name],
                [remedies.wider_master(_WIDER_WEIGHTS, format)],
            )
            found.setdefault(
                layer, Trouble("lost_decay", "weight_decay", severity, layer, message, cures)
            )
        yield from found.values()

    def _stuck_average(self) -> Iterator[Trouble]:
        """A few steps leave any average near its weights, so this asks what would move it."""
        average, config = self.run_stats.average, self._problem.train.ema
        if not (average and config):
            return
        for layer, name, stats in self._layers():
            rounding, is_stuck = average.roundings[name], stats.stuck_average.value >= _MOST
            share = (stats.stuck_average if is_stuck else stats.slow_average).value
            if share < _MOST or rounding.mode == "stochastic":
                continue
            message = (
                f"With a decay of {config.decay:.10g}, {_percent(share)} of its "
                f"{rounding.format.name} averages stay as they are, even if their weights are "
                f"{SMALL if is_stuck else SMALL**2:.0%} away"
            )
            severity: Severity = "error" if is_stuck else "warning"
            cures = [remedies.wider_average(rounding.format)]
            yield Trouble("stuck_average", "average", severity, layer, message, cures)


def _of_line(layer: Layer) -> str:
    return f" of {PurePath(layer.line).name}" if layer.line else ""


def _percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
