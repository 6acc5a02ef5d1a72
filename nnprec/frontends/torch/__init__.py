"""PyTorch models: `exporting` traces one in each mode, and `lowering` builds one graph of those."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nnprec.config.input import InputConfig
from nnprec.config.module import HubName, ModuleSource, PythonName
from nnprec.data.text import needs_text
from nnprec.engine.model import Model
from nnprec.errors import listed, quoted
from nnprec.frontends.shared.batching import InputType, batched_model
from nnprec.frontends.shared.needs import Needs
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
    source: ModuleSource, input: InputConfig, seed: int, modes: Sequence[str], needs: Needs
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    model, files, notes = load_module(source, seed)
    if _is_transformers(model.function):
        from nnprec.frontends.torch.hub import model_files
        from nnprec.frontends.torch.huggingface import described, prepare

        ready = prepare(model, input)
        if needs.verdict and ready.reads_text and not input.text:
            raise needs_text(model.place)
        found = traced_model(
            ready.model, ready.types, ready.input, seed, modes, needs.module_outputs
        )
        found, unused = described(found, ready), ready.unused
        files += model_files(model.function)
    else:
        input.refuse_text()
        types, unused = input_types(model, input)
        found = traced_model(model, types, input, seed, modes, needs.module_outputs)
    notes += [f"The model has no argument for {quoted(unused)}."] * bool(unused)
    return replace(found, assumptions=(*found.assumptions, *notes)), files


def load_module(source: ModuleSource, seed: int) -> tuple[TorchModel, list[Path], list[str]]:
    """With its files so far, and notes for the report."""
    if isinstance(source, HubName):
        from nnprec.frontends.torch.hub import load_hub

        model, notes = load_hub(source, seed)
        return model, [], notes
    if isinstance(source, PythonName):
        return load_python(source, seed), [source.file], []
    name = getattr(source, "__name__", type(source).__name__)
    return TorchModel(source, name, name), [], []


def _is_transformers(function: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # whoever has one has imported it
    return library is not None and isinstance(function, library.PreTrainedModel)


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

    independent = _is_transformers(model.function)
    found = batched_model(types, lower, input, seed, model.place, independent)
    graph = found.graph
    shapes = [graph.nodes[graph.inputs[name]].shape for name in types]
    wanted = dict.fromkeys(mode for mode in (base, "float32", *modes) if mode != EXACT.name)
    whole = TorchLowering({x: traced(x, *shapes) for x in wanted}, graph.rows, noises, model.place)
    notes = (*found.assumptions, *_notes(model, whole))
    return replace(found, name=model.name, graph=whole.graph, assumptions=notes, fixed=model.fixed)


def _notes(model: TorchModel, lowered: TorchLowering) -> list[str]:
    notes = []
    if any(module.training for module in model.modules.values()):
        notes.append("The module is in training mode, and was analysed as in eval().")
    if lines := [*dict.fromkeys(Path(x.line).name for x in lowered.forks if x.line)]:
        where = listed(lines, 3)
        notes.append(f"The code at {where} runs only in some dtypes, and not in the reference.")
    return notes
