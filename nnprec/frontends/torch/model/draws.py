"""Random draws, such as dropout's masks, that are the same in every dtype, trace and real run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nnprec.frontends.torch.private import TorchDispatchMode, tree_map_only, without_dispatch_modes

_aten = torch.ops.aten
# These take at most a shape and a type from a tensor.
_FILLS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
    | {"bernoulli_", "uniform_", "normal_", "random_", "exponential_", "geometric_"}
    | {"log_normal_", "cauchy_"}
)
_AS_BFLOAT16 = -(2**16)  # keeps those bits of a float32, so that no dtype need round it
_PLACEMENT = "device", "generator", "memory_format", "pin_memory"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller restores the generators. A checkpoint replays PyTorch's own, so that is used."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    with _Drawing():
        yield


class _Drawing(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator._opname
        if operator is _aten.bernoulli.default:
            return (_drawn(_aten.rand_like.default, args[:1], {}, wide=True) < args[0]).to(args[0])
        if operator is _aten.bernoulli_.Tensor:
            return args[0].copy_(_drawn(_aten.rand_like.default, args[:1], {}, wide=True) < args[1])
        if operator is _aten.native_dropout.default and args[2] is not False:  # as on a GPU
            mask = _drawn(_aten.bernoulli_.float, (args[0], 1 - args[1]), {}).bool()
            return args[0] * mask * (1 / (1 - args[1])), mask
        if name == "normal" and (like := [*filter(torch.is_tensor, args)]):
            std = args[1] if len(args) > 1 else 1.0
            like = torch.broadcast_tensors(*like)
            return args[0] + std * _drawn(_aten.randn_like.default, like[:1], {})
        if name in _FILLS or name == "normal":
            drawn = _drawn(operator, args, kwargs)
            return args[0].copy_(drawn) if name.endswith("_") else drawn
        return operator(*args, **kwargs)


def _drawn(operator: Any, args: Any, kwargs: Any, wide: bool = False) -> Any:
    """Really drawn, on the CPU and in float32. Unless it is to stay `wide`, it is then cast."""
    like = next(filter(torch.is_tensor, args), None)
    dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
    device = kwargs.get("device") or ("cpu" if like is None else like.device)
    keywords = {key: x for key, x in kwargs.items() if key not in _PLACEMENT}
    if keywords.get("dtype"):
        keywords["dtype"] = _widened(dtype)

    def blank(x: Any) -> Any:
        return torch.empty(x.shape, dtype=_widened(x.dtype), device="cpu")

    with without_dispatch_modes():
        values = operator(*tree_map_only(torch.Tensor, blank, args), **keywords)
        if dtype and not wide and _is_fraction(operator, args):
            values = (values.view(torch.int32) & _AS_BFLOAT16).view(torch.float32)
    # As from torch.tensor, so that a trace can branch on a single number, as LayerDrop does.
    values = _aten.lift_fresh.default(values)
    return values.to(device, values.dtype if wide else dtype or values.dtype)


def _is_fraction(operator: Any, args: Any) -> bool:
    """A draw from [0, 1). Rounded to 16 bits, it could become 1 or cross a threshold."""
    if operator._opname == "uniform_":
        return args[1:] in ((), (0,), (0, 1))
    return operator._opname in ("rand", "rand_like")


def _widened(dtype: Any) -> Any:
    return torch.float32 if dtype.is_floating_point else dtype
