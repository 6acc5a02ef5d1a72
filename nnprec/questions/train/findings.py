"""What went wrong in a run, each with the options that try its remedy. Root causes come first."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from nnprec.graph.nodes import Role
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.norms import all_finite
from nnprec.questions.train.examination import Birth, Examination
from nnprec.questions.train.loop import Step
from nnprec.questions.train.problem import LOSS
from nnprec.questions.train.results import Advice, Outcome
from nnprec.results import Code, Severity

_NOTABLE = 0.05  # of a layer's weights
_STALLING = 0.2  # of a layer's updates, in a run that falls behind
_DRAGGING = 0.1  # of the distance that a layer's weights should have moved
_FAINT = 1e-6  # of the largest layer's gradient
_EXPLOSION = 100.0  # times the first step's gradient


@dataclass(frozen=True)
class ScaleTrial:
    """The same run again, with another loss scale."""

    scale: float
    digits: dict[int, float]  # of each layer's gradient
    final_loss: float | None


@dataclass(frozen=True)
class Diagnosis:
    examination: Examination
    last: Step
    outcome: Outcome
    behind: bool  # float64, whether or not either has learnt
    reference_outcome: Outcome
    trial: ScaleTrial | None

    def findings(self) -> list[Advice]:
        causes = [*self._unfit_start(), *self._optimizer_state()]
        causes += self._explosion(explained=bool(causes))
        if birth := self.examination.birth:
            causes.append(self._birth(birth))
        if self.outcome == "diverges" and not any(c.severity == "error" for c in causes):
            causes.append(self._unexplained())
        if self.outcome != "diverges":  # after which small gradients and steps are beside the point
            causes += [*self._vanishing(), *self._lost_updates()]
        return sorted(causes, key=lambda each: ("error", "warning", "info").index(each.severity))

    def _advice(
        self, code: Code, severity: Severity, layer: int, message: str, remedy: str, *options: str
    ) -> Advice:
        name = self.examination.problem.layers[layer].name
        return Advice(
            code=code,
            severity=severity,
            layer=name,
            message=message,
            remedy=remedy,
            options=options,
        )

    def _master(self, layer: int) -> Format:
        layer_of = self.examination.problem.layer_of
        name = next(name for name in layer_of if layer_of[name] == layer)
        return self.examination.objective.master[name].format

    def _wider_master(self, layer: int) -> str:
        wider = FLOAT64 if self._master(layer).holds(FLOAT32) else FLOAT32
        return f"--master-weights {wider.name}"

    @property
    def _harm(self) -> Severity:
        return "error" if self.behind or self.outcome == "diverges" else "warning"

    def _unfit_start(self) -> Iterator[Advice]:
        for name, layer in self.examination.problem.layer_of.items():
            if not all_finite(self.last.weights[name]):
                format = self._master(layer)
                message = f"{name} starts past {format.name}'s largest value, {format.largest:.5g}"
                remedy = "Start from smaller weights, or use a format with more range"
                yield self._advice("constant_out_of_range", "error", layer, message, remedy)

    def _optimizer_state(self) -> Iterator[Advice]:
        for layer, stats in self.examination.layer_stats.items():
            format, option = self._master(layer).name, self._wider_master(layer)
            remedy = f"Keep the optimiser's state in a wider format, with {option}"
            if stats.zero_denominators:
                eps = self.examination.problem.train.optimizer.eps
                message = (
                    f"Adam divides by zero at step {self.last.number:,}: in {format}, "
                    f"a weight's second moment is 0, and so is an eps of {eps:g}"
                )
                advice = (remedy, option) if eps else ("Give the optimiser an eps above 0",)
                yield self._advice("underflow", "error", layer, message, *advice)
            elif stats.vanished_squares.part and (
                stats.vanished_squares.value >= _NOTABLE or self._harm == "error"
            ):
                message = (
                    f"Adam's second moment underflows {format} for "
                    f"{_percent(stats.vanished_squares.value)} of the weights, "
                    "whose steps are then divided by eps alone"
                )
                yield self._advice("underflow", self._harm, layer, message, remedy, option)
            elif stats.state_overflows and not self._exploded:
                message = f"The optimiser's state overflows {format}, though the gradient does not"
                yield self._advice("overflow", "error", layer, message, remedy, option)

    @property
    def _exploded(self) -> bool:
        sizes = self.examination.sizes
        return self.outcome == "diverges" and not max(sizes) <= _EXPLOSION * sizes[0]

    def _explosion(self, explained: bool) -> Iterator[Advice]:
        if explained or not self._exploded:
            return
        layer_stats, sizes = self.examination.layer_stats, self.examination.sizes
        layer = max(layer_stats, key=lambda layer: layer_stats[layer].rms)
        peak = f"{max(sizes):.2g}" if math.isfinite(max(sizes)) else "past float64's range"
        message = f"The gradient's norm grows from {sizes[0]:.2g} at the first step to {peak}"
        yield self._advice("exploding_gradient", "error", layer, message, *self._calmer(layer))

    def _calmer(self, layer: int) -> tuple[str, ...]:
        """A remedy for divergence, and its options."""
        optimizer = self.examination.problem.train.optimizer
        if self.reference_outcome != "diverges" or optimizer.type == "conjugate_gradient":
            option = self._wider_master(layer)
            return f"Try {option}, or a wider dtype", option
        option = f"--learning-rate {optimizer.rate / 10:g}"
        return f"float64 diverges too, so the format is not to blame. Try {option}", option

    def _unexplained(self) -> Advice:
        layer_of, last = self.examination.problem.layer_of, self.last
        broken = (layer_of[n] for n, value in last.moved.weights.items() if not all_finite(value))
        layer = next(broken, None)
        if layer is None:
            layer, message = max(layer_of.values()), "The loss grows out of bounds"
            return self._advice("exploding_gradient", "error", layer, message, *self._calmer(layer))
        if math.isfinite(self.examination.sizes[-1]):
            message = f"The update of step {last.number:,} leaves weights that are not finite"
            return self._advice("invalid", "error", layer, message, *self._calmer(layer))
        message = f"At step {last.number:,} the gradient is not finite, even in float64"
        remedy = "Look for a naive variant, or a norm of values that are all zero"
        return self._advice("invalid", "error", layer, message, remedy)

    def _birth(self, birth: Birth) -> Advice:
        node, format = birth.node, birth.format
        what = f"a step ({node.op})"
        if node.op == "cast":
            what = "a constant" if node.role == Role.CONSTANT else "a stored value"
        where = "the backward pass" if birth.backward else "the forward pass"
        where += " of the loss" * (self.examination.problem.layers[node.layer].type == LOSS)
        message = f"At step {birth.step:,}, {what} in {where} " + (
            f"reaches {birth.peak:.3g}, and {format.name} ends at {format.largest:.5g}"
            if birth.overflow
            else f"meets a zero or a negative value in {format.name}, but not in float64"
        )
        code: Code = "exploding_gradient" if birth.backward else "overflow"
        ruined = min(stats.digits for stats in self.examination.layer_stats.values()) < 1
        severity: Severity = "error" if ruined else "warning"
        advice, option = self._more_room(birth)
        remedy = f"{advice}, with {option}"
        return self._advice(
            code if birth.overflow else "invalid", severity, node.layer, message, remedy, option
        )

    def _more_room(self, birth: Birth) -> tuple[str, str]:
        """What would have kept a value finite, and the option for it."""
        node, format, scale = birth.node, birth.format, self.examination.objective.loss_scale
        if birth.backward and birth.overflow and scale > birth.excess:
            lower = max(2.0 ** math.floor(math.log2(scale / birth.excess) - 2), 1)
            return "Lower the loss scale", f"--loss-scale {lower:.0f}"
        if format.largest > FLOAT32.largest / 2:
            return "Scale the data down, or use more range", f"--dtype {FLOAT64.name}"
        if node.op == "cast" and node.role != Role.CONSTANT:
            return "Scale the data down, or use more range", "--dtype bfloat16"
        key = "accumulate" if node.op in ACCUMULATIONS else "compute"
        setting = f"layers.{self.examination.problem.layers[node.layer].name}.{key}=float32"
        return "Widen this layer's arithmetic", f"--set {shlex.quote(setting)}"

    def _vanishing(self) -> Iterator[Advice]:
        layer_stats = self.examination.layer_stats
        largest = max(stats.rms for stats in layer_stats.values())
        for layer, stats in layer_stats.items():
            if stats.vanishes:
                keys = self.examination.objective.keys[layer]
                limit = f"the least {keys.storage.name} value is {keys.storage.smallest:.2g}"
                if keys.operands != keys.storage:
                    limit = f"they come from {keys.operands.name} operands"
                message = (
                    f"{_percent(stats.underflow.value)} of its gradients underflow to zero: "
                    f"their RMS is {stats.rms:.2g}, and {limit}"
                )
                severity: Severity = "error" if stats.digits < 1 else self._harm
                yield self._advice("vanishing_gradient", severity, layer, message, *self._scaling())
            elif stats.rms < _FAINT * largest:
                message = f"Its gradient's RMS is {stats.rms:.2g}, against up to {largest:.2g}"
                remedy = (
                    "The network does this in float64 too. Residual connections, norms or "
                    "activations that do not saturate keep gradients alive"
                )
                yield self._advice("vanishing_gradient", "info", layer, message, remedy)

    def _scaling(self) -> tuple[str, ...]:
        """A remedy for underflow, and its options."""
        rest = "a format with more range, or a network that keeps its gradients alive"
        if not (trial := self.trial):
            return (f"No larger --loss-scale helps: it takes {rest}",)
        option = f"--loss-scale {trial.scale:.0f}"
        if trial.final_loss is None:
            return (f"Tried: with {option} the run diverges. Try a smaller scale, or {rest}",)
        before = sum(stats.digits >= 1 for stats in self.examination.layer_stats.values())
        after = sum(digits >= 1 for digits in trial.digits.values())
        remedy = (
            f"Tried: with {option}, {after} of {len(trial.digits)} layers' gradients keep a digit "
            f"or more, against {before} now, and the loss ends at {trial.final_loss:.4g}"
        )
        return remedy + f". The others need {rest}" * (after < len(trial.digits)), option

    def _lost_updates(self) -> Iterator[Advice]:
        objective = self.examination.objective
        for layer, stats in self.examination.layer_stats.items():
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
            remedy = f"Keep a wider copy of the weights, with {option}"
            if self._master(layer) == objective.keys[layer].storage:
                remedy += ", or try --set rounding=stochastic"
            severity: Severity = "error" if stalls else "warning"
            yield self._advice("lost_updates", severity, layer, message, remedy, option)


def _percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
