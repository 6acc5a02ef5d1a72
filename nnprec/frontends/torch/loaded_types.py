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
        wide = [glob.replace("*", ".*") for glob in built._get_dtype_plan(dtype)]
        stored = built.state_dict().keys()
        named = (
            *built.named_parameters(remove_duplicate=False),
            *built.named_buffers("", True, False),
        )
        for name, tensor in named:
            is_wide = name in stored and any(re.search(pattern, name) for pattern in wide)
            types[path + name] = torch.float32 if is_wide else tensor.dtype
    return types


def _outermost(module: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(module, transformers.PreTrainedModel):
        return [(path, module)]
    return [
        x for name, child in module.named_children() for x in _outermost(child, f"{path}{name}.")
    ]
