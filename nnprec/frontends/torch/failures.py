"""What a real run raises: in which module, and whether another device would raise it too."""

import re
import traceback
from typing import Any

import torch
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


def going_on(
    model: TorchModel, failures: list[RunFailed], function: Any, args: Any, kwargs: Any
) -> Any:
    """Notes a step that raises and runs it in float32, so that one error does not hide the next."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        narrow = [dtype for x in tree_leaves((args, kwargs)) if (dtype := _narrow_type(x))]
        if not narrow:
            raise
        failures.append(run_failure(error, model, caught=True))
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
