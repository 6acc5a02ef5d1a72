"""Loads `file.py:name`. That runs the file, as importing it would."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from types import ModuleType
from typing import Any

import torch

from nnprec.config.file import PythonName
from nnprec.errors import UserError, nearest
from nnprec.files import reading
from nnprec.frontends.torch.model import TorchModel, failure
from nnprec.frontends.torch.process import TURN
from nnprec.frontends.torch.regions import noting_regions

_MODULE_NAME = "__nnprec_model__"


def load_python(source: PythonName, seed: int) -> TorchModel:
    """Weights that the file draws come from the seed, so that a report repeats."""
    with reading(source.file) as file:
        code, place = file.read(), str(source)
    if b"\0" in code:  # as in UTF-16
        raise UserError("Python cannot read this", place=str(source.file), hint="save it as UTF-8")
    with TURN, _as_script(source), torch.random.fork_rng([]), redirect_stdout(sys.stderr):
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
