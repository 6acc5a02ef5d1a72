"""The types that `from_pretrained(dtype=...)` gives a model's tensors, which `to` would not."""

import copy
import re
from typing import Any

import torch
import transformers


def loaded_types(root: Any, dtype: Any) -> dict[str, Any]:
    """By name. Each tensor gets the type that the model's code makes it in, or else float32."""
    types: dict[str, Any] = {}
    for path, module in _outermost(root, ""):
        with torch.device("meta"):
            built = type(module)._from_config(copy.deepcopy(module.config), dtype=dtype)
        made = dict(built.named_buffers(remove_duplicate=False)) | built.state_dict()
        types |= {path + name: tensor.dtype for name, tensor in made.items()}
        for glob in built._get_dtype_plan(dtype):
            wide = filter(re.compile(glob.replace("*", ".*")).search, module.state_dict())
            types |= {path + name: torch.float32 for name in wide}
    return types


def _outermost(module: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(module, transformers.PreTrainedModel):
        return [(path, module)]
    return [
        x for name, child in module.named_children() for x in _outermost(child, f"{path}{name}.")
    ]
