"""Hugging Face's dynamic rotary tables, with no branch on the positions' values.

They compute new frequencies for a sequence that is longer than the model was trained on, and keep
them. Here both sets are computed and one is chosen, as by a model that was just loaded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def fix_frequencies(module: Any) -> None:
    """Changes a borrowed module, if it is one that transformers' `dynamic_rope_update` runs."""
    kinds = getattr(module, "rope_type", None) if hasattr(module, "original_max_seq_len") else None
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    if dynamic := [layer for layer, kind in by_layer.items() if kind == "dynamic"]:
        steady = by_layer | dict.fromkeys(dynamic, "default")
        module.rope_type = steady if isinstance(kinds, dict) else steady[None]
        module.forward = partial(_forward, module, module.forward, dynamic)


def _forward(
    module: Any,
    run: Callable[..., Any],
    dynamic: list[str | None],
    x: Any,
    position_ids: Any,
    layer_type: str | None = None,
) -> Any:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    options, prefix = ({"layer_type": layer_type}, f"{layer_type}_") if layer_type else ({}, "")
    if layer_type not in dynamic:
        return run(x, position_ids, **options)
    length = position_ids.max() + 1
    grown, _ = ROPE_INIT_FUNCTIONS["dynamic"](module.config, seq_len=length, **options)
    name, original = f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq")
    before = module._buffers[name]
    module._buffers[name] = torch.where(length > module.original_max_seq_len, grown, original)
    try:
        return run(x, position_ids, **options)
    finally:
        module._buffers[name] = before
