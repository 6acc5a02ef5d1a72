"""A small Llama with random weights, and small bugs to plant in its deployed copy."""

import copy

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.activations import QuickGELUActivation

DTYPES = ("float32", "float16", "bfloat16")
LENGTH = 24
# The relative size of a wrong scale: some five times the rounding noise in the middle of the model.
SMALL = {"float32": 5e-6, "float16": 6e-3, "bfloat16": 5e-2}


def language_model(seed, attention="eager", spread=0.1, layers=3):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_act="gelu",
        initializer_range=spread,
        attn_implementation=attention,
    )
    model = LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(weight, 0.7, 1.3)
    return model


def tokens(seed, padding=None):
    """`padding` is "left", "right" or None."""
    ids = torch.randint(128, (4, LENGTH), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [17], [9], [20]])).long()
    masks = {"attention_mask": mask.flip(1) if padding == "left" else mask} if padding else {}
    return {"input_ids": ids, **masks}


def deployed_copy(model, dtype, attention=None):
    other = copy.deepcopy(model)
    other.set_attn_implementation(attention or model.config._attn_implementation)
    return other if dtype.startswith("autocast") else other.to(getattr(torch, dtype))


def wrong_activation(mlp, dtype):
    near = {"float32": nn.GELU("tanh"), "float16": QuickGELUActivation(), "bfloat16": nn.SiLU()}
    mlp.act_fn = near[dtype]
    return ".act_fn"


def attention_scale(attention, dtype):
    attention.scaling *= 1 + 2 * SMALL[dtype]


def residual_scale(layer, dtype):
    """In the block's own code, between two of its children."""

    def forward(x, **options):
        x = x * (1 + SMALL[dtype]) + layer.self_attn(layer.input_layernorm(x), **options)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    layer.forward = forward


def gate_scale(mlp, dtype):
    gain = 1 + SMALL[dtype]
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x) * gain) * mlp.up_proj(x))


def first_epsilon(norm, dtype):
    """The embeddings have a mean square of 0.01, and the right epsilon is 1e-6."""
    norm.variance_epsilon = {"float32": 1.1e-6, "float16": 1e-4, "bfloat16": 1e-3}[dtype]


def last_epsilon(norm, dtype):
    norm.variance_epsilon = {"float32": 1e-4, "float16": 3e-2, "bfloat16": 0.3}[dtype]


def rotary_base(rotary, dtype):
    base = {"float32": 10_001, "float16": 10_500, "bfloat16": 15_000}[dtype]
    rotary.inv_freq = (base ** -(torch.arange(8) / 8)).to(rotary.inv_freq.dtype)


def _mask(allowed, module, dtype):
    if module.config._attn_implementation == "sdpa":
        return allowed[None, None]
    floats = getattr(torch, dtype)
    return torch.where(allowed, 0, torch.finfo(floats).min).to(floats)[None, None]


def leaking_mask(model, dtype):
    """The model makes the mask, and every block inherits it. One token sees the next."""
    allowed, forward = torch.ones(LENGTH, LENGTH).tril().bool(), model.forward
    allowed[10, 11] = True
    mask = _mask(allowed, model, dtype)
    model.forward = lambda **options: forward(**options | {"attention_mask": mask})


def short_window(attention, dtype):
    """The last four tokens lose sight of the first few."""
    allowed = torch.ones(LENGTH, LENGTH).tril().triu(5 - LENGTH).bool()
    mask, forward = _mask(allowed, attention, dtype), attention.forward
    attention.forward = lambda **options: forward(**options | {"attention_mask": mask})


def narrow_layer(linear, dtype):
    narrow = {"float32": torch.float16, "float16": torch.bfloat16}.get(dtype, torch.float8_e4m3fn)

    def rounded(x):
        return x.to(narrow).to(x.dtype)

    linear.forward = lambda x: rounded(nn.functional.linear(rounded(x), rounded(linear.weight)))


BUGS = {
    "A wrong activation": (wrong_activation, "model.layers.1.mlp"),
    "A wrong scale of the attention": (attention_scale, "model.layers.1.self_attn"),
    "A wrong scale of the residual": (residual_scale, "model.layers.1"),
    "A wrong scale of the gate": (gate_scale, "model.layers.2.mlp"),
    "A wrong epsilon in the first norm": (first_epsilon, "model.layers.0.input_layernorm"),
    "A wrong epsilon in the last norm": (last_epsilon, "model.norm"),
    "A wrong rotary base": (rotary_base, "model.rotary_emb"),
    "A mask that leaks one token": (leaking_mask, "model"),
    "A window in one block's mask": (short_window, "model.layers.2.self_attn"),
    "One layer in a narrower type": (narrow_layer, "model.layers.1.mlp.down_proj"),
}


def with_bug(model, dtype, name):
    """The deployed copy, and the path of the module at fault."""
    (plant, path), deployed = BUGS[name], deployed_copy(model, dtype)
    return deployed, path + (plant(deployed.get_submodule(path), dtype) or "")
