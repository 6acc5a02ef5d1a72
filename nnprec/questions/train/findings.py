"""How a run turned out, and what went wrong in it, with the options that try each remedy."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnprec.diagnose.ranges import format_at
from nnprec.diagnose.remedies import Setting
from nnprec.diagnose.severity import DIGIT, severity_rank
from nnprec.diagnose.wording import evidence, largest_value, number, smallest_value
from nnprec.graph.nodes import Role
from nnprec.harm import is_broken
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.norms import all_finite
from nnprec.questions.train.optimizers import TrainingStep
from nnprec.questions.train.problem import TrainingProblem
from nnprec.questions.train.results import Advice, Curve, TrainingOutcome
from nnprec.questions.train.stats import SCALE_HEADROOM, FirstNonFinite, TrainingStats
from nnprec.results import Code, Severity

_BLOW_UP = 100.0  # times the first loss
_LEARNING = 1e-4  # a loss beats another only if it is lower by this share
_KEEPING_UP = 0.9  # the loss must fall by this share of what float64's does
_EXCESS = 0.5  # of float64's last loss: a run may end so far above it
_CONVERGED = 1e-8  # an excess over float64's loss is ignored below this share of the first loss

_NOTABLE = 0.05  # Adam's second moment is reported if it underflows for this share of weights
_STALLING = 0.2  # a run that falls behind is blamed on a layer that loses this share of updates
_DRAGGING = 0.1  # any run is warned of a layer that loses this share of its updates' total size
_FAINT = 1e-6  # a layer's gradient is noted below this share of the largest layer's
_EXPLOSION = 100.0  # a gradient has exploded at this many times the first step's


def constant_loss(problem: TrainingProblem) -> float | None:
    """The least loss of an answer that ignores the input. That answer is the targets' mean.

    None where all samples have one target, since then a constant is all there is to learn.
    """
    targets = problem.targets
    if (targets == targets[0]).all():
        return None
    if problem.train.loss == "mse":
        return float(targets.var(0).mean())
    if targets.shape[1:] == problem.output_shape:
        shares = targets.mean(0).reshape(-1, problem.classes)
    else:
        positions = targets.reshape(problem.count, -1).T.astype(int)
        shares = np.array([np.bincount(x, minlength=problem.classes) for x in positions])
        shares = shares / problem.count
    return float(-(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1).mean())  # the entropy


def outcome(curve: Curve, constant: float | None, behind: bool = False) -> TrainingOutcome:
    """To learn is to beat both the first weights and the best constant."""
    first, final = curve.losses[0], curve.final_loss
    if first is None or final is None or final > _BLOW_UP * first > 0:
        return "diverges"
    if not _beats(final, first) or (constant is not None and not _beats(final, constant)):
        return "does_not_learn"
    return "falls_behind" if behind else "learns"


def falls_behind(curve: Curve, reference: Curve, floor: float) -> bool:
    """`floor` is the loss of float64's last weights once rounded: what the format itself costs."""
    first, final, start, goal = (x for c in (curve, reference) for x in (c.losses[0], c.final_loss))
    if first is None or final is None or start is None or goal is None or not _beats(goal, start):
        return False
    if first - final < _KEEPING_UP * (start - goal):
        return True
    return final - goal > max(_EXCESS * goal, DIGIT * abs(floor - goal), _CONVERGED * start)


def _beats(loss: float, other: float) -> bool:
    return loss < (1 - _LEARNING) * other


@dataclass(frozen=True)
class ScaleTrial:
    """The same run again, with another loss scale."""

    scale: float
    digits: dict[int, float]  # of each layer's gradient
    final_loss: float | None


class _NextStep(NamedTuple):
    words: str
    option: str | None = None  # to add to the command, to try it


@dataclass(frozen=True)
class TrainingDiagnosis:
    run_stats: TrainingStats
    last: TrainingStep
    outcome: TrainingOutcome
    behind: bool  # whether it falls behind float64, even if the outcome is a worse one
    reference_outcome: TrainingOutcome
    trial: ScaleTrial | None

    def findings(self) -> list[Advice]:
        causes = [*self._unfit_start(), *self._optimizer_state()]
        causes += self._explosion(explained=bool(causes))
        if first := self.run_stats.non_finite:
            causes.append(self._non_finite(first))
        if self.outcome == "diverges" and not any(c.severity == "error" for c in causes):
            causes.append(self._unexplained())
        if self.outcome != "diverges":  # divergence makes small gradients and updates irrelevant
            causes += [*self._vanishing(), *self._lost_updates()]
        return sorted(causes, key=lambda each: severity_rank(each.severity))

    def _advice(
        self, code: Code, severity: Severity, layer: int, message: str, remedy: _NextStep
    ) -> Advice:
        name = self.run_stats.problem.layers[layer].name
        return Advice(
            code=code,
            severity=severity,
            layer=name,
            message=message,
            remedy=remedy.words,
            options=(remedy.option,) if remedy.option else (),
        )

    def _master(self, layer: int) -> Format:
        layer_of = self.run_stats.problem.layer_of
        name = next(name for name in layer_of if layer_of[name] == layer)
        return self.run_stats.objective.master[name].format

    def _wider_master(self, layer: int) -> str:
        wider = FLOAT64 if self._master(layer).holds(FLOAT32) else FLOAT32
        return f"--master-weights {wider.name}"

    @property
    def _harm(self) -> Severity:
        return "error" if self.behind or self.outcome == "diverges" else "warning"

    def _unfit_start(self) -> Iterator[Advice]:
        for name, layer in self.run_stats.problem.layer_of.items():
            if not all_finite(self.last.weights[name]):
                message = f"{name} starts past {largest_value(self._master(layer))}"
                remedy = _NextStep("Start from smaller weights, or use a format with more range")
                yield self._advice("constant_out_of_range", "error", layer, message, remedy)

    def _optimizer_state(self) -> Iterator[Advice]:
        for layer, stats in self.run_stats.layers.items():
            format, option = self._master(layer).name, self._wider_master(layer)
            wider = _NextStep(
                f"Keep the optimiser's state in a wider format, with {option}", option
            )
            if stats.zero_denominators:
                eps = self.run_stats.problem.train.optimizer.eps
                message = (
                    f"Adam divides by zero at step {self.last.number:,}: in {format}, "
                    f"a weight's second moment is 0, and so is an eps of {eps:g}"
                )
                remedy = wider if eps else _NextStep("Give the optimiser an eps above 0")
                yield self._advice("underflow", "error", layer, message, remedy)
            elif stats.vanished_squares.part and (
                stats.vanished_squares.value >= _NOTABLE or self._harm == "error"
            ):
                message = (
                    f"Adam's second moment underflows {format} for "
                    f"{_percent(stats.vanished_squares.value)} of the weights, "
                    "whose steps are then divided by eps alone"
                )
                yield self._advice("underflow", self._harm, layer, message, wider)
            elif stats.state_overflows and not self._exploded:
                message = f"The optimiser's state overflows {format}, though the gradient does not"
                yield self._advice("overflow", "error", layer, message, wider)

    @property
    def _exploded(self) -> bool:
        sizes = self.run_stats.sizes
        return self.outcome == "diverges" and not max(sizes) <= _EXPLOSION * sizes[0]

    def _explosion(self, explained: bool) -> Iterator[Advice]:
        if explained or not self._exploded:
            return
        layers, sizes = self.run_stats.layers, self.run_stats.sizes
        layer = max(layers, key=lambda layer: layers[layer].rms)
        peak = number(max(sizes)) if math.isfinite(max(sizes)) else "past float64's range"
        message = f"The gradient's norm grows from {number(sizes[0])} at the first step to {peak}"
        yield self._advice("exploding_gradient", "error", layer, message, self._calmer(layer))

    def _calmer(self, layer: int) -> _NextStep:
        """For divergence."""
        optimizer = self.run_stats.problem.train.optimizer
        if self.reference_outcome != "diverges" or optimizer.type == "conjugate_gradient":
            option = self._wider_master(layer)
            return _NextStep(f"Try {option}, or a wider dtype", option)
        option = f"--learning-rate {optimizer.rate / 10:g}"
        return _NextStep(
            f"float64 diverges too, so the format is not to blame. Try {option}", option
        )

    def _unexplained(self) -> Advice:
        layer_of, last = self.run_stats.problem.layer_of, self.last
        broken = (layer_of[n] for n, value in last.update.weights.items() if not all_finite(value))
        layer = next(broken, None)
        if layer is None:
            layer, message = max(layer_of.values()), "The loss grows out of bounds"
            return self._advice("exploding_gradient", "error", layer, message, self._calmer(layer))
        if math.isfinite(self.run_stats.sizes[-1]):
            message = f"The update of step {last.number:,} leaves weights that are not finite"
            return self._advice("invalid", "error", layer, message, self._calmer(layer))
        message = f"At step {last.number:,} the gradient is not finite, even in float64"
        remedy = _NextStep("Look for a naive variant, or a norm of values that are all zero")
        return self._advice("invalid", "error", layer, message, remedy)

    def _non_finite(self, first: FirstNonFinite) -> Advice:
        hazard = first.hazard
        where = "the backward pass" if first.backward else "the forward pass"
        if first.in_loss:
            where += " of the loss"
        message = f"{evidence(first.table, hazard)}, in {where} at step {first.step:,}"
        if not hazard.too_large:
            format = format_at(first.table, hazard.node).name
            message += f". It meets a zero or a negative value in {format}, but not in float64"
        code = "exploding_gradient" if first.backward and hazard.too_large else hazard.code
        ruined = any(is_broken(stats.digits) for stats in self.run_stats.layers.values())
        severity: Severity = "error" if ruined else "warning"
        advice, option = self._more_room(first)
        remedy = _NextStep(f"{advice}, with {option}", option)
        return self._advice(code, severity, hazard.node.layer, message, remedy)

    def _more_room(self, first: FirstNonFinite) -> tuple[str, str]:
        """What would have kept a value finite, and the option for it."""
        node, scale = first.hazard.node, self.run_stats.objective.loss_scale
        if first.backward and first.hazard.too_large and scale > first.excess:
            lower = max(2.0 ** math.floor(math.log2(scale / first.excess / SCALE_HEADROOM)), 1)
            return "Lower the loss scale", f"--loss-scale {lower:.0f}"
        if format_at(first.table, node).largest > FLOAT32.largest / 2:
            return "Scale the data down, or use more range", f"--dtype {FLOAT64.name}"
        if node.op == "cast" and node.role != Role.CONSTANT:
            return "Scale the data down, or use more range", "--dtype bfloat16"
        key = "accumulate" if node.primitive.accumulates else "compute"
        setting = Setting(key, FLOAT32.name, first.table.graph.layers[node.layer].name)
        return "Widen this layer's arithmetic", f"--set {shlex.quote(str(setting))}"

    def _vanishing(self) -> Iterator[Advice]:
        layers = self.run_stats.layers
        largest = max(stats.rms for stats in layers.values())
        for layer, stats in layers.items():
            if stats.vanishes:
                keys = self.run_stats.objective.keys[layer]
                limit = f"against {smallest_value(keys.storage)}"
                if keys.operands != keys.storage:
                    limit = f"and they come from {keys.operands.name} operands"
                message = (
                    f"{_percent(stats.underflow.value)} of its gradients underflow to zero: "
                    f"their RMS is {number(stats.rms)}, {limit}"
                )
                severity: Severity = "error" if is_broken(stats.digits) else self._harm
                yield self._advice("vanishing_gradient", severity, layer, message, self._scaling())
            elif stats.rms < _FAINT * largest:
                message = (
                    f"Its gradient's RMS is {number(stats.rms)}, against up to {number(largest)}"
                )
                remedy = _NextStep(
                    "The network does this in float64 too. Residual connections, norms or "
                    "activations that do not saturate keep gradients alive"
                )
                yield self._advice("vanishing_gradient", "info", layer, message, remedy)

    def _scaling(self) -> _NextStep:
        """For underflow."""
        rest = "a format with more range, or a network that keeps its gradients alive"
        if not (trial := self.trial):
            return _NextStep(f"No larger --loss-scale helps: it takes {rest}")
        option = f"--loss-scale {trial.scale:.0f}"
        if trial.final_loss is None:
            return _NextStep(
                f"Tried: with {option} the run diverges. Try a smaller scale, or {rest}"
            )
        before = sum(not is_broken(stats.digits) for stats in self.run_stats.layers.values())
        after = sum(not is_broken(digits) for digits in trial.digits.values())
        words = (
            f"Tried: with {option}, {after} of {len(trial.digits)} layers' gradients keep a digit "
            f"or more, against {before} now, and the loss ends at {trial.final_loss:.4g}"
        )
        if after < len(trial.digits):
            words += f". The others need {rest}"
        return _NextStep(words, option)

    def _lost_updates(self) -> Iterator[Advice]:
        objective = self.run_stats.objective
        for layer, stats in self.run_stats.layers.items():
            stalls = self.behind and stats.lost.value >= _STALLING
            # Stochastic rounding drops most small updates too, but makes up for them.
            stochastic = objective.keys[layer].rounding == "stochastic"
            if stochastic or not (stalls or stats.lost_distance.value >= _DRAGGING):
                continue
            format, option = self._master(layer).name, self._wider_master(layer)
            message = (
                f"{_percent(stats.lost.value)} of its updates are too small "
                f"to change a {format} weight"
            )
            words = f"Keep a wider copy of the weights, with {option}"
            if self._master(layer) == objective.keys[layer].storage:
                words += ", or try --set rounding=stochastic"
            severity: Severity = "error" if stalls else "warning"
            yield self._advice("lost_updates", severity, layer, message, _NextStep(words, option))


def _percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
