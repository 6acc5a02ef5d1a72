"""What is exported in a model's place: the borrowed model, with blanks for its weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef

from nnprec.frontends.torch.arguments import call, parameters_of
from nnprec.frontends.torch.borrowing import Borrowed
from nnprec.frontends.torch.experts import fix_routing
from nnprec.frontends.torch.hooks import Hooks, Intercepting
from nnprec.frontends.torch.model import TorchModel, current_line
from nnprec.frontends.torch.nested import named_outputs
from nnprec.frontends.torch.rotary import fix_frequencies

ROOT = "model"  # the attribute that holds the model
LINE = "nnprec_line"  # among a node's `custom` notes, which decompositions keep
NARROWS_TO = "nnprec_narrows_to"  # another: autocast's type, where that is on


class Notes:
    """What a stand-in learns. Export would undo any change to a module's own attributes."""

    def __init__(self, loan: Borrowed) -> None:
        self.loan = loan
        self._originals: dict[StorageWeakRef, tuple[str, Any]] = {}  # by their blanks' storage
        self.outputs: list[str] = []
        self.recorded: dict[str, Any] = {}  # the modules' inputs and outputs

    def blank(self, name: str, tensor: Any, dtype: Any) -> Any:
        """What stands for one of the user's tensors. It is never written, so takes no memory."""
        blank = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        original = self.loan.state.lasting(tensor)
        self._originals[StorageWeakRef(blank.untyped_storage())] = name, original
        return blank

    def original(self, tensor: Any) -> tuple[str, Any]:
        """The name and the tensor that a blank stands for. Any other has no name."""
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided:
            return "", tensor
        unnamed = "", self.loan.state.lasting(tensor)
        return self._originals.get(StorageWeakRef(tensor.untyped_storage()), unnamed)

    def record(self, name: str, tensor: Any, maker: str) -> None:
        """It takes a copy, since a later step may change the tensor in place."""
        self.recorded[name] = tensor.clone()


class StandIn(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs in order, and gives a flat list: the outputs, and then the modules' own."""

    def __init__(
        self, model: TorchModel, loan: Borrowed, inputs: Sequence[str], dtype: Any, record: bool
    ) -> None:
        """With no `dtype`, tensors keep their types. `record` asks for the modules' outputs."""
        super().__init__()
        self.notes = Notes(loan)
        self._inputs, self._fixed, self._takes = inputs, model.fixed, parameters_of(model)
        loan.move(dtype, "cpu", self.notes.blank)
        self.model: Any = model.function
        hooks = Hooks(self.notes.record)
        for path, module in model.modules.items():
            fix_routing(module)
            fix_frequencies(module)
            if path and record:
                hooks.attach(path, module)

    def forward(self, *tensors: Any) -> list[Any]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        with (
            Intercepting(_noting_lines),
            Intercepting(_through_data),
            self.notes.loan.following(tracing=True),
        ):
            returned = call(partial(self.model, **self._fixed), self._takes, inputs)
        outputs = named_outputs(returned)
        self.notes.outputs += outputs
        return [*outputs.values(), *self.notes.recorded.values()]


def _noting_lines(function: Any, args: Any, kwargs: Any) -> Any:
    """Gives each node its line. Export's own stack traces have only functions named `forward`."""
    result, tracing = function(*args, **kwargs), get_proxy_mode()
    for node in reversed(tracing.tracer.graph.nodes) if tracing else ():
        if LINE in node.meta.get("custom", ()):
            break
        line = current_line() if node.op == "call_function" else ""
        narrow = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        node.meta["custom"] = {LINE: line, NARROWS_TO: narrow}
    return result


def _through_data(function: Any, args: Any, kwargs: Any) -> Any:
    """A trace loses sight of `x.data`, by which older code constrains its weights."""
    if getattr(function, "__self__", None) is not torch.Tensor.data:
        return function(*args, **kwargs)
    tensor, *assigned = args
    return tensor.copy_(*assigned) if assigned else tensor.detach()
