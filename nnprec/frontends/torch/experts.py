"""Hugging Face's mixtures of experts, with shapes that do not depend on the routing.

They sort all the batch's tokens by expert. That would tie the samples together, and one token's
changed choice would shift every other's row. Here each token has a row at every expert, which is 0
unless it chose that one. The chosen rows get the same arithmetic as before.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch


def fix_routing(module: Any) -> None:
    """Changes a borrowed module, if it is one that transformers' experts interface runs."""
    if all(hasattr(module, name) for name in ("config", "num_experts", "_apply_gate")):
        module.config = copy(module.config)
        module.config._experts_implementation_internal = "grouped_mm"
        module.forward = partial(_forward, module.forward, module.num_experts)


def _forward(
    run: Callable[..., Any], count: int, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    tokens, width = hidden_states.shape
    experts = torch.arange(count)[:, None]
    chosen = (top_k_index == experts[..., None]).any(-1, keepdim=True)
    rows = torch.where(chosen, hidden_states, 0).reshape(-1, width)
    owners = experts.expand(count, tokens).reshape(-1, 1)
    results = run(rows, owners, rows.new_ones(len(rows), 1)).reshape(count, tokens, -1)
    own = results[top_k_index, torch.arange(tokens)[:, None]]
    return (own * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
