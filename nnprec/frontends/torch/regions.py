"""A module's own `torch.autocast("cuda")` blocks and decorators, on a machine that has no GPU.

PyTorch turns such a region off as it is made, and `custom_fwd` casts only tensors on a GPU.
"""

import ast
import inspect
import textwrap
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch.amp import autocast_mode

_ASKED: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # `enabled`, of the regions seen made
_DEVICES = "cpu", "cuda"


@contextmanager
def noting_regions() -> Iterator[None]:
    """Remembers which of the regions that are made in here were meant to be on."""
    make = torch.autocast.__init__

    def noting(region: Any, *args: Any, **kwargs: Any) -> None:
        make(region, *args, **kwargs)
        given = inspect.signature(make).bind(region, *args, **kwargs).arguments
        _ASKED[region] = bool(given.get("enabled", True))

    with patch.object(torch.autocast, "__init__", noting):
        yield


@contextmanager
def regions_as_on_cuda(use_policy: Callable[[], None], in_use: bool) -> Iterator[None]:
    """Once CUDA's policy is in use, a region of either device's sets the flags of both.

    `use_policy` is called when the first of CUDA's regions needs it.
    """
    enter, leave, cast = torch.autocast.__enter__, torch.autocast.__exit__, autocast_mode._cast
    thread, outer = threading.current_thread(), list[list[tuple[bool, Any]]]()

    def entering(region: Any) -> Any:
        nonlocal in_use
        if threading.current_thread() is not thread:
            return enter(region)
        enabled = _is_meant(region)
        if enabled and region.device == "cuda" and not in_use:
            use_policy()
            in_use = True
        outer.append(
            [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES]
        )
        with patch.object(region, "_enabled", enabled):  # which a trace records
            enter(region)
        if in_use and region.device in _DEVICES:
            _set_flags([(enabled, region.fast_dtype)] * len(_DEVICES))
        return region

    def leaving(region: Any, *error: Any) -> Any:
        leave(region, *error)
        if threading.current_thread() is thread:
            _set_flags(outer.pop())
        return False

    def casting(value: Any, device: str, dtype: Any) -> Any:
        return cast(value, "cpu" if threading.current_thread() is thread else device, dtype)

    with ExitStack() as stack:
        stack.enter_context(noting_regions())
        stack.enter_context(patch.multiple(torch.autocast, __enter__=entering, __exit__=leaving))
        stack.enter_context(patch.object(autocast_mode, "_cast", casting))
        yield


def _set_flags(flags: list[tuple[bool, Any]]) -> None:
    for device, (enabled, dtype) in zip(_DEVICES, flags, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _is_meant(region: Any) -> bool:
    """Whether a machine with a GPU would turn it on.

    One that was made before nnprec was called has forgotten. Then its decorator's source tells or,
    failing that, it counts as on, which can only cost digits.
    """
    if region._enabled or region.device != "cuda" or torch.cuda.is_available():
        return bool(region._enabled)
    if region not in _ASKED:
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(None))
        decorated = (x["func"] for x in callers if x.get("autocast_instance") is region)
        _ASKED[region] = _as_written(next(decorated, None)) is not False
    return _ASKED[region]


def _as_written(function: Any) -> bool | None:
    """The `enabled` of a function's autocast decorator, if its source shows it."""
    with suppress(OSError, TypeError, SyntaxError, NameError, AttributeError):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        for call in definition.decorator_list:
            if isinstance(call, ast.Call) and "autocast" in ast.unparse(call.func):
                given = [each.value for each in call.keywords if each.arg == "enabled"]
                given += [x for x in call.args if ast.unparse(x) in ("True", "False")]
                scope = inspect.unwrap(function).__globals__
                return all(eval(ast.unparse(each), scope) for each in given)
    return None
