"""A PyTorch model with the inputs that it takes, and where in the user's code it went wrong."""

import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import DType
from nnprec.frontends.torch.user_state import UserState
from nnprec.precision.keys import AUTOCAST, DECLARED
from nnprec.precision.modes import ON_CPU

_OURS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"
# What calls these is not the model.
_CALLERS = tuple(str(Path(__file__).with_name(name)) for name in ("exporting.py", "eager.py"))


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
    _states: dict[int, UserState] = field(default_factory=dict)  # by the id of `function`

    def user_state(self) -> UserState:
        """As it is now. Each borrowing restores it, so one search for its parts serves them all."""
        if id(self.function) not in self._states:
            self._states[id(self.function)] = UserState(self.function)
        self._states[id(self.function)].note()
        return self._states[id(self.function)]

    @property
    def modules(self) -> dict[str, Any]:
        is_module = isinstance(self.function, torch.nn.Module)
        return dict(self.function.named_modules()) if is_module else {}  # type: ignore[attr-defined]

    @property
    def own_type(self) -> Any:
        parameters = (x for module in self.modules.values() for x in module.parameters(False))
        return next((x.dtype for x in parameters if x.is_floating_point()), None)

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
    return _last_line(frames)


def current_line() -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    inside = takewhile(lambda frame: not frame[0].endswith(_CALLERS), frames)
    return _last_line(reversed([*inside]))


def _last_line(frames: Iterable[tuple[str, object]]) -> str:
    library = (*_OURS, "<", str(Path(traceback.__file__).parent / "contextlib.py"))
    lines = [f"{file}:{line}" for file, line in frames if not file.startswith(library)]
    return lines[-1] if lines else ""
