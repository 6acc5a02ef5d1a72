"""Trains once in float64 and once in each precision, on the same batches, and compares the runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from nnprec.engine import blas
from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.executor import Progress, silent
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.norms import all_finite
from nnprec.precision.caveats import idle_keys, matrix_units
from nnprec.precision.keys import Precision, resolve
from nnprec.questions.train.bootstrap import Sampling, differences, resample, samplings
from nnprec.questions.train.findings import troubles_of
from nnprec.questions.train.findings.evidence import Evidence, ScaleTrial
from nnprec.questions.train.loop import TakenStep, steps
from nnprec.questions.train.notes import loop_notes
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import make_optimizer
from nnprec.questions.train.outcome import constant_loss, falls_behind, outcome
from nnprec.questions.train.problem import Params, TrainingProblem
from nnprec.questions.train.real_run import RealSteps
from nnprec.questions.train.remedies import Adjustment
from nnprec.questions.train.results import Curve, TrainedLayer, TrainingReport, TrainingRun
from nnprec.questions.train.saving import save_weights
from nnprec.questions.train.scale_search import best_loss_scale
from nnprec.questions.train.stats import TrainingStats
from nnprec.questions.train.tallies import LayerStats
from nnprec.questions.train.trials import Retrial, advice_for

# What a user trains who asks for this dtype, and adds these values of --set.
Variant = Callable[[str, Sequence[str]], tuple[TrainingProblem, Precision]]


@dataclass(frozen=True)
class _Baseline:
    """What every run is held against."""

    curve: Curve  # of the float64 run
    weights: Params | None  # its last, if it went the whole way
    constant: float | None
    steps: int


def train_in_each(
    problem: TrainingProblem,
    precisions: Sequence[Precision],
    variant: Variant,
    real: RealSteps,
    progress: Progress | None = None,
    save: Path | None = None,
) -> TrainingReport:
    """`save` gets the first precision's last weights, as its optimiser holds them."""
    progress = progress or silent
    objectives = [Objective(problem, each, problem.train.first_scale) for each in precisions]
    ways, runs, saved = samplings(problem), list[TrainingRun](), list[Params]()
    # One BLAS thread gives the same bits on any number of cores. Overflows are reported as results.
    with blas.single_threaded(), np.errstate(all="ignore"):
        baseline = _baseline(problem, progress)
        for each in objectives:
            keep = saved.append if save and not runs else None
            run = _run(each, baseline, ways, variant, progress, keep)
            if failure := real.failures.get(run.dtype):
                run = replace(run, findings=[failure, *run.findings])
            runs.append(run)
    written = [save_weights(save, problem, saved[0])] if save else []
    tables = [each.simulation(problem.rows).table for each in objectives]
    notes = dict.fromkeys(line for x in tables for line in (*idle_keys(x), *matrix_units(x)))
    assumptions = [*loop_notes(problem, objectives), *problem.assumptions, *real.notes, *notes]
    return TrainingReport(
        name=problem.name,
        samples=problem.samples,
        seed=problem.config.seed,
        loss=problem.loss,
        epochs=problem.epochs,
        steps=problem.steps,
        batch_size=problem.batch_size,
        is_module=problem.is_module,
        optimizer=str(problem.train.optimizer),
        assumptions=[*assumptions, *written],
        constant_loss=None if baseline.constant is None else _finite(baseline.constant),
        reference=baseline.curve,
        runs=runs,
        differences=list(differences(runs)),
    )


def _baseline(problem: TrainingProblem, progress: Progress) -> _Baseline:
    curve, last = _train(Objective(problem), partial(progress, "training in float64"))
    return _Baseline(
        curve,
        None if problem.is_module else last.update.weights,
        constant_loss(problem),
        problem.steps,
    )


def _train(
    objective: Objective,
    progress: Callable[[int, int], None],
    run_stats: TrainingStats | None = None,
) -> tuple[Curve, TakenStep]:
    """Stops at the first step that leaves a weight that is not finite."""
    problem, total = objective.problem, objective.problem.steps
    losses: list[float | None] = []

    def is_sound(step: TakenStep) -> bool:
        return all(map(all_finite, step.update.weights.values()))

    def ends_with(step: TakenStep) -> bool:
        if step.epoch > len(losses):
            losses.append(_finite(objective.score(step.weights).loss.item()))
        sound = is_sound(step)
        if run_stats:
            run_stats.see(step, sound)
        progress(step.number, total)
        return not sound or step.number == total

    progress(0, total)
    taken = steps(make_optimizer(objective), np.arange(problem.count), problem.config.seed)
    step = next(filter(ends_with, taken))  # a loop's variable would keep the step before in memory
    if run_stats:
        run_stats.finish(step)
    score = objective.score(step.update.weights)
    final = _finite(score.loss.item()) if is_sound(step) else None
    judged = final is not None and score.classes is not None
    curve = Curve(
        losses=losses + [None] * (problem.epochs - len(losses)),
        final_loss=final,
        accuracy=float(np.mean(score.classes == problem.labels)) if judged else None,
        diverged_in_epoch=step.epoch if final is None else None,
    )
    return curve, step


def _observed(
    objective: Objective, baseline: _Baseline, progress: Callable[[int, int], None]
) -> tuple[Curve, Evidence]:
    problem, run_stats = objective.problem, TrainingStats(objective)
    if objective.is_dynamic and problem.chose_steps:  # it might use all of them up in falling
        objective.loss_scale = min(objective.loss_scale, run_stats.highest_first_scale())
    curve, last = _train(objective, progress, run_stats)
    if baseline.weights:
        floor = objective.score(objective.held(baseline.weights, problem.config.seed)).loss.item()
        behind = falls_behind(curve, baseline.curve, floor)
    else:  # a few steps are comparable only if none is missing
        whole = problem.steps == baseline.steps and not run_stats.skipped
        behind = whole and falls_behind(curve, baseline.curve, None)
    verdict, usual = (
        outcome(curve, baseline.constant, behind),
        outcome(baseline.curve, baseline.constant),
    )
    if problem.is_module and verdict == "does_not_learn" and not (behind or last.skipped):
        verdict = "too_short"
    return curve, Evidence(run_stats, last, verdict, behind, usual)


def _run(
    objective: Objective,
    baseline: _Baseline,
    ways: Sequence[Sampling],
    variant: Variant,
    progress: Progress,
    keep: Callable[[Params], None] | None,
) -> TrainingRun:
    problem, precision = objective.problem, objective.precision
    assert precision
    curve, evidence = _observed(
        objective, baseline, partial(progress, f"training in {precision.dtype}")
    )
    evidence = _with_loss_scales(evidence, progress)
    run_stats, trial, troubles = evidence.stats, evidence.trial, troubles_of(evidence)
    if keep:
        keep(evidence.last.update.weights)
    types = {holder.name: holder.type for holder in problem.holders.values()}
    layers = [_figures(name, types[name], x) for name, x in run_stats.layers.items()]
    if trial:
        layers = [replace(x, scaled_gradient_digits=trial.digits[x.name]) for x in layers]
    run = TrainingRun(
        **vars(curve),
        dtype=precision.dtype,
        label=precision.label,
        precision=resolve(precision.keys, FLOAT32).keys(),
        layer_precision={
            glob: resolve(precision.keys_for(glob), FLOAT32).keys() for glob in precision.layers
        },
        master_weights=problem.train.master_weights,
        loss_scale=evidence.last.scale,
        outcome=evidence.outcome,
        layers=layers,
        tried_loss_scale=trial.scale if trial else None,
        findings=[],
        parameters=[
            _figures(name, problem.holders[name].type, stats)
            for name, stats in run_stats.parameters.items()
        ],
        loss_scale_range=evidence.scale_range,
        skipped_steps=run_stats.skipped if objective.is_dynamic else None,
    )
    # A trial must get past the step at which this run broke down.
    broke = [x.step for x in (run_stats.non_finite, run_stats.overflown_norm) if x]
    least = evidence.last.number if run.outcome == "diverges" else max(broke, default=1)
    del evidence, run_stats  # each trial needs as much memory again
    retry = cache(partial(_retry, objective, baseline, least, variant, progress))
    stage = f"bootstrap in {precision.dtype}"
    return replace(
        run,
        findings=advice_for(troubles, retry, problem.is_module),
        bootstrap=[
            resample(objective, way, partial(progress, f"{stage}, {number} of {len(ways)}"))
            for number, way in enumerate(ways, 1)
        ],
    )


def _with_loss_scales(evidence: Evidence, progress: Progress) -> Evidence:
    run_stats, last, diverges = evidence.stats, evidence.last, evidence.outcome == "diverges"
    problem = run_stats.problem
    progress("finding the safe loss scales", 0, 1)
    again = last.skipped or affordable(Allowance.TRAINING_CHECKS, problem.step_work, 1)
    safe = run_stats.scale_range(last if again and not diverges else None)
    tries = not (diverges or problem.is_module or run_stats.objective.is_dynamic)
    return replace(
        evidence, scale_range=safe, trial=_try_loss_scale(run_stats, progress) if tries else None
    )


def _try_loss_scale(run_stats: TrainingStats, progress: Progress) -> ScaleTrial | None:
    """Trains again with the most promising scale, if gradients vanish and a larger one helps."""
    own = run_stats.objective
    if not any(stats.vanishes for stats in run_stats.layers.values()):
        return None
    if (scale := best_loss_scale(run_stats)) == own.loss_scale:
        return None
    scaled = TrainingStats(Objective(own.problem, own.precision, scale))
    curve, _ = _train(scaled.objective, partial(progress, "trying a loss scale"), scaled)
    digits = {layer: stats.digits for layer, stats in scaled.layers.items()}
    return ScaleTrial(scale, digits, curve.final_loss)


def _retry(
    objective: Objective,
    baseline: _Baseline,
    least: int,
    variant: Variant,
    progress: Progress,
    change: Adjustment,
) -> Retrial:
    """A large module gets fewer steps, but no fewer than the `least`."""
    problem, precision = objective.problem, objective.precision
    assert precision
    if not change.train:
        settings = [change.setting] if change.setting else []
        problem, precision = variant(change.dtype or precision.dtype, settings)
    train = change.applied_to(problem.train)
    if problem.is_module:
        fewer = affordable(Allowance.TRAINING_CHECKS, problem.step_work, problem.steps, least)
        train = train.model_copy(update={"steps": fewer})
    changed = Objective(problem.with_train(train), precision, train.first_scale)
    curve, evidence = _observed(changed, baseline, partial(progress, f"trying {change}"))
    if evidence.last.skipped:  # whether that is a trouble depends on the range
        evidence = _with_loss_scales(evidence, progress)
    return Retrial(troubles_of(evidence), changed.problem.steps, curve.final_loss)


def _figures(name: str, type: str, stats: LayerStats) -> TrainedLayer:
    averaged = stats.still_average.whole > 0
    return TrainedLayer(
        name=name,
        type=type,
        gradient_rms=_finite(stats.rms),
        gradient_digits=stats.digits if math.isfinite(stats.gradient.size) else None,
        gradient_underflow=stats.underflow.value,
        lost_updates=stats.lost.value,
        values=int(stats.still.whole),
        lost_distance=_finite(stats.lost_distance.value) or 0.0,
        never_moved=stats.still.value,
        lost_decay=_finite(stats.lost_decay.value) if stats.lost_decay.whole else None,
        accumulated_digits=stats.accumulated.digits if stats.accumulated.size else None,
        average_never_moved=stats.still_average.value if averaged else None,
        stuck_average=stats.stuck_average.value if averaged else None,
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
