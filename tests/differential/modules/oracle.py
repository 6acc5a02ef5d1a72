"""What the gate must say of a module, from PyTorch really running it on the CPU."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tests.differential.modules.hazards import FEATURES
from tests.differential.oracle import Judge, Output, Ruling


class InFloat64(TorchDispatchMode):
    """Also widens what `module.double()` cannot reach: casts, plain tensors and unlisted layers."""

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        def widened(x):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                return x.double()
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

        arguments, named = tree_map(widened, (arguments, named or {}))
        return tree_map(widened, operator(*arguments, **named))


def tensors_in(result, name: str = "output") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping):
        for key, value in result.items():
            yield from tensors_in(value, f"{name}[{key!r}]")
    elif isinstance(result, tuple | list):
        yield from tensors_in(dict(enumerate(result)), name)
    elif hasattr(result, "__dict__"):
        yield from tensors_in(vars(result), name)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # the "eager" backend launches the same kernels
def call(module, inputs, dtype=None) -> dict[str, torch.Tensor]:
    """On all the samples at once, which stay as they are."""
    given = {
        n: x.to(dtype if x.is_floating_point() else None, copy=True) for n, x in inputs.items()
    }
    return dict(tensors_in(module(**given)))


def really(case) -> dict[str, torch.Tensor]:
    module, inputs, _ = case.build()
    narrow = getattr(torch, case.format)
    if case.format == case.dtype:
        return call(module.eval().to(narrow), inputs, narrow)
    with torch.autocast("cpu", narrow):
        return call(module.eval(), inputs)


def exactly(case) -> dict[str, torch.Tensor]:
    module, inputs, _ = case.build()
    module.eval().double()
    with InFloat64():
        return call(module, inputs, torch.float64)


def samples_first(x: torch.Tensor, samples: int) -> np.ndarray:
    """A result that has no axis of samples, such as a loss, is one sample."""
    array = (x.double() if x.is_floating_point() else x).detach().numpy()
    return np.moveaxis(array, x.shape.index(samples), 0) if samples in x.shape else array[None]


class Oracle(Judge):
    def __init__(self, case) -> None:
        super().__init__({}, case.format, case.budget)
        truths, self.error, self.device = exactly(case), None, case.device
        try:
            values = really(case)
        except (RuntimeError, ValueError) as error:
            self.error = str(error).splitlines()[0]
            return
        parts = case.build().parts
        for name, exact in truths.items():
            truth, real = (samples_first(x, case.samples) for x in (exact, values[name]))
            if exact.is_floating_point():
                aimed = parts if truth.shape[-1] == FEATURES else ()
                self.outputs[name] = Output(real, truth, aimed)
            else:
                self.outputs[name] = real != truth

    @cached_property
    def rulings(self) -> list[Ruling]:
        if not self.error:
            return super().rulings
        # A kernel that this processor lacks says nothing of others, and one that all CPUs lack
        # says nothing of a device that was not named.
        is_open = "could not create a primitive" in self.error or (
            not self.device and "not implemented for" in self.error
        )
        return [Ruling("close" if is_open else "fail", f"PyTorch raises: {self.error}")]
