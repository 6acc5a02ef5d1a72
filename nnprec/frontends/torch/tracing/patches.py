"""Changes to Hugging Face's modules, while they are borrowed, without which they have no trace."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch


def fix_routing(module: Any) -> None:
    """Gives a mixture of experts shapes that do not depend on the routing.

    transformers sorts all the batch's tokens by expert. That would tie the samples together, and
    one token's changed choice would shift every other's row. Here each token has a row at every
    expert, which is 0 unless it chose that one. The chosen rows get the same arithmetic as before.
    """
    if all(hasattr(module, name) for name in ("config", "num_experts", "_apply_gate")):
        module.config = copy(module.config)
        module.config._experts_implementation_internal = "grouped_mm"
        module.forward = partial(_every_expert, module.forward, module.num_experts)


def _every_expert(
    run: Callable[..., Any], count: int, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    tokens, width = hidden_states.shape
    experts = torch.arange(count)[:, None]
    chosen = (top_k_index == experts[..., None]).any(-1, keepdim=True)
    rows = torch.where(chosen, hidden_states, 0).reshape(-1, width)
    owners = experts.expand(count, tokens).reshape(-1, 1)
    # PyTorch's own grouped product can be traced only in bfloat16, and transformers' in any type.
    with patch("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False, create=True):
        results = run(rows, owners, rows.new_ones(len(rows), 1)).reshape(count, tokens, -1)
    own = results[top_k_index, torch.arange(tokens)[:, None]]
    return (own * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def fix_frequencies(module: Any) -> None:
    """Takes the branch on the positions' values out of a dynamic rotary table.

    It computes new frequencies for a sequence that is longer than the model was trained on, and
    keeps them. Here both sets are computed and one is chosen, as by a model that was just loaded.
    """
    kinds = getattr(module, "rope_type", None) if hasattr(module, "original_max_seq_len") else None
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    if dynamic := [layer for layer, kind in by_layer.items() if kind == "dynamic"]:
        steady = by_layer | dict.fromkeys(dynamic, "default")
        module.rope_type = steady if isinstance(kinds, dict) else steady[None]
        module.forward = partial(_both_tables, module, module.forward, dynamic)


def _both_tables(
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
