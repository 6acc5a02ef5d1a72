"""Watches a model as it runs: what each module takes and gives, and each call into PyTorch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.overrides import TorchFunctionMode

from nnprec.frontends.shared.ports import input_name, output_name
from nnprec.frontends.torch.nested import dotted, tensors_in

See = Callable[[str, Any, str], None]


class Hooks:
    """`see` gets each tensor's name, the tensor, and the path of the module whose code made it.

    The names are the same in a trace and in a real run.
    """

    def __init__(self, see: See) -> None:
        self.calls = Counter[str]()
        self._see, self._running = see, [("", 1)]

    def attach(self, path: str, module: Any) -> list[Any]:
        """Outside the module's own hooks, which so count as its code. Gives the handles."""
        enter, leave = partial(self._enter, path), partial(self._leave, path)
        return [
            module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _enter(self, path: str, _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.calls[path] += 1
        caller, call = self._running[-1][0], self.calls[path]
        self._running.append((path, call))
        for keys, tensor in (*tensors_in(args), *tensors_in(kwargs)):
            self._see(input_name(path, call, dotted(keys)), tensor, caller)

    def _leave(self, path: str, _: Any, args: Any, returned: Any) -> None:
        _, call = self._running.pop()
        floats = (x for _, x in tensors_in(returned) if x.is_floating_point())
        for position, tensor in enumerate(floats):
            self._see(output_name(path, call, position), tensor, path)


class Intercepting(TorchFunctionMode):  # type: ignore[misc]
    """A context in which `call(function, args, kwargs)` stands for each PyTorch function."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, args, kwargs or {})
