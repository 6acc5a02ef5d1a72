"""Findings of the optimiser: its state, its updates, its weight decay, and the weights' average."""

import math
from collections.abc import Iterator

import numpy as np

from nnprec.diagnose.naming import number, percent
from nnprec.errors import counted
from nnprec.harm import MOST, SMALL
from nnprec.numerics.formats import FLOAT32
from nnprec.questions.train import remedies
from nnprec.questions.train.findings.evidence import Evidence, Trouble
from nnprec.questions.train.optimizers import decay_rate, settled_step
from nnprec.questions.train.remedies import Cure
from nnprec.questions.train.tallies import LayerStats
from nnprec.results import Severity

_NOTABLE = 0.05  # Adam's second moment is reported if it underflows for this share of weights
_STALLING = 0.2  # a run that falls behind is blamed on a layer that loses this share of updates
_LONG_RUN = 10_000  # steps
_IDLE_DECAY = 1e-3  # a decay that takes less off the weights in a long run is not missed

_WIDER_STATE = "Keep the optimiser's state in a wider format, with {}"
_WIDER_WEIGHTS = "Keep a wider copy of the weights, with {}"


def _by_share(share: float) -> Severity | None:
    """Of a way that the weights should go, and do not. A tenth costs it its one digit."""
    return "error" if share >= MOST else "warning" if share >= SMALL else None


def _is_unbiased(run: Evidence, name: str) -> bool:
    """Stochastic rounding drops most small changes too, but makes up for them."""
    return run.objective.keys[name].rounding == "stochastic"


def broken_state(run: Evidence) -> Iterator[Trouble]:
    for layer, name, stats in run.layers():
        format = run.master(name)
        wider = [remedies.wider_master(_WIDER_STATE, format)]
        if stats.zero_denominators:
            eps = run.problem.train.optimizer.of(name).eps
            message = (
                f"Adam divides by zero at step {run.last.number:,}: in {format.name}, "
                f"a weight's second moment is 0, and so is an eps of {eps:g}"
            )
            cures = wider if eps else [Cure("Give the optimiser an eps above 0")]
            yield Trouble("underflow", "eps", "error", layer, message, cures)
        elif severity := _harm_of_vanished_squares(run, stats):
            message = (
                f"Adam's second moment underflows {format.name} for "
                f"{percent(stats.vanished_squares.value)} of the weights, "
                "whose steps are then divided by eps alone"
            )
            yield Trouble("underflow", "second_moment", severity, layer, message, wider)
        elif stats.state_overflows and not run.exploded:
            message = f"The optimiser's state overflows {format.name}, though the gradient does not"
            yield Trouble("overflow", "optimizer_state", "error", layer, message, wider)


def _harm_of_vanished_squares(run: Evidence, stats: LayerStats) -> Severity | None:
    if run.problem.is_module:  # where eps is the larger anyway, a square is not missed
        return _by_share(stats.overlong.value)
    squares = stats.vanished_squares
    notable = squares.value >= _NOTABLE or run.severity == "error"
    return run.severity if squares.part and notable else None


def lasting_squares(run: Evidence) -> Iterator[Trouble]:
    """It follows from the format and beta alone, so it is said once."""
    if not run.problem.is_module:  # a whole run shows any harm itself
        return
    for layer, name, stats in run.layers():
        if stats.lasting_squares.value >= MOST and not _is_unbiased(run, name):
            format, beta = run.master(name), run.problem.train.optimizer.of(name).betas[1]
            message = (
                f"Adam's second moments cannot decay: in {format.name}, {beta:g} times one "
                "rounds back to it. In a long run they only grow, and the steps get too short"
            )
            cures = [remedies.wider_master(_WIDER_STATE, format)]
            yield Trouble("stagnation", "second_moment", "warning", layer, message, cures)
            return


def lost_updates(run: Evidence) -> Iterator[Trouble]:
    return _lost_in_a_long_run(run) if run.problem.is_module else _lost_in_this_run(run)


def _lost_in_this_run(run: Evidence) -> Iterator[Trouble]:
    """It has gone its whole way, and so shows whether they matter."""
    for layer, name, stats in run.layers():
        stalls = run.behind and stats.lost.value >= _STALLING
        if _is_unbiased(run, name) or not (stalls or stats.lost_distance.value >= SMALL):
            continue
        format, words = run.master(name), _WIDER_WEIGHTS
        message = (
            f"{percent(stats.lost.value)} of its updates are too small "
            f"to change a {format.name} weight"
        )
        if format == run.objective.keys[name].storage:
            words += ", or try --set rounding=stochastic"
        severity: Severity = "error" if stalls else "warning"
        cures = [remedies.wider_master(words, format)]
        yield Trouble("lost_updates", "update", severity, layer, message, cures)


def _lost_in_a_long_run(run: Evidence) -> Iterator[Trouble]:
    """Each module goes by its worst parameter, since a bias at 0 would hide a weight at 1.

    What float32 loses is too small to add up to anything, unless the whole model loses it.
    """
    parameters = run.stats.parameters
    stalled = sum(parameters.values(), LayerStats()).lost_distance.value >= MOST
    worst: dict[str, Trouble] = {}
    for name in sorted(parameters, key=lambda name: parameters[name].lost_distance.value):
        harmless = _is_unbiased(run, name) or (run.master(name).holds(FLOAT32) and not stalled)
        if not harmless and (trouble := _lost_by(run, name)):
            worst[trouble.layer] = trouble
    yield from (worst[layer] for layer in run.stats.layers if layer in worst)


def _lost_by(run: Evidence, name: str) -> Trouble | None:
    stats, format = run.stats.parameters[name], run.master(name)
    size = number(float(np.abs(run.last.weights[name]).mean()))
    if severity := _by_share(stats.lost_distance.value):
        update = stats.lost_distance.whole / stats.lost.whole
        message = (
            f"{percent(stats.lost.value)} of the updates of {name} are too small to change a "
            f"{format.name} weight: they average {update:.1e}, and its weights {size}, "
            f"of which {percent(stats.still.value)} "
            f"never moved in {counted(run.last.number, 'step')}"
        )
    elif stats.lost_later.value >= MOST:
        later = settled_step(run.problem.train.optimizer.of(name))
        message = (
            f"{name} moves now. But as its batches come to disagree, Adam's steps shorten to "
            f"about {later:.1e}. Most of those cannot change {format.name} weights of {size}"
        )
    else:
        return None
    layer, cure = run.problem.layer_of[name], remedies.wider_master(_WIDER_WEIGHTS, format)
    return Trouble("lost_updates", "update", severity or "warning", layer, message, [cure])


def lost_decay(run: Evidence) -> Iterator[Trouble]:
    """Each layer goes by the parameter that a long run should shrink most. A tenth is an error."""
    rates = {
        name: decay_rate(run.problem.train.optimizer.of(name), stats.rms)
        for name, stats in run.stats.parameters.items()
        if stats.lost_decay.value >= MOST and not _is_unbiased(run, name)
    }
    worst: dict[str, str] = {}
    for name in sorted(rates, key=rates.__getitem__, reverse=True):
        worst.setdefault(run.problem.layer_of[name], name)
    for layer in (x for x in run.stats.layers if x in worst):
        name = worst[layer]
        if (shrinking := -math.expm1(-_LONG_RUN * rates[name])) < _IDLE_DECAY:
            continue
        settings, format = run.problem.train.optimizer.of(name), run.master(name)
        how = f"{settings.decay:g} times a weight is too small to change its gradient"
        if settings.type == "adamw":
            how = f"a weight times 1 - {number(rates[name])} rounds back to itself"
        message = (
            f"{percent(run.stats.parameters[name].lost_decay.value)} of the weight decay of {name} "
            f"does nothing: in {format.name}, {how}. Over {_LONG_RUN:,} steps it should take "
            f"{shrinking:.1%} off the weights"
        )
        severity: Severity = "error" if shrinking >= SMALL else "warning"
        cures = [remedies.wider_master(_WIDER_WEIGHTS, format)]
        yield Trouble("lost_decay", "weight_decay", severity, layer, message, cures)


def stuck_average(run: Evidence) -> Iterator[Trouble]:
    """A few steps leave any average near its weights, so this asks what would move it."""
    average, config = run.stats.average, run.problem.train.ema
    if not (average and config):
        return
    for layer, name, stats in run.layers():
        rounding, is_stuck = average.roundings[name], stats.stuck_average.value >= MOST
        share = (stats.stuck_average if is_stuck else stats.slow_average).value
        if share < MOST or rounding.mode == "stochastic":
            continue
        message = (
            f"With a decay of {config.decay:.10g}, {percent(share)} of its "
            f"{rounding.format.name} averages stay as they are, even if their weights are "
            f"{SMALL if is_stuck else SMALL**2:.0%} away"
        )
        severity: Severity = "error" if is_stuck else "warning"
        cures = [remedies.wider_average(rounding.format)]
        yield Trouble("stuck_average", "average", severity, layer, message, cures)
