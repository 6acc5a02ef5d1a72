"""Writes a run's last weights."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from nnprec.files import write_atomically
from nnprec.numerics.arrays import Array
from nnprec.questions.train.problem import Params, TrainingProblem


def save_weights(path: Path, problem: TrainingProblem, trained: Params) -> str:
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
