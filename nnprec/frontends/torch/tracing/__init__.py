"""Traces a model in each mode that a job needs, and joins the traces into one graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnprec.config.input import InputConfig
from nnprec.config.train import TrainConfig
from nnprec.data.arrays import is_table
from nnprec.engine.model import LOSS_SCALE, TARGETS, Model
from nnprec.errors import UserError, listed, quoted
from nnprec.frontends.shared.batching import InputType, batched_model
from nnprec.frontends.shared.dtypes import declared_format, is_float
from nnprec.frontends.shared.needs import Modes, Needs
from nnprec.frontends.torch.kernels import KernelTrace, Result, numpy_type
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model.user_model import TorchModel
from nnprec.frontends.torch.real_run.eager import EagerModel
from nnprec.frontends.torch.tracing.stand_in import trace
from nnprec.frontends.torch.tracing.training import StepRequest
from nnprec.graph.nodes import Graph
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Shape
from nnprec.numerics.formats import EXACT, FLOAT32
from nnprec.precision.keys import DECLARED


def traced_model(
    model: TorchModel,
    types: Mapping[str, InputType],
    input: InputConfig,
    seed: int,
    modes: Modes,
    needs: Needs,
    *,
    independent: bool = False,
    train: TrainConfig | None = None,
) -> Model:
    """What a sample is, is found out in one mode, and only then are the others traced."""
    model = replace(model, on_cpu=modes.on_cpu)
    if needs.step:
        step = StepRequest(model, types, input, train or TrainConfig.empty(), seed)
        model = step.model
        tracer = _Tracer(model, step.types, needs.module_outputs)
        found = step.lowered(tracer.lower_base)
    else:
        tracer = _Tracer(model, types, needs.module_outputs)
        found = batched_model(types, tracer.lower_base, input, seed, model.place, independent)
    found = replace(found, name=model.name, fixed=model.fixed)
    if needs.is_settled(found.graph, modes.precisions):
        return found
    names = [
        x for x in dict.fromkeys([model.base_mode, "float32", *modes.names]) if x != EXACT.name
    ]
    has_types = input.data is not None and not is_table(input.data)
    notes = [*tracer.choose_input_types(found, names, modes.input_type, has_types)]
    whole = tracer.lower(found, names, needs.module_outputs)
    witness = replace(
        tracer.eager,
        modes=[*dict.fromkeys([*names, DECLARED])],
        outputs=tracer.output_names,
        graph_with_modules=partial(tracer.graph_with_modules, found, names),
    )
    assumptions = (*found.assumptions, *notes, *_notes(model, whole))
    return replace(found, graph=whole.graph, assumptions=assumptions, witness=witness)


class _Tracer:
    def __init__(self, model: TorchModel, types: Mapping[str, InputType], record: bool) -> None:
        self._model, self._record = model, record
        self._given = {name: x.dtype for name, x in types.items()}
        self._noise: Mapping[str, Noise] = {}
        self.output_names: list[str] = []
        self._traces: dict[tuple[Any, ...], KernelTrace] = {}

    @property
    def eager(self) -> EagerModel:
        return EagerModel(self._model, self._given)

    def lower_base(
        self, shapes: Mapping[str, Shape], rows: int, noise: Mapping[str, Noise], _: object = None
    ) -> TorchLowering:
        """Only a sketch, whose place `lower`'s graph takes."""
        self._noise, mode = noise, self._model.base_mode
        traced = self._trace(mode, tuple(shapes.values()), self._record)
        return TorchLowering({mode: traced}, rows, noise, self._model.place, sketches=True)

    def lower(self, found: Model, modes: list[str], record: bool) -> TorchLowering:
        graph, traces = found.graph, dict[str, KernelTrace]()
        shapes = tuple(graph.nodes[graph.inputs[name]].shape for name in self._given)
        for mode in modes:
            try:
                traces[mode] = self._trace(mode, shapes, record)
            except UserError:
                if not traces or self.eager.runs(found, mode):
                    raise
                traces[mode] = self._as_if_it_ran(traces[modes[0]], mode)
        self.output_names = [*traces[modes[0]].outputs]
        return TorchLowering(traces, graph.rows, self._noise, self._model.place)

    def graph_with_modules(self, found: Model, modes: list[str]) -> Graph:
        return self.lower(found, modes, record=True).graph

    def choose_input_types(
        self, found: Model, modes: list[str], ruled: str | None, has_types: bool
    ) -> Iterator[str]:
        """An input keeps the type that it was given, or that a rule widens it to, if it can.

        Where PyTorch would raise, the user must cast it, and so does nnprec. Gives notes of that.
        """
        floats = [name for name, dtype in self._given.items() if is_float(dtype)]
        floats = [name for name in floats if name not in (TARGETS, LOSS_SCALE)]
        for mode in modes:
            usual, wanted = self._model.running(mode).floats, dict[str, Any]()
            if mode == DECLARED and has_types:
                wanted = {name: getattr(torch, self._given[name].name) for name in floats}
            if ruled and usual and getattr(torch, ruled).itemsize > usual.itemsize:
                wanted = dict.fromkeys(floats, getattr(torch, ruled))
            wanted = {name: x for name, x in wanted.items() if usual and x != usual}
            kept = wanted if self._takes(found, mode, wanted) else {}
            if not kept and len(wanted) > 1:
                for name, dtype in wanted.items():
                    if self._takes(found, mode, kept | {name: dtype}):
                        kept[name] = dtype
            self._model = self._with_inputs(mode, kept)
            if mode == DECLARED and (cast := [name for name in wanted if name not in kept]):
                own = numpy_type(usual).name
                yield f"The module does not take {quoted(cast)} as given, so it gets {own}."

    def _takes(self, found: Model, mode: str, types: Mapping[str, Any]) -> bool:
        eager = EagerModel(self._with_inputs(mode, types), self._given)
        return not types or eager.runs(found, mode)

    def _with_inputs(self, mode: str, types: Mapping[str, Any]) -> TorchModel:
        return replace(self._model, input_types={**self._model.input_types, mode: types})

    def _trace(self, mode: str, shapes: tuple[Shape, ...], record: bool) -> KernelTrace:
        key = mode, shapes, record, *self._model.running(mode).inputs.items()
        if key not in self._traces:
            pairs = zip(self._given.items(), shapes, strict=True)
            inputs = {name: Result(shape, dtype) for (name, dtype), shape in pairs}
            self._traces[key] = trace(self._model, inputs, mode, record)
        return self._traces[key]

    def _as_if_it_ran(self, base: KernelTrace, mode: str) -> KernelTrace:
        """For a mode in which PyTorch raises. The real run reports that, beside these figures."""
        running = self._model.running(mode)
        format = declared_format(numpy_type(running.autocast or running.floats or torch.float32))
        kernels = [replace(x, format=format) if x.format == FLOAT32 else x for x in base.kernels]
        return replace(base, kernels=kernels)


def _notes(model: TorchModel, lowered: TorchLowering) -> list[str]:
    notes = []
    if not model.step and any(module.training for module in model.modules.values()):
        notes.append("The module is in training mode, and was analysed as in eval().")
    if lines := [*dict.fromkeys(Path(x.line).name for x in lowered.forks if x.line)]:
        where = listed(lines, 3)
        notes.append(f"The code at {where} runs only in some dtypes, and not in the reference.")
    return notes
