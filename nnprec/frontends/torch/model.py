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

_OURS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"
_TRACER = str(Path(__file__).with_name("exporting.py"))  # what calls that is not the model


@dataclass(frozen=True)
class TorchModel:
    function: Callable[..., Any]  # a module, or a function of tensors
    name: str
    place: str  # for messages
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments that are no inputs

    @property
    def modules(self) -> dict[str, Any]:
        is_module = isinstance(self.function, torch.nn.Module)
        return dict(self.function.named_modules()) if is_module else {}  # type: ignore[attr-defined]

    def failure(self, doing: str, error: BaseException, hint: str | None = None) -> UserError:
        return failure(doing, error, self.place, hint)


def failure(doing: str, error: BaseException, place: str, hint: str | None = None) -> UserError:
    """With the innermost line that is neither PyTorch's nor ours."""
    frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    said = next(filter(None, str(error).splitlines()), "")[:300]
    cause = f"{doing}: {type(error).__name__}{': ' * bool(said)}{said}"
    return UserError(cause, place=_last_line(frames) or place, hint=hint)


def current_line() -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    inside = takewhile(lambda frame: not frame[0].endswith(_TRACER), frames)
    return _last_line(reversed([*inside]))


def _last_line(frames: Iterable[tuple[str, object]]) -> str:
    library = (*_OURS, "<", str(Path(traceback.__file__).parent / "contextlib.py"))
    lines = [f"{file}:{line}" for file, line in frames if not file.startswith(library)]
    return lines[-1] if lines else ""
