"""What a training step is given, whichever front end builds it: batches, and targets or none."""

import math
import zlib
from dataclasses import replace

import numpy as np

from nnprec.config.train import TrainConfig
from nnprec.data.draws import generator
from nnprec.data.targets import LoadedTargets
from nnprec.engine.batches import Batches
from nnprec.engine.model import TARGETS, Model, StoredSamples
from nnprec.errors import counted
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array, Shape
from nnprec.results import LossKind, TrainingStep


def batch_size(train: TrainConfig, count: int) -> int:
    return min(train.batch_size or count, count)


def training_step(train: TrainConfig, loss: LossKind, rows: int) -> TrainingStep:
    if loss == "projection" and "loss" in train.model_fields_set and train.is_option("loss"):
        raise train.mistake("loss", "this loss needs targets", "add --train targets=FILE")
    dynamic = train.loss_scale == "dynamic"
    return TrainingStep(loss=loss, batch_size=rows, loss_scale=train.first_scale, dynamic=dynamic)


def projection(seed: int, output: str, shape: Shape) -> Array:
    """The gradient that an output gets where there is no loss. Its norm is about 1."""
    values = generator(seed, f"projection of {output}").standard_normal(shape)
    return np.asarray(values / math.sqrt(max(values.size, 1)), np.float32)


def as_step(
    model: Model, graph: Graph, step: TrainingStep, targets: LoadedTargets | None = None
) -> Model:
    """`model` has the samples, and `graph` is a step on one batch of them."""
    given = StoredSamples({TARGETS: targets.values}) if targets else None
    batches = Batches(model.samples, step.batch_size, given, step.loss_scale)
    if targets:  # a baseline is held to the same ones
        checksum = zlib.crc32(np.ascontiguousarray(targets.values, np.float64).data)
        model = replace(model, fingerprint=f"{model.fingerprint}-{checksum:08x}")
    notes = [*model.assumptions, *(targets.assumptions if targets else ())]
    if spare := model.samples.count % step.batch_size:
        notes.append(f"The batches leave out the last {counted(spare, 'sample')}.")
    if model.box:
        notes.append("`input.range` was not searched: the gradients are those of the samples.")
    return replace(
        model,
        graph=replace(graph, rows=1),
        samples=batches,
        assumptions=tuple(notes),
        calibration=None,  # a training run's scales follow its values
        output_kinds={},
        features=(),
        box=None,
        step=step,
    )
