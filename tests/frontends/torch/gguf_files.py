"""Writes transformers models as GGUF files that llama.cpp's programs accept."""

import json

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from nnprec.data.text import OWN_SENTENCES

_END = "<|endoftext|>"


def _scaled(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **keys}}


# Arguments of `tiny`, for each architecture and each setting that changes what it computes.
KINDS = {
    "llama": {"blocks": 2},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "linear": _scaled("linear"),
    "yarn": _scaled("yarn", original_max_position_embeddings=64),
    "llama3": _scaled(
        "llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0
    ),
    "gpt2": {"model_type": "gpt2"},
    "untied gpt2": {"model_type": "gpt2", "tie_word_embeddings": False},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gemma2": {
        "model_type": "gemma2",
        "blocks": 2,
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "gemma3": {"model_type": "gemma3_text", "blocks": 6, "sliding_window": 8},
}


def byte_tokenizer(lines=OWN_SENTENCES, size=320):
    """GPT-2's kind, with a few merges."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(lines, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=_END, eos_token=_END
    )


def tiny(model_type="llama", width=32, blocks=1, vocabulary=320, seed=0, **changes):
    """With drawn weights, norms and biases. K-quants need a width that divides by 256."""
    keys = {
        "hidden_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "vocab_size": vocabulary,
        "initializer_range": width**-0.5,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if model_type != "gpt2":
        keys |= {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    if model_type.startswith("gemma"):
        keys["query_pre_attn_scalar"] = width // 4
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **keys | changes)
    module = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return module


def write_gguf(
    module, path, tokenizer=None, type="F32", *, edit=None, settings=(), pre="gpt-2", per_part=0
):
    """Gives the file, or its first part if each is to have `per_part` tensors.

    `type` is that of the matrices, or a function of the tensor's name that gives it. The gguf
    package makes F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0. `edit` may change the dict of tensors
    in the file's layout, and `settings` replace the architecture's own.
    """
    architecture = module.config.model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_part)
    for key, value in (_settings(module.config) | dict(settings)).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[value.__class__](f"{architecture}.{key}", value)
    _add_tokenizer(writer, tokenizer or byte_tokenizer(), module.config.vocab_size, pre)
    tensors = _tensors(module, architecture)
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim == 2 and "position" not in name
        kind = (type(name) if callable(type) else type) if is_matrix else "F32"
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _settings(config):
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return keys | {
            "feed_forward_length": config.n_inner or 4 * config.n_embd,
            "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        }
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rotary["rope_theta"]),
    }
    if rotary["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rotary["rope_type"], "rope.scaling.factor": rotary["factor"]}
    if rotary["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rotary["original_max_position_embeddings"]
    if config.model_type.startswith("gemma"):
        keys["attention.sliding_window"] = config.sliding_window
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, key, None):
            keys[key] = getattr(config, key)
    return keys


def _add_tokenizer(writer, tokenizer, size, pre):
    ids = {index: token for token, index in tokenizer.get_vocab().items()}
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    kinds = gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([ids.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def _tensors(module, architecture):
    """As llama.cpp's converter lays them out."""
    config, tensors = module.config, {}
    key = gguf.MODEL_ARCH[architecture.upper()]
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    for path, parameter in module.named_parameters():
        name = names.get_name(path, (".weight", ".bias"))
        values = parameter.detach().float().numpy().copy()
        if architecture == "gpt2" and name.startswith("blk."):
            values = values.T
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        tensors[name] = values
    if (rotary := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "llama3":
        plain = rotary["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = np.float32(plain / module.model.rotary_emb.inv_freq.numpy())
    return tensors
