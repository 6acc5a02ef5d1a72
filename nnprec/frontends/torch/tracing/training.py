"""Sets up a module's training step: its loss, its targets, and how large a batch is."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nnprec.config.input import InputConfig
from nnprec.config.train import TrainConfig
from nnprec.data.targets import LoadedTargets, load_targets
from nnprec.engine.model import GRADIENT, LOSS_SCALE, TARGETS, Model
from nnprec.engine.witness import RunFailed
from nnprec.errors import UserError, listed
from nnprec.frontends.shared.batching import MAX_MIXED_VALUES, GivenInputs, InputType
from nnprec.frontends.shared.dtypes import FLOAT
from nnprec.frontends.shared.step import as_step, training_step
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model.step import StepFunction, Tensors
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.frontends.torch.real_run.eager import EagerModel
from nnprec.graph.nodes import Graph
from nnprec.graph.noise import Noise
from nnprec.graph.passes import forward_values
from nnprec.numerics.arrays import Shape

_Lower = Callable[[Mapping[str, Shape], int, Mapping[str, Noise]], TorchLowering]
_TRIAL_ROWS = 2  # with which a batch norm runs, and a batch's axis shows
_MOST_INPUT_VALUES = 2**20  # in the first batch that is traced, which shows how large one may be


class StepRequest:
    """`model` is the step, and `types` are all of its inputs'."""

    def __init__(
        self,
        model: TorchModel,
        types: Mapping[str, InputType],
        input: InputConfig,
        train: TrainConfig,
        seed: int,
    ) -> None:
        self._trained = _trained(model)
        self._given, self._train = GivenInputs(types, input, seed, model.place), train
        self._count = self._given.loaded.samples.count
        self._rows = min(train.batch_size or self._given.rows or self._count, self._count)
        step, dtypes = StepFunction(seed), {name: x.dtype for name, x in types.items()}
        inputs, outputs = self._tried(EagerModel(replace(model, step=step), dtypes))
        try:
            step = step.chosen(model.function, inputs, outputs, train)
        except ValueError as error:
            raise UserError(f"the model has no loss: {error}", place=model.place) from None
        assert step.kind
        self.model, self._kind = replace(model, step=step), step.kind
        self.types = {**types, LOSS_SCALE: InputType(FLOAT, ())}
        self._targets: LoadedTargets | None = None
        if step.kind == train.loss:
            shape = tuple(outputs[step.output].shape[1:])
            self._targets = _targets(train, input, self._count, shape)
            self.types[TARGETS] = InputType(self._targets.values.dtype, None)

    def lowered(self, lower: _Lower) -> Model:
        """A batch that nobody chose has all the samples, or else an even part of them that fits."""
        rows, notes, lowered = self._rows, list[str](), cache(partial(self._lowered, lower))
        if not (self._train.batch_size or self._given.rows):
            width = sum(map(math.prod, self._given.shapes(1).values()))
            rows = min(rows, max(_MOST_INPUT_VALUES // width, _TRIAL_ROWS))
            most = MAX_MIXED_VALUES * rows // max(forward_values(lowered(rows).graph), 1)
            rows = self._count // math.ceil(self._count / max(most, _TRIAL_ROWS))
            if rows < self._count:
                notes.append("The samples are too many for one batch; `train.batch_size` sets one.")
        built = lowered(rows)
        step = training_step(self._train, self._kind, rows)
        model = self._given.model(built, [*notes, *self._notes(built.graph)])
        return as_step(model, built.graph, step, self._targets)

    def _lowered(self, lower: _Lower, rows: int) -> TorchLowering:
        shapes = self._given.shapes(rows) | {LOSS_SCALE: ()}
        if self._targets:
            shapes[TARGETS] = rows, *self._targets.values.shape[1:]
        return lower(shapes, 1, self._given.loaded.noise)

    def _tried(self, eager: EagerModel) -> tuple[Tensors, Tensors]:
        """A forward pass shows what the outputs are. Some models take only a whole batch."""

        def run(rows: int) -> tuple[Tensors, Tensors]:
            arrays = self._given.loaded.samples.read(0, rows)
            return eager.tensors({name: arrays[name].real for name in eager.given})

        with suppress(RunFailed):
            return run(min(_TRIAL_ROWS, self._rows))
        try:
            return run(self._rows)
        except RunFailed as failure:
            cause = f"the model fails on its samples: {failure.cause}"
            raise UserError(cause, place=failure.place) from None

    def _notes(self, graph: Graph) -> list[str]:
        notes = []
        if not self.model.modules[""].training:
            notes.append("The module is in eval(), and was left so: call train() for its dropout.")
        if self._train.targets.data is not None and not self._targets:
            notes.append("The model has a loss of its own, so the targets were not used.")
        if unused := [name for name in self._trained if GRADIENT + name not in graph.outputs]:
            notes.append(f"No gradient reaches {listed(unused, 3)}.")
        return notes


def _trained(model: TorchModel) -> list[str]:
    parameters = model.modules[""].named_parameters() if model.modules else ()
    if names := [name for name, x in parameters if x.requires_grad]:
        return names
    hint = "give a torch.nn.Module, some of whose parameters have requires_grad"
    raise UserError("the model has no parameter to train", place=model.place, hint=hint)


def _targets(train: TrainConfig, input: InputConfig, count: int, shape: Shape) -> LoadedTargets:
    """Class numbers are integers, as PyTorch takes them. An output may be one number a sample."""
    found = load_targets(train, input, count, shape or (1,))
    if found.values.shape[1:] == (shape or (1,)):
        return replace(found, values=found.values.reshape(count, *shape))
    return replace(found, values=found.values.astype(np.int64))
