"""Borrows the user's own model for one call: in another type, and then as it was.

It is in `eval()`, unless the call is a training step. The process's settings are borrowed too, and
hooks watch the call.
"""

import io
import logging
import random
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from nnprec.engine.model import LOSS_SCALE, TARGETS
from nnprec.frontends.shared.ports import input_name, output_name
from nnprec.frontends.torch.model.autocast import keeping_casts
from nnprec.frontends.torch.model.deferring import DeferredWeights, deferrable
from nnprec.frontends.torch.model.draws import seeded
from nnprec.frontends.torch.model.step import with_gradients
from nnprec.frontends.torch.model.user_model import (
    TURN,
    TorchModel,
    call,
    dotted,
    named_outputs,
    parameters_of,
    tensors_in,
)
from nnprec.frontends.torch.model.user_state import UserState
from nnprec.frontends.torch.private import FakeTensor, tree_map_only

_STATE_VALUES = 2**22
_ATOMS = int, float, str, slice, type(None), torch.dtype, torch.device
_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|pow|mod|and|or|xor)__")
_DIFFERENTIATING = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward

# From a tensor's name, the tensor and its new type: what takes its place.
_Replace = Callable[[str, Any, Any], Any]


See = Callable[[str, Any, str], None]
T = TypeVar("T")


class _AsksForGradient(BaseException):
    """Passes the model's own `except` clauses."""


def with_autograd_if_asked(model: TorchModel, work: Callable[[TorchModel], T]) -> T:
    """Starts again if the model turns out to differentiate, as a force field does."""
    with suppress(_AsksForGradient):
        return work(model)
    return work(replace(model, differentiates=True))


@contextmanager
def borrowed(model: TorchModel, device: Any = "cpu") -> Iterator["Borrowed"]:
    with _inference(device):
        state = model.user_state()
        try:
            with state.without_gradients() if model.needs_autograd else nullcontext():
                yield Borrowed(model, state)
        finally:
            state.restore()


class Borrowed:
    def __init__(self, model: TorchModel, state: UserState) -> None:
        """`eval()` may merge weights or cache results, and so runs on the real ones."""
        self.state, self._model, self._modules = state, model, model.modules
        self._takes = parameters_of(model)
        self._moved: dict[int, Any] = {}  # by the id of the user's parameter
        self._deferred = DeferredWeights()
        self._dtype: Any = None
        self._device: Any = "cpu"
        if not model.step and any(module.training for module in self._modules.values()):
            with state.undoing_writes():
                self._modules[""].eval()
            self._modules = model.modules

    def move(self, dtype: Any, device: Any, stand_in: _Replace) -> None:
        """As `module.to(device, dtype)`. With no `dtype`, tensors keep their types."""
        self._dtype, self._device = dtype, device
        slots = [*self._slots()]
        types = self._types(slots, dtype)
        made: dict[int, Any] = {}
        for name, holder, key, tensor in slots:
            if id(tensor) not in made:
                made[id(tensor)] = _like(tensor, stand_in(name, tensor, types[name]))
                if self._model.needs_autograd and tensor.requires_grad:
                    _train_like(tensor, made[id(tensor)])
            holder[key] = made[id(tensor)]
        # `to` changes a parameter in place, so that every reference to it follows.
        self._moved = {id(x): made[id(x)] for *_, x in slots if isinstance(x, torch.nn.Parameter)}
        for module in self._modules.values():
            if isinstance(module, torch.nn.DataParallel):
                module.device_ids = []
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                module.sparse = False  # its gradient has the same values
            for name, x in vars(module).items():
                if torch.is_tensor(x):  # one that `eval()` has cached would have the new type
                    is_new = id(x) not in self.state.tensors and x.is_floating_point()
                    own = self.state.lasting(x).detach()
                    vars(module)[name] = own.to(device, (is_new and dtype) or x.dtype)

    def move_values(self, dtype: Any, device: Any) -> None:
        """For a real run."""
        later, waiting = deferrable(self._model, device), []

        def converted(_: str, x: Any, own: Any) -> Any:
            if id(x) not in later or x.dtype == own:
                return x.detach().to(device, own)
            waiting.append(x)
            return torch.empty_like(x, dtype=own, device=device)

        self.move(dtype, device, converted)
        for x in waiting:
            self._deferred.add(self._moved[id(x)], x)

    def copy_buffers(self) -> None:
        """For a run whose writes are not noted. A large buffer is taken for weights."""
        for _, holder, key, x in [*self._slots()]:
            if not isinstance(x, torch.nn.Parameter) and x.numel() <= _STATE_VALUES:
                holder[key] = x.clone()

    def run(
        self, inputs: Mapping[str, Any], fixed: Mapping[str, Any], tracing: bool
    ) -> dict[str, Any]:
        """The named outputs of a forward pass, or of a training step."""
        model, step = self._model, self._model.step
        own = {name: x for name, x in inputs.items() if name not in (TARGETS, LOSS_SCALE)}
        for x in own.values():
            if model.differentiates and x.is_floating_point():
                x.requires_grad_()  # which such a model may expect of its caller
        with torch.set_grad_enabled(model.needs_autograd), ExitStack() as stack:
            if step:
                stack.enter_context(seeded(step.seed))
            with self._following(tracing), keeping_casts() if step else nullcontext():
                returned = call(partial(model.function, **fixed), self._takes, own)
            outputs = named_outputs(returned)
            if step and step.kind:
                loss = step.loss(inputs, outputs)
                return named_outputs(with_gradients(model.function, loss, inputs))
            return outputs

    def _following(self, tracing: bool) -> Any:
        """A context in which the tensors that code takes from its surroundings have moved too.

        A function has no parameters but those. A trace would really write to them, so gets copies.
        """
        copies, dtype = WeakTensorKeyDictionary(), None if self._modules else self._dtype

        def follow(x: Any, is_written: bool) -> Any:
            if id(x) in self._moved:
                return self._moved[id(x)]
            is_the_tracers = isinstance(x, FakeTensor) or x.is_meta
            is_users = tracing or id(x) in self.state.tensors or isinstance(x, torch.nn.Parameter)
            if is_the_tracers or not is_users:
                return x
            own = dtype if dtype and x.is_floating_point() else x.dtype
            moves = own != x.dtype or x.device != torch.device(self._device)
            if x not in copies and (moves or (tracing and is_written)):
                copies[x] = x.to(self._device, own, copy=True)
            return copies.get(x, x)

        def run(function: Any, args: Any, kwargs: Any) -> Any:
            if function in _DIFFERENTIATING and not self._model.differentiates:
                raise _AsksForGradient
            read = partial(self._deferred.read_by, function)
            return _substituted(lambda *x: read(follow(*x)), function, args, kwargs)

        return Intercepting(run)

    def _slots(self) -> Iterator[tuple[str, Any, str, Any]]:
        """Each parameter and buffer: its name, the mapping that holds it, its key there, and it."""
        for path, module in self._modules.items():
            for holder in (module._parameters, module._buffers):
                for key, tensor in holder.items():
                    if tensor is not None:
                        yield f"{path}.{key}".removeprefix("."), holder, key, tensor

    def _types(self, slots: Sequence[tuple[str, Any, str, Any]], dtype: Any) -> dict[str, Any]:
        """A module may override how it is moved, so it is really moved, though with no values."""
        types = {name: tensor.dtype for name, _, _, tensor in slots}
        if dtype is None or not self._modules:
            return types
        floats = [slot for slot in slots if slot[-1].is_floating_point()]
        if self._model.loaded_types:
            loaded = self._model.loaded_types(dtype)
            return types | {name: loaded.get(name, dtype) for name, *_ in floats}
        for _, holder, key, tensor in slots:
            holder[key] = _like(
                tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            )
        self._modules[""].to(dtype)
        return types | {name: holder[key].dtype for name, holder, key, _ in floats}


def _like(tensor: Any, values: Any) -> Any:
    """A parameter if the tensor is one, and with the attributes that the user gave it."""
    made = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
    if made is not tensor:
        vars(made).update(vars(tensor))
    return made


def _train_like(tensor: Any, made: Any) -> None:
    """With the hooks that the user has put on its gradient."""
    made.requires_grad_()
    for hook in (tensor._backward_hooks or {}).values():
        made.register_hook(hook)


def _substituted(follow: Callable[[Any, bool], Any], function: Any, args: Any, kwargs: Any) -> Any:
    writes = _WRITES.fullmatch(getattr(function, "__name__", ""))
    target = args[0] if args and writes else kwargs.get("out")

    def followed(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return follow(x, x is target)
        if type(x) in (tuple, list):  # the usual cases, for which PyTorch's own walk is slow
            return type(x)(map(followed, x))
        return x if isinstance(x, _ATOMS) else tree_map_only(torch.Tensor, followed, x)

    return function(*map(followed, args), **{name: followed(x) for name, x in kwargs.items()})


# The process's settings while a model's code runs. The caller's own come back afterwards.


@contextmanager
def _inference(device: Any = "cpu") -> Iterator[None]:
    """No gradients and no autocast, whatever block the caller is in. Random draws are undone."""
    with TURN, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(undoing_draws(device))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        yield


@contextmanager
def undoing_draws(device: Any) -> Iterator[None]:
    """Of Python's generator, NumPy's, and PyTorch's on the CPU and on this device."""
    kind = torch.device(device).type
    devices = [] if kind == "cpu" else [device]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind if devices else "cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """nn.Transformer's layers would hide their kernels in one operator, which drops padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def plainly() -> Iterator[None]:
    """For a trace and for its real run alike: silent, unfused and uncompiled."""
    with quiet(), unfused(), torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """A program may have allowed tf32 or bfloat16 inside a CPU's float32 products."""
    library = torch.backends.mkldnn
    every = library.matmul, library.conv, library.rnn
    switches = [switch for switch in every if switch.fp32_precision not in ("none", "ieee")]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def quiet() -> Iterator[None]:
    """A failing export prints its whole graph, and a model's prints would show fake tensors."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)


# Watching a call: what each module takes and gives, and each call into PyTorch


class Hooks:
    """`see` gets each tensor's name, the tensor, and the path of the module whose code made it.

    The names are the same in a trace and in a real run.
    """

    def __init__(self, see: See) -> None:
        self.calls = Counter[str]()
        self._see, self._running = see, [("", 1)]

    def attach(self, path: str, module: Any) -> None:
        """Outside the module's own hooks, which so count as its code."""
        enter, leave = partial(self._enter, path), partial(self._leave, path)
        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        module.register_forward_hook(leave, always_call=True)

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
