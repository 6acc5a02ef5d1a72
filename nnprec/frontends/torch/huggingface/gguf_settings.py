"""The transformers configuration that computes what llama.cpp computes from a file's settings.

transformers' own table of these passes over what it does not know, such as a rotary scaling. Here
a setting that is not followed is refused.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import transformers

from nnprec.errors import UserError, listed
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile

_Keys = dict[str, Any]
_SCALING = "rope.scaling."
_COUNT = re.compile(
    r"[a-z_]+_length|block_count|attention\.(head_count.*|.*_length|sliding_window)"
)


class _Settings:
    """Those of the file's architecture, each of which is struck off as it is read."""

    def __init__(self, file: GgufFile) -> None:
        self.tensors, self._place = file.tensors, str(file.parts[0])
        self._prefix = f"{file.architecture}."
        own = ((key, x) for key, x in file.settings.items() if key.startswith(self._prefix))
        self._unread = {key.removeprefix(self._prefix): x for key, x in own}

    def take(self, key: str, default: Any = ...) -> Any:
        if (value := self._unread.pop(key, default)) is ...:
            raise UserError(f"the setting '{self._prefix}{key}' is missing", place=self._place)
        if value is not default and (wanted := _fault(key, value)):
            cause = f"the setting '{self._prefix}{key}' must be {wanted}, not {str(value)[:40]}"
            raise UserError(cause, place=self._place)
        return value

    def allow(self, key: str, *values: Any) -> Any:
        """The setting if it has one of these values, and otherwise the first of them."""
        return self.take(key) if self._unread.get(key, ...) in values else values[0]

    def refuse_unread(self) -> None:
        for key, value in self._unread.items():
            cause = f"nnprec cannot follow the setting {self._prefix}{key} = {str(value)[:40]}"
            raise UserError(cause, place=self._place)


def _fault(key: str, value: Any) -> str | None:
    """What a setting should have been. llama.cpp takes 0 for an optional number that is not set."""
    if _COUNT.fullmatch(key):
        return None if isinstance(value, int) and value > 0 else "a whole number above 0"
    is_finite = isinstance(value, int | float) and math.isfinite(value)
    if "freq_base" in key:
        return None if is_finite and value > 0 else "a number above 0"
    if key.endswith(("epsilon", "softcapping", "factor", "length")):
        return None if is_finite and value >= 0 else "a number of at least 0"
    return None


def _gpt2(settings: _Settings) -> _Keys:
    return {
        "model_type": "gpt2",
        "n_positions": settings.take("context_length"),
        "n_embd": settings.take("embedding_length"),
        "n_inner": settings.take("feed_forward_length"),
        "n_layer": settings.take("block_count"),
        "n_head": settings.take("attention.head_count"),
        "layer_norm_epsilon": settings.take("attention.layer_norm_epsilon"),
    }


def _llama(settings: _Settings) -> _Keys:
    width, heads = settings.take("embedding_length"), settings.take("attention.head_count")
    head = settings.take("attention.key_length", width // heads)
    settings.allow("attention.value_length", head)
    settings.allow("rope.dimension_count", head)
    return {
        "model_type": "llama",
        "max_position_embeddings": settings.take("context_length"),
        "hidden_size": width,
        "intermediate_size": settings.take("feed_forward_length"),
        "num_hidden_layers": settings.take("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.take("attention.head_count_kv", heads),
        "head_dim": head,
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rotary(settings),
        "attention_bias": "blk.0.attn_q.bias" in settings.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in settings.tensors,
    }


def _rotary(settings: _Settings) -> _Keys:
    kind = settings.allow(f"{_SCALING}type", "linear", "yarn", "none")
    factor = settings.take(f"{_SCALING}factor", 1.0)
    trained = settings.take(f"{_SCALING}original_context_length", None)
    settings.take(f"{_SCALING}finetuned", None)
    keys = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base", 10000.0)}
    if kind != "none" and factor not in (0, 1):
        keys |= {"rope_type": kind, "factor": factor}
        if kind == "yarn" and trained:
            keys["original_max_position_embeddings"] = trained
    return keys


def _gemma(settings: _Settings, model_type: str, largest: int) -> _Keys:
    """No setting holds the scale of the queries. llama.cpp tells it by the count of blocks."""
    keys = _llama(settings)
    share = keys["hidden_size"] // keys["num_attention_heads"]
    return keys | {
        "model_type": model_type,
        "sliding_window": settings.take("attention.sliding_window"),
        "query_pre_attn_scalar": share
        if keys["num_hidden_layers"] == largest
        else keys["head_dim"],
    }


def _gemma2(settings: _Settings) -> _Keys:
    return _gemma(settings, "gemma2", 46) | {
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: _Settings) -> _Keys:
    keys = _gemma(settings, "gemma3_text", 62)
    local = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base_swa", 10000.0)}
    return keys | {
        "rope_parameters": {"full_attention": keys["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": settings.take("final_logit_softcapping", None) or None,
    }


_ARCHITECTURES: Mapping[str, Callable[[_Settings], _Keys]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": lambda settings: _llama(settings) | {"model_type": "qwen2"},
    "qwen3": lambda settings: _llama(settings) | {"model_type": "qwen3"},
}


# The file's names for those that may differ from an original's.
_NAMES = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "n_head": "attention.head_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_scaling": "rope.scaling",
    "rope_theta": "rope.freq_base",
    "full_attention/rope_scaling": "rope.scaling",
    "full_attention/rope_theta": "rope.freq_base",
    "sliding_attention/rope_theta": "rope.freq_base_swa",
    "sliding_window": "attention.sliding_window",
}


def setting_names(file: GgufFile) -> dict[str, str]:
    return {key: f"{file.architecture}.{name}" for key, name in _NAMES.items()}


def configuration(file: GgufFile) -> Any:
    place = str(file.parts[0])
    if file.architecture not in _ARCHITECTURES:
        cause = f"nnprec does not read the architecture '{file.architecture[:40]}' from GGUF files"
        hint = f"it reads {listed([*_ARCHITECTURES], len(_ARCHITECTURES))}"
        raise UserError(cause, place=place, hint=hint)
    if not (table := file.tensors.get("token_embd.weight")):
        raise UserError("the file has no tensor 'token_embd.weight'", place=place)
    settings = _Settings(file)
    keys = _ARCHITECTURES[file.architecture](settings)
    settings.take("vocab_size", None)
    settings.allow("attention.causal", True)
    settings.allow("expert_count", 0)
    settings.allow("expert_used_count", 0)
    settings.refuse_unread()
    if (blocks := keys.get("num_hidden_layers") or keys.get("n_layer", 0)) > len(file.tensors):
        raise UserError(f"the file has too few tensors for its {blocks:,} blocks", place=place)
    for token in ("bos", "eos"):
        keys[f"{token}_token_id"] = file.settings.get(f"tokenizer.ggml.{token}_token_id")
    tied = "output.weight" not in file.tensors
    return transformers.AutoConfig.for_model(
        **keys, vocab_size=table.shape[0], tie_word_embeddings=tied, pad_token_id=None
    )
