"""PyTorch models: `tracing` makes one graph of a module, and `eager` really runs it."""

import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from nnprec.config.file import HubName, ModuleSource, PythonName
from nnprec.config.input import InputConfig
from nnprec.data.text import needs_text
from nnprec.engine.model import Model
from nnprec.errors import quoted
from nnprec.frontends.shared.needs import Modes, Needs
from nnprec.frontends.torch.arguments import input_types
from nnprec.frontends.torch.model import TorchModel
from nnprec.frontends.torch.process import TURN
from nnprec.frontends.torch.python_file import load_python
from nnprec.frontends.torch.tracing import traced_model


def load_torch(
    source: ModuleSource, input: InputConfig, seed: int, modes: Modes, needs: Needs
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    with TURN:  # another thread may have borrowed the same module
        model, files, notes = load_module(source, seed)
        traced = partial(traced_model, seed=seed, modes=modes, module_outputs=needs.module_outputs)
        if _is_transformers(model.function):
            from nnprec.frontends.torch.hub import model_files
            from nnprec.frontends.torch.huggingface import described, prepare

            ready = prepare(model, input)
            if needs.verdict and ready.reads_text and not input.text:
                raise needs_text(model.place)
            found = traced(ready.model, ready.types, ready.input, independent=True)
            found, unused = described(found, ready), ready.unused
            files += model_files(model.function)
        else:
            input.refuse_text()
            types, unused = input_types(model, input)
            found = traced(model, types, input)
    if unused:
        notes.append(f"The model has no argument for {quoted(unused)}.")
    return replace(found, assumptions=(*found.assumptions, *notes)), files


def load_module(source: ModuleSource, seed: int) -> tuple[TorchModel, list[Path], list[str]]:
    """With its files so far, and notes for the report."""
    if isinstance(source, HubName):
        from nnprec.frontends.torch.hub import load_hub
        from nnprec.frontends.torch.loaded_types import loaded_types

        model, notes = load_hub(source, seed)
        return replace(model, loaded_types=cache(partial(loaded_types, model.function))), [], notes
    if isinstance(source, PythonName):
        return load_python(source, seed), [source.file], []
    name = getattr(source, "__name__", type(source).__name__)
    return TorchModel(source, name, name), [], []


def _is_transformers(function: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # whoever has one has imported it
    return library is not None and isinstance(function, library.PreTrainedModel)
