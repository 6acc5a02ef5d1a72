"""Runs the module that the user deploys, where it is, and leaves it as it was."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nnprec.config.file import ModuleSource
from nnprec.config.input import Data
from nnprec.data.arrays import GIVEN_DATA, is_table, open_data
from nnprec.engine.executor import Progress
from nnprec.engine.model import Model
from nnprec.engine.witness import Recording
from nnprec.errors import UserError
from nnprec.frontends.torch import load_module
from nnprec.frontends.torch.kernels import type_name
from nnprec.frontends.torch.model.borrowing import Hooks, See, borrowed, unfused
from nnprec.frontends.torch.model.user_model import (
    TURN,
    TorchModel,
    call,
    for_batch,
    named_outputs,
    parameters_of,
)
from nnprec.frontends.torch.real_run.recorder import Recorder
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import AUTOCAST, DECLARED
from nnprec.precision.modes import ON_CPU

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_EVALUATIONS = 32  # in one call


@dataclass(frozen=True)
class Deployed:
    model: TorchModel
    device: Any
    dtype: str | None  # that most of its weights have

    @classmethod
    def load(cls, source: ModuleSource, seed: int, device: object) -> "Deployed":
        """A function has no device of its own, and so runs on the one asked for, if it is here."""
        with TURN:
            model, *_ = load_module(source, seed)
            buffers = [x for module in model.modules.values() for x in module.buffers(False)]
        weights = model.weights or buffers
        sizes = Counter[str]()
        for x in weights:
            if x.dtype in _TYPES:
                sizes[type_name(x.dtype)] += x.numel()
        on_gpu = device is not None and torch.cuda.is_available() and "cpu" not in str(device)
        gpu = str(device) if str(device).startswith("cuda") else "cuda"  # or a product's name
        usual = torch.device(gpu if on_gpu else "cpu")
        own = next((x.device for x in weights if not x.is_meta), usual)
        return cls(model, own, max(sizes, key=sizes.__getitem__, default=None))

    @property
    def on_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    def record(self, model: Model, data: Data | None, mode: str, progress: Progress) -> Recording:
        run = partial(self._run, model.fixed, _booleans(model, data), mode)
        recorder = Recorder(self.model, run, model, _MOST_EVALUATIONS)
        return recorder.record(range(model.evaluations), progress)

    def _run(
        self,
        fixed: Mapping[str, Any],
        booleans: Collection[str],
        mode: str,
        inputs: Mapping[str, Array],
        see: See,
    ) -> tuple[dict[str, Any], Counter[str]]:
        policy, hooks = AUTOCAST.get(mode.removesuffix(ON_CPU)), Hooks(see)
        floats = getattr(torch, self.dtype or ("float32" if policy or mode == DECLARED else mode))
        inputs = {name: x.astype(bool) if name in booleans else x for name, x in inputs.items()}
        try:
            with ExitStack() as stack:
                stack.enter_context(borrowed(self.model, self.device)).copy_buffers()
                if self.model.modules:
                    stack.enter_context(unfused())
                for path, module in self.model.modules.items():
                    if _hookable(path, module):
                        hooks.attach(path, module)
                if policy:
                    stack.enter_context(torch.autocast(self.device.type, getattr(torch, policy)))
                tensors = {name: self._tensor(x, floats) for name, x in inputs.items()}
                return named_outputs(self._call(tensors, fixed)), hooks.calls
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise self.model.failure("the deployed model failed", error) from None

    def _tensor(self, values: Array, floats: Any) -> Any:
        x = torch.tensor(values)
        return x.to(floats if x.is_floating_point() else x.dtype).to(self.device)

    def _call(self, inputs: Mapping[str, Any], fixed: Mapping[str, Any]) -> Any:
        """By name if it knows the names, and otherwise in order."""
        function, takes = self.model.function, parameters_of(self.model)
        taken = {name: x for name, x in fixed.items() if name in takes}
        others = for_batch(taken, next(iter(inputs.values())))
        named = takes.keys() & inputs.keys()
        takes_any = any(each.kind == each.VAR_KEYWORD for each in takes.values())
        if len(named) == len(inputs) or (named and takes_any):
            return call(partial(function, **others), takes, inputs)
        return function(*inputs.values(), **others)


def _hookable(path: str, module: Any) -> bool:
    """TorchScript takes no hooks, and torch.compile would keep ours in its compiled code."""
    return bool(path) and "_orig_mod" not in path and not isinstance(module, torch.jit.ScriptModule)


def _booleans(model: Model, data: Data | None) -> set[str]:
    """The samples hold them as bytes."""
    arrays = {} if data is None or is_table(data) else open_data(data, GIVEN_DATA)
    if len(arrays) == len(model.graph.inputs) == 1:
        arrays = dict(zip(model.graph.inputs, arrays.values(), strict=True))
    return {name for name in model.graph.inputs if name in arrays and arrays[name].dtype == bool}
