"""A copy of a model that can be moved to any type, so that the user's own is never touched."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from nnprec.errors import UserError
from nnprec.frontends.torch.arguments import call, parameters_of
from nnprec.frontends.torch.experts import fix_routing
from nnprec.frontends.torch.hooks import Hooks
from nnprec.frontends.torch.model import TorchModel, current_line
from nnprec.frontends.torch.nested import named_outputs

ROOT = "model"  # the attribute that holds the copy
LINE = "nnprec_line"  # among a node's `custom` notes, which decompositions keep
_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|pow|mod|and|or|xor)__")


class Notes:
    """What a stand-in learns. Export would undo any change to a module's own attributes."""

    def __init__(self) -> None:
        self._originals: dict[StorageWeakRef, tuple[str, Any]] = {}  # by their blanks' storage
        self.outputs: list[str] = []
        self.recorded: dict[str, Any] = {}  # the modules' inputs and outputs

    def blank(self, name: str, tensor: Any, floats: Any) -> Any:
        """What stands for one of the user's tensors."""
        dtype = (tensor.is_floating_point() and floats) or tensor.dtype
        blank = torch.empty(tensor.shape, dtype=dtype)
        self._originals[StorageWeakRef(blank.untyped_storage())] = name, tensor
        return torch.nn.Parameter(blank, False) if isinstance(tensor, torch.nn.Parameter) else blank

    def original(self, tensor: Any) -> tuple[str, Any]:
        """The name and the tensor that a blank stands for. Any other has no name."""
        dense = torch.is_tensor(tensor) and tensor.layout == torch.strided
        return self._originals.get(dense and StorageWeakRef(tensor.untyped_storage()), ("", tensor))

    def record(self, name: str, tensor: Any, maker: str) -> None:
        """It takes a copy, since a later step may change the tensor in place."""
        self.recorded[name] = tensor.clone()


class StandIn(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs in order, and gives a flat list: the outputs, and then the modules' own.

    Its parameters and buffers are never written, and so take no memory.
    """

    def __init__(self, model: TorchModel, inputs: Sequence[str], dtype: Any, record: bool) -> None:
        """With no `dtype`, tensors keep their types. `record` asks for the modules' outputs."""
        super().__init__()
        self.notes = Notes()
        self._inputs, self._dtype, self._fixed = inputs, dtype, model.fixed
        self._takes = parameters_of(model)
        self.model: Any = self._copied(model) if model.modules else model.function
        for module in self.modules():
            fix_routing(module)
            if isinstance(module, torch.nn.DataParallel):
                module.device_ids = []
        self._captured_type = None if model.modules else dtype
        hooks = Hooks(self.notes.record)
        for path, module in self.named_modules() if record else ():
            if own := path.partition(".")[2]:
                hooks.attach(own, module)
        self.eval()

    def forward(self, *tensors: Any) -> list[Any]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        with _Lines(), _Capturing(self._captured_type):
            returned = call(partial(self.model, **self._fixed), self._takes, inputs)
        outputs = named_outputs(returned)
        self.notes.outputs += outputs
        return [*outputs.values(), *self.notes.recorded.values()]

    def _copied(self, model: TorchModel) -> Any:
        memo: dict[int, Any] = {}
        for path, module in model.modules.items():
            _check(module, path, model.place)
            named = (*module.named_parameters(path, False), *module.named_buffers(path, False))
            for name, tensor in named:
                if id(tensor) not in memo:
                    memo[id(tensor)] = self.notes.blank(name, tensor, self._dtype)
        attributes = [x for module in model.modules.values() for x in vars(module).values()]
        for tensor in filter(torch.is_tensor, attributes):  # `to` leaves these
            if id(tensor) not in memo:
                memo[id(tensor)] = tensor.detach().to("cpu", copy=True)
        try:
            return copy.deepcopy(model.function, {**memo})
        except Exception:  # such as a lock or an open file, which the copy then shares
            alone = memo | {id(module): module for module in model.modules.values()}
            shared = {id(x): x for x in attributes if not _can_copy(x, alone)}
            return copy.deepcopy(model.function, memo | shared)


def _check(module: Any, path: str, place: str) -> None:
    name = f"'{path}'" if path else "the module"
    if isinstance(module, torch.jit.ScriptModule):
        raise UserError(
            f"{name} is TorchScript", place=place, hint="give the module it was made from"
        )
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        raise UserError(f"{name} is lazy, and has no weights yet", place=place, hint="call it once")


def _can_copy(value: Any, memo: Mapping[int, Any]) -> bool:
    try:
        copy.deepcopy(value, {**memo})
    except Exception:
        return False
    return True


class _Lines(TorchFunctionMode):  # type: ignore[misc]
    """Gives each node its line. Export's own stack traces have only functions named `forward`."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, tracing = function(*args, **(kwargs or {})), get_proxy_mode()
        for node in reversed(tracing.tracer.graph.nodes) if tracing else ():
            if LINE in node.meta.get("custom", ()):
                break
            node.meta["custom"] = {LINE: current_line() if node.op == "call_function" else ""}
        return result


class _Capturing(TorchFunctionMode):  # type: ignore[misc]
    """Guards the tensors that code takes from its surroundings, which a trace would really write.

    A function's are its parameters, and are moved to the `dtype`.
    """

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self._dtype, self._copies = dtype, WeakTensorKeyDictionary()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        writes = _WRITES.fullmatch(getattr(function, "__name__", ""))
        target = args[0] if args and writes else (kwargs or {}).get("out")

        def guarded(x: Any) -> Any:
            if isinstance(x, FakeTensor):
                return x
            moved = self._dtype if x.is_floating_point() else None
            if x not in self._copies and (moved or x is target):
                self._copies[x] = x.to(moved or x.dtype, copy=True)
            return self._copies.get(x, x)

        args, kwargs = tree_map_only(torch.Tensor, guarded, (args, kwargs or {}))
        return function(*args, **(kwargs or {}))
