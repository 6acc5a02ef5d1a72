"""Converts a checkpoint's dense weights one at a time, as a real run reads them.

A copy of all of them in float32 would take twice the memory of a 16-bit checkpoint. So each has an
empty stand-in, whose pages take no memory until they are written.
"""

from typing import Any

import torch

from nnprec.frontends.torch.model.user_model import TURN, TorchModel

# What can be asked of a stand-in that has no values yet.
_ABOUT = [getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "shape")]
_ABOUT.append(torch.Tensor.is_floating_point)


def deferrable(model: TorchModel, device: Any) -> set[int]:
    """By id. A user's own module may read a weight in ways that no hook sees, as in C++."""
    if not model.loaded_types or model.needs_autograd or device != "cpu":
        return set()
    with TURN:
        weights = [x.weight for x in model.modules.values() if type(x) is torch.nn.Linear]
    return {id(x) for x in weights if type(x) is torch.nn.Parameter}


class DeferredWeights:
    def __init__(self) -> None:
        self._sources: dict[int, Any] = {}  # by the id of the stand-in
        self._room = torch.empty(0, device="cpu")

    def add(self, stand_in: Any, source: Any) -> None:
        self._sources[id(stand_in)] = source.detach()

    def read_by(self, function: Any, x: Any) -> Any:
        """The tensor that a call is to get. Any but a dense layer's fills a stand-in for good."""
        if id(x) not in self._sources or function in _ABOUT:
            return x
        if function is not torch.nn.functional.linear or not x.is_contiguous():
            return x.copy_(self._sources.pop(id(x)))
        if self._room.numel() < x.numel() or self._room.dtype != x.dtype:
            self._room = x.new_empty(x.numel())
        return self._room[: x.numel()].view(x.shape).copy_(self._sources[id(x)])
