"""The user's model: what it takes and gives, and where in its code it went wrong."""

import contextlib
import dataclasses
import inspect
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from inspect import Parameter
from itertools import count
from pathlib import Path
from threading import RLock
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from nnprec.config.input import InputConfig
from nnprec.data.arrays import GIVEN_DATA, is_table, only_array, open_data
from nnprec.data.stored import Stored
from nnprec.engine.model import LOSS_SCALE, TARGETS
from nnprec.errors import UserError, nearest, quoted
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.shared.dtypes import FLOAT, DType, real_type
from nnprec.frontends.torch.model.step import StepFunction
from nnprec.frontends.torch.model.user_state import UserState
from nnprec.frontends.torch.private import run_backward
from nnprec.precision.keys import AUTOCAST, DECLARED
from nnprec.precision.modes import ON_CPU

TURN = RLock()  # held while a model is borrowed, or PyTorch's global state is changed

# Files that are not the user's. "<" begins the name of generated code.
_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[3]}{os.sep}",
    contextlib.__file__,
    "<",
)

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_UNNAMED = "input"

_Keys = tuple[Any, ...]


@dataclass(frozen=True)
class Running:
    """What a mode means for one model, in PyTorch's types."""

    dtype: Any  # that the model is moved to; None leaves it as it is
    floats: Any  # that its inputs get; None leaves them as they were given
    autocast: Any  # or None
    cuda: bool  # autocast has CUDA's policy, and the model's regions for CUDA are on
    inputs: Mapping[str, Any]  # those that keep a type of their own

    def input_type(self, name: str, given: DType) -> Any:
        own = getattr(torch, given.name)
        if name in (TARGETS, LOSS_SCALE) and own.is_floating_point:  # a loss is never narrow
            return torch.promote_types(torch.float32, self.floats or torch.float32)
        return self.inputs.get(name, self.floats or own) if own.is_floating_point else own


@dataclass(frozen=True)
class TorchModel:
    function: Callable[..., Any]  # a module, or a function of tensors
    name: str
    place: str  # for messages
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments that are no inputs
    on_cpu: bool = False  # the user runs it there
    input_types: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by mode and name
    # Its tensors' types by name, if the user gets a dtype by loading it in that and not by `to`.
    loaded_types: Callable[[Any], Mapping[str, Any]] | None = None
    step: StepFunction | None = None  # if a training step is wanted, and not a forward pass
    differentiates: bool = False  # its own code asks autograd for a gradient
    _states: dict[int, UserState] = field(default_factory=dict)  # by the id of `function`

    def user_state(self) -> UserState:
        """As it is now. Each borrowing restores it, so one search for its parts serves them all."""
        if id(self.function) not in self._states:
            self._states[id(self.function)] = UserState(self.function)
        self._states[id(self.function)].note()
        return self._states[id(self.function)]

    @property
    def needs_autograd(self) -> bool:
        return self.differentiates or self.step is not None

    @property
    def modules(self) -> dict[str, Any]:
        is_module = isinstance(self.function, torch.nn.Module)
        return dict(self.function.named_modules()) if is_module else {}  # type: ignore[attr-defined]

    @property
    def weights(self) -> list[Any]:
        with TURN:  # while another thread has borrowed the module, it holds others
            return [x for module in self.modules.values() for x in module.parameters(False)]

    @property
    def own_type(self) -> Any:
        return next((x.dtype for x in self.weights if x.is_floating_point()), None)

    @property
    def base_mode(self) -> str:
        """The one that says what function the model computes."""
        return "float64" if self.own_type == torch.float64 else "float32"

    def running(self, mode: str) -> Running:
        policy = AUTOCAST.get(mode.removesuffix(ON_CPU))
        dtype = None if mode == DECLARED else getattr(torch, "float32" if policy else mode)
        return Running(
            dtype,
            dtype or self.own_type,
            policy and getattr(torch, policy),
            not (mode.endswith(ON_CPU) if policy else self.on_cpu),
            self.input_types.get(mode, {}),
        )

    def failure(self, doing: str, error: BaseException, hint: str | None = None) -> UserError:
        return failure(doing, error, self.place, hint)


# What it takes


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

    origin = str(config.data) if isinstance(config.data, Path) else GIVEN_DATA
    arrays = open_data(config.data, origin)
    chosen = {name: name for name in named if name in arrays}
    if not chosen and len(needed) <= 1 and named and (only := only_array(arrays)) is not None:
        chosen = {first: only}
    elif not named:
        chosen = {name or _UNNAMED: name for name in arrays}
    elif any(each.kind == Parameter.VAR_KEYWORD for each in parameters.values()):
        chosen |= {name: name for name in arrays}
    expected = needed if needed or chosen else named[:1]
    if missing := [name for name in expected if name not in chosen]:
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


def for_batch(fixed: Mapping[str, Any], first: Any) -> dict[str, Any]:
    """A tensor among the fixed arguments is one sample's. `first` is one of the batch's inputs."""
    rows = first.shape[:1]
    return {
        name: x.to(first.device).expand(*rows, *x.shape[1:]) if torch.is_tensor(x) else x
        for name, x in fixed.items()
    }


# What it gives


def named_outputs(
    returned: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> dict[str, Any]:
    """A lone tensor is `output`, a tuple's are `output.0` and so on, and a dict's have its keys.

    Any other object's, such as a distribution's, have the names of its attributes. A complex
    tensor is given as its parts.
    """
    named: dict[str, Any] = {}
    for keys, tensor in tensors_in(returned, is_leaf, in_objects=True):
        name = stem = dotted(keys if keys and isinstance(keys[0], str) else ("output", *keys))
        numbers = count(2)
        while name in named:  # as in {"a.b": x, "a": {"b": y}}
            name = f"{stem}_{next(numbers)}"
        is_complex = torch.is_tensor(tensor) and tensor.is_complex()
        named[name] = torch.view_as_real(tensor.resolve_conj()) if is_complex else tensor
    return named


def dotted(keys: _Keys) -> str:
    return ".".join(map(str, keys))


def tensors_in(
    value: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor, *, in_objects: bool = False
) -> Iterator[tuple[_Keys, Any]]:
    def search(x: Any, keys: _Keys, outer: frozenset[int]) -> Iterator[tuple[_Keys, Any]]:
        if is_leaf(x):
            yield keys, x
        elif id(x) not in outer:  # an object may refer to what holds it
            for key, part in _parts(x, in_objects):
                yield from search(part, (*keys, key), outer | {id(x)})

    return search(value, (), frozenset())


def _parts(value: Any, in_objects: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), part) for key, part in value.items()]
    if isinstance(value, list | tuple | deque | ValuesView):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    if not in_objects or _is_state(value):
        return ()
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *slots]
    return [(name, getattr(value, name, None)) for name in names if not name.startswith("__")]


def _is_state(value: Any) -> bool:
    """Code, or transformers' cache of keys and values, which only the next call reads."""
    is_cache = any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)
    return is_cache or isinstance(value, torch.nn.Module | type | ModuleType | FunctionType)


# Where it went wrong


def failure(doing: str, error: BaseException, place: str, hint: str | None = None) -> UserError:
    return UserError(f"{doing}: {summary(error)}", place=last_line(error) or place, hint=hint)


def summary(error: BaseException) -> str:
    said = next(filter(None, str(error).splitlines()), "")[:300]
    return f"{type(error).__name__}: {said}" if said else type(error).__name__


def last_line(error: BaseException) -> str:
    """The innermost that is neither PyTorch's nor ours."""
    frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    lines = (f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(_LIBRARIES))
    return next(lines, "")


def current_line() -> str:
    """The same for the code that is running now, inside `call` or a backward pass."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in (call.__code__, run_backward.__code__):
            break
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
