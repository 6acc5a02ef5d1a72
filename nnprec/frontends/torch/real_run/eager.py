"""Runs the user's own model eagerly, with its real weights, and notes what it raises."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nnprec.engine.memory import free_bytes
from nnprec.engine.model import Model
from nnprec.engine.witness import Recording, RunFailed
from nnprec.errors import UserError, quoted
from nnprec.frontends.shared.batching import TRIAL_ROWS
from nnprec.frontends.shared.dtypes import FLOAT, DType, is_float
from nnprec.frontends.torch.kernels import type_name
from nnprec.frontends.torch.model.autocast import autocast
from nnprec.frontends.torch.model.borrowing import (
    Hooks,
    Intercepting,
    See,
    borrowed,
    full_float32,
    plainly,
    with_autograd_if_asked,
)
from nnprec.frontends.torch.model.deferring import deferrable
from nnprec.frontends.torch.model.user_model import (
    TURN,
    Running,
    TorchModel,
    current_line,
    for_batch,
    last_line,
    summary,
)
from nnprec.frontends.torch.private import tree_leaves, tree_map_only
from nnprec.frontends.torch.real_run.recorder import Recorder, inputs_of
from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array

# PyTorch's words for a kernel that this kind of device lacks, and for a lack of this machine's.
_NO_KERNEL = re.compile("not implemented for|with arguments from the 'CPU' backend")
_NOT_HERE = re.compile(
    "could not create a primitive|mkldnn|onednn|allocate memory|out of memory", re.I
)


@dataclass(frozen=True)
class EagerModel:
    source: TorchModel
    given: Mapping[str, DType]  # the inputs' types
    modes: Sequence[str] = ()
    outputs: Sequence[str] = ()  # the names that its trace gave
    graph_with_modules: Callable[[], Graph] | None = None

    @property
    def place(self) -> str:
        return self.source.place

    def device_for(self, asked: str | None) -> str:
        """A GPU if there is one, and the user has asked for it or keeps the weights there."""
        own = next((str(x.device) for x in self.source.weights if x.is_cuda), None)
        if asked == "cpu" or not torch.cuda.is_available():
            return "cpu"
        return own or ("cuda" if asked else "cpu")

    def with_modules(self, model: Model) -> Model:
        graph = self.graph_with_modules() if self.graph_with_modules else model.graph
        return replace(model, graph=graph)

    def record(
        self, model: Model, evaluations: range, mode: str, device: str, inner: bool = False
    ) -> Recording:
        """In one batch, as the user would, unless the model takes only one sample at a time."""
        graph = model.graph
        graph = replace(graph, outputs={}) if inner else replace(graph, module_outputs={})
        model = replace(model, graph=graph)
        run = partial(self._run, self.source.running(mode), device, inner)
        with suppress(RunFailed):
            if len(evaluations) > 1:
                return Recorder(self.source, run, model, len(evaluations)).record(evaluations)
        return Recorder(self.source, run, model, 1).record(evaluations)

    def takes_batches(self, model: Model) -> bool:
        """Whether one call gives several samples' outputs."""
        calls = []

        def run(inputs: Mapping[str, Array], see: See) -> tuple[dict[str, Any], Counter[str]]:
            calls.append(inputs)
            return self._run(self.source.running(self.modes[0]), "cpu", False, inputs, see)

        with suppress(RunFailed, UserError):
            outer = replace(model, graph=replace(model.graph, module_outputs={}))
            Recorder(self.source, run, outer, TRIAL_ROWS).record(range(TRIAL_ROWS))
            return len(calls) == 1
        return False

    def runs(self, model: Model, mode: str) -> bool:
        """Whether it takes a sample in this mode, as far as any device is concerned."""
        try:
            self.record(model, range(1), mode, "cpu")
        except RunFailed as failure:
            return not failure.anywhere
        return True

    def tensors(self, inputs: Mapping[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What one call takes and gives, in the model's base mode. Raises `RunFailed`."""
        running = self.source.running(self.source.base_mode)
        taken = {name: self._tensor(name, x, running, "cpu") for name, x in inputs.items()}
        return taken, self._run(running, "cpu", False, inputs, lambda *_: None)[0]

    def failures(self, model: Model, mode: str, device: str) -> list[RunFailed]:
        inputs, failures = inputs_of(model, range(1)), list[RunFailed]()
        lenient = Intercepting(partial(_going_on, self.source, failures))
        try:
            with TURN:
                self._check_memory(running := self.source.running(mode), device)
                self._outputs(running, device, inputs, None, lenient)
        except RunFailed as failure:
            return [failure]
        except (Exception, SystemExit) as error:
            return [*failures, _run_failure(error, self.source)]
        return failures

    def _run(
        self, running: Running, device: str, inner: bool, inputs: Mapping[str, Array], see: See
    ) -> tuple[dict[str, Any], Counter[str]]:
        hooks = Hooks(see)
        with TURN:
            self._check_memory(running, device)
            try:
                outputs = self._outputs(running, device, inputs, hooks if inner else None)
            except (Exception, SystemExit) as error:
                raise _run_failure(error, self.source) from None
        if self.outputs and not inner and outputs.keys() != {*self.outputs}:
            cause = f"it gives {quoted([*outputs])}, and its trace {quoted(self.outputs)}"
            if self.source.step and (lost := [x for x in self.outputs if x not in outputs]):
                dtype = type_name(running.autocast or running.floats)
                cause = f"in {dtype}, unlike in other dtypes, PyTorch gives no {quoted(lost)}"
            raise UserError(cause, place=self.place)
        return outputs, hooks.calls

    def _outputs(
        self,
        running: Running,
        device: str,
        inputs: Mapping[str, Array],
        hooks: Hooks | None,
        lenient: Intercepting | None = None,
    ) -> dict[str, Any]:
        run = partial(self._outputs_of, running, device, inputs, hooks, lenient)
        return with_autograd_if_asked(self.source, run)

    def _outputs_of(
        self,
        running: Running,
        device: str,
        inputs: Mapping[str, Array],
        hooks: Hooks | None,
        lenient: Intercepting | None,
        source: TorchModel,
    ) -> dict[str, Any]:
        if hooks:
            hooks.calls.clear()
        with plainly(), ExitStack() as stack:
            loan = stack.enter_context(borrowed(source, device))
            loan.move_values(running.dtype, device)
            for path, module in source.modules.items():
                if hooks and path:
                    hooks.attach(path, module)
            tensors = {name: self._tensor(name, x, running, device) for name, x in inputs.items()}
            fixed = for_batch(source.fixed, next(iter(tensors.values())))
            if device == "cpu":
                stack.enter_context(full_float32())
            if device == "cpu" and running.cuda:
                stack.enter_context(autocast(running.autocast, cuda=True))
            elif running.autocast:  # PyTorch's own, which may raise where a trace's does not
                kind = torch.device(device).type
                stack.enter_context(torch.autocast(kind, running.autocast, cache_enabled=False))
            with loan.state.undoing_writes(), lenient or nullcontext():
                outputs = loan.run(tensors, fixed, tracing=False)
            return {name: loan.state.lasting(x) for name, x in outputs.items()}

    def _tensor(self, name: str, values: Array, running: Running, device: str) -> Any:
        """Integers that have noise, as pixels may, are no longer whole."""
        given = self.given[name]
        given = given if is_float(given) or np.array_equal(values, np.rint(values)) else FLOAT
        tensor = torch.tensor(np.asarray(values, np.float64) if is_float(given) else values)
        return tensor.to(device, running.input_type(name, given))

    def _check_memory(self, running: Running, device: str) -> None:
        """The weights are copied if they have another type, and the run needs room beside them."""
        later = deferrable(self.source, device)
        weights = [x for x in self.source.weights if id(x) not in later]
        dtype = running.dtype if device == "cpu" else None
        needed = sum(x.numel() * dtype.itemsize for x in weights if dtype and x.dtype != dtype)
        if needed and 2 * needed > free_bytes():
            raise RunFailed(f"its weights would take {needed / 1e9:,.1f} GB more", self.place)


def _run_failure(error: BaseException, model: TorchModel, caught: bool = False) -> RunFailed:
    """If it is `caught` inside the model's call, the model's frames are those of the stack."""
    paths = {id(module): path for path, module in model.modules.items()}
    walk = traceback.walk_stack(None) if caught else [*traceback.walk_tb(error.__traceback__)][::-1]
    owners = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in walk)
    module = next((path for path in owners if path is not None), "")
    cause, line = summary(error).rstrip("."), current_line() if caught else last_line(error)
    # A user who runs it on a CPU has no other kernels.
    only_here = _NOT_HERE.search(cause) or (_NO_KERNEL.search(cause) and not model.on_cpu)
    anywhere = not (only_here or isinstance(error, MemoryError))
    return RunFailed(cause, line or model.place, module, anywhere)


def _going_on(
    model: TorchModel, failures: list[RunFailed], function: Any, args: Any, kwargs: Any
) -> Any:
    """Notes a step that raises and runs it in float32, so that one error does not hide the next."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        narrow = [dtype for x in tree_leaves((args, kwargs)) if (dtype := _narrow_type(x))]
        if not narrow:
            raise
        failures.append(_run_failure(error, model, caught=True))
    args, kwargs = tree_map_only((torch.Tensor, torch.dtype), _widened, (args, kwargs))
    result = function(*args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda y: y.to(narrow[0]) if y.is_floating_point() else y, result
    )


def _narrow_type(x: Any) -> Any:
    dtype = x.dtype if torch.is_tensor(x) else x
    return dtype if dtype is torch.float16 or dtype is torch.bfloat16 else None


def _widened(x: Any) -> Any:
    if not _narrow_type(x):
        return x
    return x.float() if torch.is_tensor(x) else torch.float32
