"""Runs the module that the user deploys, where it is, and leaves it as it was."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from nnprec.config.module import ModuleSource
from nnprec.errors import UserError
from nnprec.frontends.torch import load_module
from nnprec.frontends.torch.arguments import call, parameters_of
from nnprec.frontends.torch.exporting import unfused
from nnprec.frontends.torch.hooks import Hooks
from nnprec.frontends.torch.model import TorchModel
from nnprec.frontends.torch.nested import named_outputs
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import AUTOCAST, DECLARED
from nnprec.precision.modes import ON_CPU

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STATE_VALUES = 2**22  # a larger buffer is taken for weights, which a run does not change


@dataclass(frozen=True)
class Deployed:
    model: TorchModel
    device: Any
    dtype: str | None  # that most of its weights have

    @classmethod
    def load(cls, source: ModuleSource, seed: int, device: object) -> "Deployed":
        """A function has no device of its own, and so runs on the one asked for, if it is here."""
        model, *_ = load_module(source, seed)
        modules = model.modules.values()
        weights = [x for module in modules for x in module.parameters(False)]
        weights = weights or [x for module in modules for x in module.buffers(False)]
        sizes = Counter[str]()
        for x in weights:
            if x.dtype in _TYPES:
                sizes[str(x.dtype).removeprefix("torch.")] += x.numel()
        on_gpu = device is not None and torch.cuda.is_available() and "cpu" not in str(device)
        gpu = str(device) if str(device).startswith("cuda") else "cuda"  # or a product's name
        usual = torch.device(gpu if on_gpu else "cpu")
        own = next((x.device for x in weights if not x.is_meta), usual)
        return cls(model, own, max(sizes, key=sizes.__getitem__, default=None))

    @property
    def on_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    def run(
        self,
        inputs: Mapping[str, Array],
        fixed: Mapping[str, Any],
        mode: str,
        see: Callable[[str, Any, str], None],
    ) -> tuple[dict[str, Any], Counter[str]]:
        """The outputs, and each module's number of calls. `see` is as for `Hooks`."""
        policy, hooks = AUTOCAST.get(mode.removesuffix(ON_CPU)), Hooks(see)
        floats = getattr(torch, self.dtype or ("float32" if policy or mode == DECLARED else mode))
        with ExitStack() as stack, torch.no_grad(), self._same_draws():
            if self.model.modules:  # nn.Transformer's fast path would drop the padded positions
                stack.enter_context(unfused())
            for path, module in self.model.modules.items():
                stack.enter_context(_evaluating(module))
                for handle in hooks.attach(path, module) if _hookable(path, module) else ():
                    stack.callback(handle.remove)
            if policy:
                stack.enter_context(torch.autocast(self.device.type, getattr(torch, policy)))
            try:
                tensors = {name: self._tensor(x, floats) for name, x in inputs.items()}
                return named_outputs(self._call(tensors, fixed)), hooks.calls
            except UserError:
                raise
            except Exception as error:
                raise self.model.failure("the deployed model failed", error) from None

    def _tensor(self, values: Array, floats: Any) -> Any:
        x = torch.tensor(values)
        return x.to(floats if x.is_floating_point() else x.dtype).to(self.device)

    def _call(self, inputs: Mapping[str, Any], fixed: Mapping[str, Any]) -> Any:
        """By name if it knows the names, and otherwise in order."""
        function = self.model.function
        compiled = getattr(function, "_orig_mod", function)  # the wrapper takes anything
        takes = parameters_of(replace(self.model, function=compiled))
        rows = next(iter(inputs.values())).shape[:1]
        others = {
            name: x.to(self.device).expand(*rows, *x.shape[1:]) if torch.is_tensor(x) else x
            for name, x in fixed.items()
            if name in takes
        }
        named = takes.keys() & inputs.keys()
        takes_any = any(each.kind == each.VAR_KEYWORD for each in takes.values())
        if len(named) == len(inputs) or (named and takes_any):
            return call(partial(function, **others), takes, inputs)
        return function(*inputs.values(), **others)

    def _same_draws(self) -> Any:
        if self.on_cpu:
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.device], device_type=self.device.type)


def _hookable(path: str, module: Any) -> bool:
    """TorchScript takes no hooks, and torch.compile would keep ours in its compiled code."""
    return bool(path) and "_orig_mod" not in path and not isinstance(module, torch.jit.ScriptModule)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Sets the flag itself, since some modules merge weights in `eval()`. Undoes any caching."""
    attributes, buffers, training = (
        dict(vars(module)),
        dict(module._buffers.items()),
        module.training,
    )
    small = (x for x in buffers.values() if x is not None and x.numel() <= _STATE_VALUES)
    saved = [(x, x.clone()) for x in small if not x.is_meta and x.layout == torch.strided]
    module.training = False
    try:
        yield
    finally:
        module.training = training
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
        for name in [name for name, _ in module._buffers.items() if name not in buffers]:
            delattr(module, name)
        for name, x in buffers.items():
            module._buffers[name] = x
        for x, before in saved:
            if not torch.equal(x, before):
                x.data = x.data.copy_(before) if x.shape == before.shape else before
