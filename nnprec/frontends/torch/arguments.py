"""Matches the user's arrays to the arguments that a model takes."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from nnprec.config.input import InputConfig
from nnprec.data.arrays import is_table, only_array, open_data
from nnprec.data.stored import Stored
from nnprec.errors import UserError, nearest, quoted
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.shared.dtypes import FLOAT, real_type
from nnprec.frontends.torch.model import TorchModel

Parameter = inspect.Parameter
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_UNNAMED = "input"


def parameters_of(model: TorchModel) -> Mapping[str, Parameter]:
    """PyTorch's own functions have no signature, and so take anything, in order."""
    function: Any = model.function
    if not isinstance(function, torch.nn.Module):
        return _parameters(function)
    return _of_module(function)


def _of_module(module: Any) -> Mapping[str, Parameter]:
    """A wrapper passes everything on: to the `forward` that it replaces, or to its only child."""
    own = _parameters(module.forward)
    if all(each.kind in _VARIADIC for each in own.values()):
        own = _parameters(MethodType(type(module).forward, module))
    children = [*module.children()]
    passes_on = tuple(each.kind for each in own.values()) == _VARIADIC and len(children) == 1
    return _of_module(children[0]) if passes_on or "_orig_mod" in module._modules else own


def _parameters(function: Any) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {"args": Parameter("args", Parameter.VAR_POSITIONAL)}


def input_types(model: TorchModel, config: InputConfig) -> tuple[dict[str, InputType], list[str]]:
    """In the order of the arguments; and the arrays that no argument takes."""
    parameters = parameters_of(model)
    named = [name for name, each in parameters.items() if each.kind not in _VARIADIC]
    needed = [name for name in named if parameters[name].default is Parameter.empty]
    first = next(iter(named), _UNNAMED)
    if config.data is None or is_table(config.data):
        return {name: InputType(FLOAT, None) for name in needed or [first]}, []

    origin = str(config.data) if isinstance(config.data, Path) else "the data"
    arrays = open_data(config.data, origin)
    chosen = {name: name for name in named if name in arrays}
    if not chosen and len(needed) <= 1 and named and (only := only_array(arrays)) is not None:
        chosen = {first: only}
    elif not named:
        chosen = {name or _UNNAMED: name for name in arrays}
    elif any(each.kind == Parameter.VAR_KEYWORD for each in parameters.values()):
        chosen |= {name: name for name in arrays}
    if missing := [name for name in needed or named[: not chosen] if name not in chosen]:
        cause = f"the model takes {quoted(needed or named)}, and no array is named '{missing[0]}'"
        hint = nearest(missing[0], [*arrays]) or "give the arrays by argument name"
        raise UserError(cause, place=origin if "" not in arrays else model.place, hint=hint)
    try:
        types = {x: _type_of(arrays[key], config) for x, key in chosen.items()}
    except ValueError as error:
        raise UserError(str(error), place=origin) from None
    return types, [name for name in arrays if name not in chosen.values()]


def _type_of(array: Stored, config: InputConfig) -> InputType:
    """An array of one axis has one number for each sample, and reaches the model as it is."""
    is_flat = len(array.shape) == 1 and config.shape is None
    return InputType(real_type(array.dtype), (None,) if is_flat else None)


def call(function: Any, parameters: Mapping[str, Parameter], inputs: Mapping[str, Any]) -> Any:
    """By position for as long as that is possible, since hooks and wrappers expect it."""
    positional, keywords = [], dict(inputs)
    for name, each in parameters.items():
        if each.kind == Parameter.VAR_POSITIONAL:
            positional += [keywords.pop(x) for x in inputs if x not in parameters]
        if name not in keywords or each.kind == Parameter.KEYWORD_ONLY:
            break
        positional.append(keywords.pop(name))
    return function(*positional, **keywords)
