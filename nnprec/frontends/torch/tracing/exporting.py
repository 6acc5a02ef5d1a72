"""Traces a forward pass with torch.export, which keeps operators such as `linear` whole."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from nnprec.frontends.torch.kernels import INPUT
from nnprec.frontends.torch.model.autocast import RECURRENT, autocast
from nnprec.frontends.torch.model.borrowing import Intercepting
from nnprec.frontends.torch.model.user_model import Running, TorchModel, current_line
from nnprec.frontends.torch.private import (
    CompiledModule,
    as_if_exporting,
    export_utils,
    get_proxy_mode,
    is_fake,
    python_dispatcher,
    scoped_library,
    without_backends,
)
from nnprec.frontends.torch.tracing.reading import (
    LINE,
    MODULE,
    NARROWS_TO,
    TracedProgram,
    is_composite_view,
    is_understood,
)
from nnprec.frontends.torch.tracing.recording import Recording, Unusual, annotate
from nnprec.frontends.torch.tracing.simplifying import (
    decompositions,
    functional_twin,
    simplified_in_place,
)

_KEY = "AutogradCPU"  # at which a composite operator is split into its steps
_aten = torch.ops.aten
_GENERATED = torch.fx.GraphModule, CompiledModule  # export gives their code to their callers


def recorded(
    stand_in: Any, model: TorchModel, examples: tuple[Any, ...], running: Running, fakes: Any
) -> TracedProgram:
    """What `exported` gives, or else `Unusual`. The tensors are those of the mode `fakes`."""
    stored = [*stand_in.parameters(), *stand_in.buffers()]
    with ExitStack() as stack:
        for context in (autocast(running.autocast, running.cuda), _one_step_for_all(), fakes):
            stack.enter_context(context)
        for setting in (python_dispatcher, as_if_exporting, without_backends):
            stack.enter_context(setting())
        recording = _WholeOperators(fakes, stack.enter_context(_running_modules(model)))
        program = recording.program(partial(stand_in, *examples), examples, stored)
    if not simplified_in_place(program.module):
        raise Unusual
    return program


class _WholeOperators(Recording):
    def __init__(self, fakes: Any, paths: list[str]) -> None:
        super().__init__(fakes, {}, above=True)
        self._paths, self._depth = paths, _autocast_depth()
        self._splits = False

    def decomposed(self, target: Any, args: Any, kwargs: Any) -> Any:
        """transformers calls `diff` if there is no mask. Export splits it in a second trace, which
        also turns `reshape` into `view`. Layers are named after those, so the same is done here.
        """
        if target is _aten.diff.default and not self._splits:
            earlier = (x.target for x in self.tracer.graph.nodes if x.op == "call_function")
            if any(is_composite_view(x) or not is_understood(x) for x in earlier):
                self.give_up()
            self._splits = True
        if not self._splits:
            return NotImplemented
        with self:
            if target is _aten._reshape_alias.default:
                return _aten.view.default(*args[:2])
            if target is _aten.diff.default or is_composite_view(target):
                return target.decompose(*args, **kwargs)
        return NotImplemented

    def record(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not is_understood(target):
            # Export makes a region a graph of its own, and then functionalises the writes in it.
            in_region = torch.is_grad_enabled() or _autocast_depth() > self._depth
            if in_region or self._splits or not is_understood(functional_twin(target)):
                self.give_up()
        result = super().record(target, args, kwargs)
        notes = {MODULE: self._paths[-1], LINE: current_line(), NARROWS_TO: _narrow()}
        annotate(self, lambda: notes)
        return result


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _narrow() -> Any:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@contextmanager
def _running_modules(model: TorchModel) -> Iterator[list[str]]:
    """The paths of those that have been called and have not returned. Hooks count as their code."""
    modules = reversed(model.modules.items())
    # If any module has two paths, export calls proxies, which share only the modules' `__dict__`.
    known = {id(vars(x)): path for path, x in modules if not isinstance(x, _GENERATED)}
    paths, call, thread = [""], torch.nn.Module.__call__, threading.current_thread()

    def noting(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return call(module, *args, **kwargs)
        paths.append(known.get(id(vars(module))) or paths[-1])
        try:
            return call(module, *args, **kwargs)
        finally:
            paths.pop()

    with patch.object(torch.nn.Module, "__call__", noting):
        yield paths


def exported(
    stand_in: Any, model: TorchModel, examples: tuple[Any, ...], running: Running
) -> TracedProgram:
    """With only operators that can be read, as far as PyTorch can split the others."""
    forward = stand_in.forward

    def noting(*tensors: Any) -> Any:
        with _running_modules(model) as paths, Intercepting(partial(_noting_places, paths)):
            return forward(*tensors)

    stand_in.forward = noting
    with autocast(running.autocast, running.cuda), _one_step_for_all():
        program = torch.export.export(stand_in, examples, strict=False)
    if not simplified_in_place(program.graph_module):
        program = _decomposed(program, running)
    tensors = dict(stand_in.named_parameters(remove_duplicate=False))
    tensors |= dict(stand_in.named_buffers(remove_duplicate=False))

    def leaf(spec: Any) -> Any:
        if spec.kind.name == "TOKEN":  # it orders operators that have side effects
            return None
        if spec.target is None:
            return INPUT
        # A parameter that is also kept in a list comes as a constant.
        return tensors.get(spec.target, program.constants.get(spec.target))

    signature = program.graph_signature
    others = sum(spec.kind.name != "USER_OUTPUT" for spec in signature.output_specs)
    return TracedProgram(program.graph_module, [*map(leaf, signature.input_specs)], others)


def _decomposed(program: Any, running: Running) -> Any:
    # Steps keep their notes only if they are interpreted, and a region's are simply called.
    for region in [*program.graph_module.modules()][1:]:
        region.forward = torch.fx.Interpreter(region).run
    composites = filter(export_utils._is_cia_op, decompositions())  # eager PyTorch splits them too
    listing = cache(export_utils._materialize_cpp_cia_ops)
    with (
        autocast(running.autocast, running.cuda, composites),
        # It would list all its operators again for each namespace.
        patch.object(export_utils, "_materialize_cpp_cia_ops", listing),
    ):
        return program.run_decompositions(dict(decompositions()))


@contextmanager
def _one_step_for_all() -> Iterator[None]:
    """To find a recurrent layer's shapes, PyTorch would run every step on fake tensors."""
    with scoped_library("aten", "IMPL") as library:
        for name in RECURRENT.split():
            own = torch.library.get_kernel(f"aten::{name}", _KEY).call_boxed
            library.impl(name, partial(_shapes_from_one_step, own), _KEY, with_keyset=True)
        yield


def _shapes_from_one_step(own: Any, keys: Any, x: Any, *others: Any) -> Any:
    time = 1 if others[-1] else 0  # `batch_first`
    if not is_fake(x) or x.shape[time] < 2:  # a real one is another thread's
        return own(keys, x, *others)
    y, *state = own(keys, x.narrow(time, 0, 1), *others)
    steps = y.new_empty(x.shape[time], x.shape[1 - time], y.shape[-1])
    return steps.transpose(0, 1) if time else steps, *state


def _noting_places(paths: list[str], function: Any, args: Any, kwargs: Any) -> Any:
    """Gives each node its module and its line.

    Export's own stack traces have only functions named `forward`, and its paths hold only for
    modules that are reached through the stand-in.
    """
    result, tracing = function(*args, **kwargs), get_proxy_mode()
    if tracing is None:
        return result
    for node in reversed(tracing.tracer.graph.nodes):
        if LINE in node.meta.get("custom", ()):
            break
        line = current_line() if node.op == "call_function" else ""
        node.meta["custom"] = {MODULE: paths[-1], LINE: line, NARROWS_TO: _narrow()}
    return result
