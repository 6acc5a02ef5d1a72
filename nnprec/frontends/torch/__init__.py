"""PyTorch models: from an object, a Python file or the Hub.

`model/` is the user's model, and how it is borrowed. `tracing/` lists its `kernels` in each mode,
and `lowering` makes one graph of them, with `operators/`. `real_run/` runs the model itself.
`huggingface/` knows transformers' models, and only `private` imports PyTorch's private parts.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from nnprec.config.file import GgufName, HubName, ModuleSource, PythonName
from nnprec.config.input import InputConfig
from nnprec.config.train import TrainConfig
from nnprec.data.text import needs_text
from nnprec.engine.model import Model
from nnprec.errors import UserError, nearest, quoted
from nnprec.files import reading
from nnprec.frontends.shared.needs import Modes, Needs
from nnprec.frontends.torch.huggingface.dequantising import dequantised
from nnprec.frontends.torch.huggingface.stored import checkpoint_of
from nnprec.frontends.torch.model.autocast import noting_regions
from nnprec.frontends.torch.model.user_model import TURN, TorchModel, failure, input_types
from nnprec.frontends.torch.tracing import traced_model

_MODULE_NAME = "__nnprec_model__"


def load_torch(
    source: ModuleSource,
    input: InputConfig,
    seed: int,
    modes: Modes,
    needs: Needs,
    train: TrainConfig | None = None,
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    with TURN:  # another thread may have borrowed the same module
        model, files, notes = load_module(source, seed)
        model = dequantised(model)
        checkpoint = checkpoint_of(model.function)
        traced = partial(traced_model, seed=seed, modes=modes, needs=needs, train=train)
        if needs.step and isinstance(source, HubName):
            _set_to_train(model.function)
        if _is_transformers(model.function):
            from nnprec.frontends.torch.huggingface.hub import model_files
            from nnprec.frontends.torch.huggingface.preparing import described, prepare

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
    bits = checkpoint.code_bits
    found = replace(found, checkpoint=checkpoint, quantised=bits is not None, code_bits=bits)
    return replace(found, assumptions=(*found.assumptions, *notes)), files


def load_module(source: ModuleSource, seed: int) -> tuple[TorchModel, list[Path], list[str]]:
    """With its files so far, and notes for the report. The caller holds `TURN`."""
    if isinstance(source, HubName):
        from nnprec.frontends.torch.huggingface.hub import load_hub

        model, notes = load_hub(source, seed)
        return model, [], notes
    if isinstance(source, GgufName):
        from nnprec.frontends.torch.huggingface.hub import load_gguf

        return load_gguf(source.file), [], []
    if isinstance(source, PythonName):
        return _load_python(source, seed), [source.file], []
    name = getattr(source, "__name__", type(source).__name__)
    return TorchModel(source, name, name), [], []


def _set_to_train(module: Any) -> None:
    """transformers loads a model in eval(), and an adapter frozen."""
    module.train()
    if getattr(module, "peft_config", None):
        module.set_adapter(module.active_adapters())


def _is_transformers(function: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # whoever has one has imported it
    return library is not None and isinstance(function, library.PreTrainedModel)


def _load_python(source: PythonName, seed: int) -> TorchModel:
    """Runs the file of `file.py:name`. Its weights are drawn from the seed, and so repeat."""
    with reading(source.file) as file:
        code, place = file.read(), str(source)
    if b"\0" in code:  # as in UTF-16
        raise UserError("Python cannot read this", place=str(source.file), hint="save it as UTF-8")
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _as_script(source), torch.random.fork_rng(gpus), redirect_stdout(sys.stderr):
        torch.manual_seed(seed)
        try:
            with noting_regions():
                found = _named(_run(code, source), source)
                if callable(found) and not isinstance(found, torch.nn.Module):
                    found = _built(found, source)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise failure("the model could not be built", error, place) from None
    if not isinstance(found, torch.nn.Module):
        cause = f"'{source.name}' gives a {type(found).__name__}, and not a torch.nn.Module"
        raise UserError(cause, place=place)
    return TorchModel(found, type(found).__name__, place)


@contextmanager
def _as_script(source: PythonName) -> Iterator[None]:
    """It may import the files beside it, and must not take our options for its own."""
    folder, arguments = str(source.file.absolute().parent), sys.argv
    sys.path.insert(0, folder)
    sys.argv = [str(source.file)]
    try:
        yield
    finally:
        sys.argv = arguments
        sys.path.remove(folder)


def _run(code: bytes, source: PythonName) -> Any:
    sys.modules[_MODULE_NAME] = file = ModuleType(_MODULE_NAME)  # dataclasses look for it there
    file.__file__ = str(source.file.absolute())
    exec(compile(code, source.file, "exec"), vars(file))  # leaves no .pyc
    return file


def _named(file: Any, source: PythonName) -> Any:
    try:
        return reduce(getattr, source.name.split("."), file)
    except AttributeError:
        hint = nearest(source.name, [name for name, x in vars(file).items() if callable(x)])
        cause = f"the file has no '{source.name}'"
        raise UserError(cause, place=str(source.file), hint=hint) from None


def _built(function: Any, source: PythonName) -> Any:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        cause = f"'{source.name}' cannot be called without arguments ({error})"
        hint = "name a module, or a function of no arguments that returns one"
        raise UserError(cause, place=str(source), hint=hint) from None
    return function()
