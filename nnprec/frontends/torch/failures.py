"""What a real run raises: in which module, and whether another device would raise it too."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nnprec.engine.witness import RunFailed
from nnprec.frontends.torch.model import TorchModel, current_line, last_line, summary

# PyTorch's words for a kernel that this kind of device lacks, and for a lack of this machine's.
_NO_KERNEL = re.compile("not implemented for|with arguments from the 'CPU' backend")
_NOT_HERE = re.compile(
    "could not create a primitive|mkldnn|onednn|allocate memory|out of memory", re.I
)


def run_failure(error: BaseException, model: TorchModel, caught: bool = False) -> RunFailed:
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


class GoingOn(TorchFunctionMode):  # type: ignore[misc]
    """Runs a step that raises in float32 instead, so that one error does not hide the next."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self._model, self.failures = model, list[RunFailed]()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = args, kwargs or {}
        try:
            return function(*args, **given[1])
        except RuntimeError as error:
            narrow = [dtype for x in tree_leaves(given) if (dtype := _narrow_type(x))]
            if not narrow:
                raise
            self.failures.append(run_failure(error, self._model, caught=True))
        args, kwargs = tree_map_only((torch.Tensor, torch.dtype), _widened, given)
        result = function(*args, **(kwargs or {}))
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
