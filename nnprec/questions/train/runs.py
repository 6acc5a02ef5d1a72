"""Trains once in float64 and once in each precision, on the same batches, and compares the runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from nnprec.engine import blas
from nnprec.engine.executor import Progress, silent
from nnprec.files import write_atomically
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import all_finite
from nnprec.precision.caveats import idle_keys, matrix_units
from nnprec.precision.keys import Precision, resolve
from nnprec.questions.train.bootstrap import Sampling, differences, resample, samplings
from nnprec.questions.train.findings import (
    ScaleTrial,
    TrainingDiagnosis,
    constant_loss,
    falls_behind,
    outcome,
)
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import TrainingStep, make_optimizer, steps, steps_in_epoch
from nnprec.questions.train.problem import Params, TrainingProblem
from nnprec.questions.train.results import Curve, TrainedLayer, TrainingReport, TrainingRun
from nnprec.questions.train.stats import TrainingStats, best_loss_scale

_SAMPLED_STEPS = 20  # of a run, at which its gradient is held against float64's


@dataclass(frozen=True)
class _FinishedRun:
    curve: Curve
    last: TrainingStep


def train_in_each(
    problem: TrainingProblem,
    precisions: Sequence[Precision],
    progress: Progress | None = None,
    save: Path | None = None,
) -> TrainingReport:
    """`save` gets the first precision's last weights, as its optimiser holds them."""
    progress = progress or silent
    objectives = [
        Objective(problem, precision, problem.train.first_scale) for precision in precisions
    ]
    ways = samplings(problem)
    # One BLAS thread gives the same bits on any number of cores. Overflows are reported as results.
    with blas.single_threaded(), np.errstate(all="ignore"):
        reference = _train(Objective(problem), partial(progress, "training in float64"))
        constant = constant_loss(problem)
        results = [_run(each, reference, constant, ways, progress) for each in objectives]
    runs, weights = zip(*results, strict=True)
    saved = [_save_weights(save, problem, weights[0])] if save else []
    tables = [each.simulation(problem.rows).table for each in objectives]
    notes = dict.fromkeys(line for x in tables for line in (*idle_keys(x), *matrix_units(x)))
    return TrainingReport(
        name=problem.name,
        samples=problem.count,
        seed=problem.config.seed,
        loss=problem.train.loss,
        epochs=problem.train.epochs,
        batch_size=problem.rows,
        optimizer=str(problem.train.optimizer),
        assumptions=[*problem.assumptions, *notes, *saved],
        constant_loss=None if constant is None else _finite(constant),
        reference=reference.curve,
        runs=list(runs),
        differences=list(differences(runs)),
    )


def _train(
    objective: Objective,
    progress: Callable[[int, int], None],
    run_stats: TrainingStats | None = None,
) -> _FinishedRun:
    """Stops at the first step that leaves a weight that is not finite."""
    problem = objective.problem
    epochs = problem.train.epochs
    total = epochs * steps_in_epoch(problem)
    sampled = set(np.linspace(1, total, _SAMPLED_STEPS).round())
    losses: list[float | None] = []
    for step in steps(make_optimizer(objective), np.arange(problem.count), problem.config.seed):
        if step.epoch > len(losses):
            losses.append(_finite(objective.score(step.weights).loss.item()))
        sound = all(map(all_finite, step.update.weights.values()))
        if run_stats and (step.number in sampled or not sound):
            run_stats.add(step)
        if not sound:
            break
        progress(step.number, total)
    score = objective.score(step.update.weights)
    final = _finite(score.loss.item()) if sound else None
    judged = final is not None and score.classes is not None
    curve = Curve(
        losses=losses + [None] * (epochs - len(losses)),
        final_loss=final,
        accuracy=float(np.mean(score.classes == problem.labels)) if judged else None,
        diverged_in_epoch=step.epoch if final is None else None,
    )
    return _FinishedRun(curve, step)


def _run(
    objective: Objective,
    reference: _FinishedRun,
    constant: float | None,
    ways: Sequence[Sampling],
    progress: Progress,
) -> tuple[TrainingRun, Params]:
    problem, precision = objective.problem, objective.precision
    assert precision
    run_stats = TrainingStats(objective)
    trained = _train(objective, partial(progress, f"training in {precision.dtype}"), run_stats)
    held = objective.held(reference.last.update.weights, problem.config.seed)
    behind = falls_behind(trained.curve, reference.curve, objective.score(held).loss.item())
    verdict = outcome(trained.curve, constant, behind)
    trial = None if verdict == "diverges" else _try_loss_scale(run_stats, progress)
    diagnosis = TrainingDiagnosis(
        run_stats, trained.last, verdict, behind, outcome(reference.curve, constant), trial
    )
    layers = [
        TrainedLayer(
            name=problem.layers[layer].name,
            type=problem.layers[layer].type,
            gradient_rms=_finite(stats.rms),
            gradient_digits=stats.digits if math.isfinite(stats.size) else None,
            gradient_underflow=stats.underflow.value,
            lost_updates=stats.lost.value,
            scaled_gradient_digits=trial.digits[layer] if trial else None,
        )
        for layer, stats in run_stats.layers.items()
    ]
    stage = f"bootstrap in {precision.dtype}"
    run = TrainingRun(
        **vars(trained.curve),
        dtype=precision.dtype,
        label=precision.label,
        precision=resolve(precision.keys).keys(),
        layer_precision={
            glob: resolve(precision.keys_for(glob)).keys() for glob in precision.layers
        },
        master_weights=problem.train.master_weights,
        loss_scale=objective.loss_scale,
        outcome=verdict,
        layers=layers,
        tried_loss_scale=trial.scale if trial else None,
        findings=diagnosis.findings(),
        bootstrap=[
            resample(objective, way, partial(progress, f"{stage}, {number} of {len(ways)}"))
            for number, way in enumerate(ways, 1)
        ],
    )
    return run, trained.last.update.weights


def _try_loss_scale(run_stats: TrainingStats, progress: Progress) -> ScaleTrial | None:
    """Trains again with the most promising scale, if gradients vanish and a larger one helps."""
    own = run_stats.objective
    if not any(stats.vanishes for stats in run_stats.layers.values()):
        return None
    if (scale := best_loss_scale(run_stats)) == own.loss_scale:
        return None
    scaled = TrainingStats(Objective(own.problem, own.precision, scale))
    trained = _train(scaled.objective, partial(progress, "trying a loss scale"), scaled)
    digits = {layer: stats.digits for layer, stats in scaled.layers.items()}
    return ScaleTrial(scale, digits, trained.curve.final_loss)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _save_weights(path: Path, problem: TrainingProblem, trained: Params) -> str:
    """As a file that `--weights` reads. Returns what the report should say of it."""
    if not all(np.isfinite(value).all() for value in trained.values()):
        return f"Nothing was written to {path.name}, because the last weights are not finite."
    tensors = {name: _exact(value) for name, value in {**problem.statistics, **trained}.items()}
    write_atomically(path, safetensors.numpy.save(tensors))
    return f"The last weights were written to {path.name}."


def _exact(value: Array) -> Array:
    """In float32 if that changes nothing. safetensors would scramble any order but C's."""
    with np.errstate(over="ignore"):
        narrow = value.astype(np.float32, order="C")
    return narrow if (narrow == value).all() else value.astype(np.float64, order="C")
