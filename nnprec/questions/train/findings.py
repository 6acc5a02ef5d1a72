"""What went wrong in a run, each with the options that try its remedy. Root causes come first."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from nnprec.diagnose.hazards import format_at
from nnprec.diagnose.remedies import Setting
from nnprec.diagnose.wording import evidence, largest_value, number, smallest_value
from nnprec.graph.nodes import Role
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.harm import is_broken
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.numerics.norms import all_finite
from nnprec.questions.train.birth import Birth
from nnprec.questions.train.loop import TrainingStep
from nnprec.questions.train.results import Advice, Outcome
from nnprec.questions.train.stats import TrainingStats
from nnprec.results import Code, Severity

_NOTABLE = 0.05  # Adam's second moment is reported if it underflows for this share of weights
_STALLING = 0.2  # a run that falls behind is blamed on a layer that loses this share of updates
_DRAGGING = 0.1  # any run is warned of a layer that loses this share of its updates' total size
_FAINT = 1e-6  # a layer's gradient is noted below this share of the largest layer's
_EXPLOSION = 100.0  # a gradient has exploded at this many times the first step's


@dataclass(frozen=True)
class ScaleTrial:
    """The same run again, with another loss scale."""

    scale: float
    digits: dict[int, float]  # of each layer's gradient
    final_loss: float | None


@dataclass(frozen=True)
class Diagnosis:
    run_stats: TrainingStats
    last: TrainingStep
    outcome: Outcome
    behind: bool  # whether it falls behind float64, even if the outcome is a worse one
    reference_outcome: Outcome
    trial: ScaleTrial | None

    def findings(self) -> list[Advice]:
        causes = [*self._unfit_start(), *self._optimizer_state()]
        causes += self._explosion(explained=bool(causes))
        if birth := self.run_stats.birth:
            causes.append(self._birth(birth))
        if self.outcome == "diverges" and not any(c.severity == "error" for c in causes):
            causes.append(self._unexplained())
        if self.outcome != "diverges":  # divergence makes small gradients and updates irrelevant
            causes += [*self._vanishing(), *self._lost_updates()]
        return sorted(causes, key=lambda each: ("error", "warning", "info").index(each.severity))

    def _advice(
        self, code: Code, severity: Severity, layer: int, message: str, remedy: str, *options: str
    ) -> Advice:
        name = self.run_stats.problem.layers[layer].name
        return Advice(
            code=code,
            severity=severity,
            layer=name,
            message=message,
            remedy=remedy,
            options=options,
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
                remedy = "Start from smaller weights, or use a format with more range"
                yield self._advice("constant_out_of_range", "error", layer, message, remedy)

    def _optimizer_state(self) -> Iterator[Advice]:
        for layer, stats in self.run_stats.layers.items():
            format, option = self._master(layer).name, self._wider_master(layer)
            remedy = f"Keep the optimiser's state in a wider format, with {option}"
            if stats.zero_denominators:
                eps = self.run_stats.problem.train.optimizer.eps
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
        sizes = self.run_stats.sizes
        return self.outcome == "diverges" and not max(sizes) <= _EXPLOSION * sizes[0]

    def _explosion(self, explained: bool) -> Iterator[Advice]:
        if explained or not self._exploded:
            return
        layers, sizes = self.run_stats.layers, self.run_stats.sizes
        layer = max(layers, key=lambda layer: layers[layer].rms)
        peak = number(max(sizes)) if math.isfinite(max(sizes)) else "past float64's range"
        message = f"The gradient's norm grows from {number(sizes[0])} at the first step to {peak}"
        yield self._advice("exploding_gradient", "error", layer, message, *self._calmer(layer))

    def _calmer(self, layer: int) -> tuple[str, ...]:
        """A remedy for divergence, and its options."""
        optimizer = self.run_stats.problem.train.optimizer
        if self.reference_outcome != "diverges" or optimizer.type == "conjugate_gradient":
            option = self._wider_master(layer)
            return f"Try {option}, or a wider dtype", option
        option = f"--learning-rate {optimizer.rate / 10:g}"
        return f"float64 diverges too, so the format is not to blame. Try {option}", option

    def _unexplained(self) -> Advice:
        layer_of, last = self.run_stats.problem.layer_of, self.last
        broken = (layer_of[n] for n, value in last.update.weights.items() if not all_finite(value))
        layer = next(broken, None)
        if layer is None:
            layer, message = max(layer_of.values()), "The loss grows out of bounds"
            return self._advice("exploding_gradient", "error", layer, message, *self._calmer(layer))
        if math.isfinite(self.run_stats.sizes[-1]):
            message = f"The update of step {last.number:,} leaves weights that are not finite"
            return self._advice("invalid", "error", layer, message, *self._calmer(layer))
        message = f"At step {last.number:,} the gradient is not finite, even in float64"
        remedy = "Look for a naive variant, or a norm of values that are all zero"
        return self._advice("invalid", "error", layer, message, remedy)

    def _birth(self, birth: Birth) -> Advice:
        hazard = birth.hazard
        where = "the backward pass" if birth.backward else "the forward pass"
        where += " of the loss" * birth.in_loss
        message = f"{evidence(birth.table, hazard)}, in {where} at step {birth.step:,}"
        if not hazard.too_large:
            format = format_at(birth.table, hazard.node).name
            message += f". It meets a zero or a negative value in {format}, but not in float64"
        code = "exploding_gradient" if birth.backward and hazard.too_large else hazard.code
        ruined = any(is_broken(stats.digits) for stats in self.run_stats.layers.values())
        severity: Severity = "error" if ruined else "warning"
        advice, option = self._more_room(birth)
        remedy = f"{advice}, with {option}"
        return self._advice(code, severity, hazard.node.layer, message, remedy, option)

    def _more_room(self, birth: Birth) -> tuple[str, str]:
        """What would have kept a value finite, and the option for it."""
        node, scale = birth.hazard.node, self.run_stats.objective.loss_scale
        if birth.backward and birth.hazard.too_large and scale > birth.excess:
            lower = max(2.0 ** math.floor(math.log2(scale / birth.excess) - 2), 1)
            return "Lower the loss scale", f"--loss-scale {lower:.0f}"
        if format_at(birth.table, node).largest > FLOAT32.largest / 2:
            return "Scale the data down, or use more range", f"--dtype {FLOAT64.name}"
        if node.op == "cast" and node.role != Role.CONSTANT:
            return "Scale the data down, or use more range", "--dtype bfloat16"
        key = "accumulate" if node.op in ACCUMULATIONS else "compute"
        setting = Setting(key, FLOAT32.name, birth.table.graph.layers[node.layer].name)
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
                yield self._advice("vanishing_gradient", severity, layer, message, *self._scaling())
            elif stats.rms < _FAINT * largest:
                message = (
                    f"Its gradient's RMS is {number(stats.rms)}, against up to {number(largest)}"
                )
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
        before = sum(not is_broken(stats.digits) for stats in self.run_stats.layers.values())
        after = sum(not is_broken(digits) for digits in trial.digits.values())
        remedy = (
            f"Tried: with {option}, {after} of {len(trial.digits)} layers' gradients keep a digit "
            f"or more, against {before} now, and the loss ends at {trial.final_loss:.4g}"
        )
        return remedy + f". The others need {rest}" * (after < len(trial.digits)), option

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
            remedy = f"Keep a wider copy of the weights, with {option}"
            if self._master(layer) == objective.keys[layer].storage:
                remedy += ", or try --set rounding=stochastic"
            severity: Severity = "error" if stalls else "warning"
            yield self._advice("lost_updates", severity, layer, message, remedy, option)


def _percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
