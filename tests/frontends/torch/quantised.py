"""Oracles and mistakes for quantised language models, in plain PyTorch and NumPy."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


@torch.no_grad()
def log_probabilities(module, tokens):
    return module(torch.as_tensor(tokens)).logits.double().log_softmax(-1)


def kl(original, other, tokens):
    """`original` may be its log-probabilities."""
    p = original if torch.is_tensor(original) else log_probabilities(original, tokens)
    return float((p.exp() * (p - log_probabilities(other, tokens))).sum(-1).mean())


def restored(module, original, parameters):
    """A copy in which these have the original's values."""
    module = copy.deepcopy(module)
    for name in parameters:
        module.get_parameter(name).data.copy_(original.get_parameter(name))
    return module


def fold_scales(module):
    """As AWQ and SmoothQuant do, in the first block. The function stays as it was."""
    random = torch.Generator().manual_seed(0)

    def drawn(count):
        return torch.randn(count, generator=random).mul(0.5).exp()

    if module.config.model_type == "gpt2":
        block, width = module.transformer.h[0], module.config.n_embd
        for norm, dense in ((block.ln_1, block.attn.c_attn), (block.ln_2, block.mlp.c_fc)):
            norm.weight /= (s := drawn(width))
            norm.bias /= s
            dense.weight *= s[:, None]
        block.attn.c_attn.weight[:, -width:] /= (s := drawn(width))
        block.attn.c_attn.bias[-width:] /= s
        block.attn.c_proj.weight *= s[:, None]
        return module
    block, offset = module.model.layers[0], float("gemma" in module.config.model_type)
    attention, mlp, norm = block.self_attn, block.mlp, block.input_layernorm
    norm.weight.copy_((norm.weight + offset) / (s := drawn(len(norm.weight))) - offset)
    for dense in (attention.q_proj, attention.k_proj, attention.v_proj):
        dense.weight *= s
    for first, second in ((attention.v_proj, attention.o_proj), (mlp.up_proj, mlp.down_proj)):
        first.weight /= (s := drawn(first.out_features))[:, None]
        if first.bias is not None:
            first.bias /= s
        heads = second.in_features // len(s)
        second.weight *= s.view(-1, attention.head_dim).repeat_interleave(heads, 0).ravel()
    return module


def compress(module, scheme, folder=None, group=64, ignore=("lm_head",)):
    """Rounds to nearest in one of compressed-tensors' schemes, and saves that in any folder."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(scheme, ["Linear"])
    keys = scheme.weights
    keys.group_size = keys.group_size and min(keys.group_size, group)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=[*ignore])
    quantization.apply_quantization_config(module, config)
    for layer in (x for x in module.modules() if hasattr(x, "weight_scale")):
        groups = layer.weight.detach().reshape(*layer.weight_scale.shape, -1)
        whole = None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), keys, whole)
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.copy_(zero)
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    if folder:
        compressor = ModelCompressor.from_pretrained_model(module)
        compressor.compress_model(module)
        module.save_pretrained(folder)
        compressor.update_config(folder)
    return module


class Mistake(NamedTuple):
    kind: str
    tensors: tuple[str, ...]
    change: Callable

    def plant(self, tensors):
        changed = self.change(*(tensors[name] for name in self.tensors))
        changed = changed if isinstance(changed, tuple) else (changed,)
        tensors.update(zip(self.tensors, map(np.float32, changed), strict=True))


def _mistake(kind, names, change):
    return Mistake(kind, tuple(f"{name}.weight" for name in names.split()), change)


def _halves(x, head=16):
    """transformers' order of a head's rows, from llama.cpp's."""
    return x.reshape(-1, head // 2, 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def _two_rows(x):
    return x[[1, 0, *range(2, len(x))]]


def _noisy(x):
    return x + np.random.default_rng(0).normal(0, 0.6 * x.std(), x.shape)


def _zeroed(x):
    return x * (np.arange(len(x)) >= 4)[:, None]


# For a Llama of three blocks or more, each in other tensors.
MISTAKES = [
    _mistake("permuted", "blk.0.attn_q", _halves),
    _mistake("permuted", "blk.0.attn_k", _halves),
    _mistake("permuted", "token_embd", lambda x: np.roll(x, 1, 0)),
    _mistake("permuted", "blk.0.ffn_gate", _two_rows),
    _mistake("permuted", "blk.0.ffn_down", lambda x: x[:, np.arange(x.shape[1]) ^ 1]),
    _mistake("permuted", "blk.0.ffn_up", lambda x: np.roll(x, 1)),
    _mistake("permuted", "blk.2.ffn_norm", lambda x: x[::-1]),
    _mistake("transposed", "blk.0.attn_output", lambda x: x.T),
    _mistake("transposed", "blk.1.ffn_down", lambda x: x.T.reshape(x.shape)),
    _mistake("shifted", "blk.0.attn_norm", lambda x: x + 1),
    _mistake("shifted", "blk.1.attn_v", lambda x: x + 0.3 * x.std()),
    _mistake("scaled", "blk.0.attn_v", lambda x: x * 1.1),
    _mistake("scaled", "blk.1.attn_q", lambda x: x / 8),
    _mistake("scaled", "blk.1.attn_output", lambda x: -x),
    _mistake("scaled", "output_norm", lambda x: x * 1.02),
    _mistake("swapped", "blk.1.ffn_gate blk.1.ffn_up", lambda a, b: (b, a)),
    _mistake("swapped", "blk.1.attn_norm blk.1.ffn_norm", lambda a, b: (b, a)),
    _mistake("differs", "blk.2.ffn_up", _noisy),
    _mistake("differs", "blk.2.ffn_down", _zeroed),
    _mistake("differs", "blk.2.attn_norm", np.ones_like),
]
