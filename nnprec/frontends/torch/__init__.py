"""PyTorch models: `exporting` traces one in each mode, and `lowering` builds one graph of those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nnprec.config.input import InputConfig
from nnprec.config.module import HubName, ModuleSource, PythonName
from nnprec.engine.model import Model
from nnprec.errors import UserError, listed, quoted
from nnprec.frontends.shared.batching import InputType, batched_model
from nnprec.frontends.torch.arguments import input_types
from nnprec.frontends.torch.exporting import base_mode, trace
from nnprec.frontends.torch.kernels import KernelTrace, Result
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model import TorchModel
from nnprec.frontends.torch.python_file import load_python
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Shape
from nnprec.numerics.formats import EXACT


def load_torch(
    source: ModuleSource, input: InputConfig, seed: int, modes: Sequence[str], module_outputs: bool
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    if isinstance(source, HubName):
        raise UserError("hf: models are not supported yet", place=str(source))
    if isinstance(source, PythonName):
        model, files = load_python(source, seed), [source.file]
    else:
        name = getattr(source, "__name__", type(source).__name__)
        model, files = TorchModel(source, name, name), []
    types, unused = input_types(model, input)
    found = traced_model(model, types, input, seed, modes, module_outputs)
    notes = [f"The model has no argument for {quoted(unused)}."] * bool(unused)
    return replace(found, assumptions=(*found.assumptions, *notes)), files


def traced_model(
    model: TorchModel,
    types: Mapping[str, InputType],
    input: InputConfig,
    seed: int,
    modes: Sequence[str],
    module_outputs: bool = False,
) -> Model:
    """What a sample is, is found out in one mode, and only then are the others traced."""
    base, noises = base_mode(model), dict[str, Noise]()

    @cache
    def traced(mode: str, *shapes: Shape) -> KernelTrace:
        inputs = {x: Result(shape, types[x].dtype) for x, shape in zip(types, shapes, strict=True)}
        return trace(model, inputs, mode, module_outputs)

    def lower(
        shapes: Mapping[str, Shape], rows: int, noise: Mapping[str, Noise], _: object = None
    ) -> TorchLowering:
        noises.update(noise)
        return TorchLowering({base: traced(base, *shapes.values())}, rows, noise, model.place)

    found = batched_model(types, lower, input, seed, model.place)
    graph = found.graph
    shapes = [graph.nodes[graph.inputs[name]].shape for name in types]
    wanted = dict.fromkeys(mode for mode in (base, "float32", *modes) if mode != EXACT.name)
    whole = TorchLowering({x: traced(x, *shapes) for x in wanted}, graph.rows, noises, model.place)
    notes = (*found.assumptions, *_notes(model, whole))
    return replace(found, name=model.name, graph=whole.graph, assumptions=notes)


def _notes(model: TorchModel, lowered: TorchLowering) -> list[str]:
    notes = []
    if any(module.training for module in model.modules.values()):
        notes.append("The module is in training mode, and was analysed as in eval().")
    if lines := [*dict.fromkeys(Path(x.line).name for x in lowered.forks if x.line)]:
        where = listed(lines, 3)
        notes.append(f"The code at {where} runs only in some dtypes, and not in the reference.")
    return notes
