"""The steps by which Sentence Transformers makes one embedding of an encoder's many."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.repository import CONFIG, STEPS, Repository

OUTPUT = "sentence_embedding"
_ATTRIBUTE = "sentence"  # of the encoder, which keeps its own layers' names
_LIBRARY = "sentence_transformers"
# Older folders have a flag for each mode. Their results are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Pooling(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__()
        flagged = [mode for flag, mode in _FLAGS.items() if keys.get(flag)]
        modes = keys.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in self.modes if mode not in _FLAGS.values()]:
            raise ValueError(f"no pooling mode is named '{unknown[0]}'")

    def forward(self, tokens: Any, mask: Any) -> Any:
        return torch.cat([_pooled(mode, tokens, mask[..., None] != 0) for mode in self.modes], -1)


def _pooled(mode: str, tokens: Any, real: Any) -> Any:
    """Padding may be on either side. As in the library, sums are in float32 at least."""
    if mode == "max":
        return tokens.masked_fill(~real, -torch.inf).amax(1)
    places = real.cumsum(1) * real  # from 1, and 0 for padding
    if mode in ("cls", "lasttoken"):
        place = 1 if mode == "cls" else real.sum(1, keepdim=True)
        return torch.where(real & (places == place), tokens, 0).sum(1)
    wide = torch.promote_types(tokens.dtype, torch.float32)
    weights = (places if mode == "weightedmean" else real).to(wide)
    count = weights.sum(1).clamp(min=1)
    divisor = count.sqrt() if mode == "mean_sqrt_len_tokens" else count
    return ((tokens * weights).sum(1) / divisor).to(tokens.dtype)


class _DenseStep(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = keys["in_features"], keys["out_features"]
        self.linear = torch.nn.Linear(*sizes, keys.get("bias", True))
        library, *_, name = keys.get("activation_function", "torch.nn.Tanh").split(".")
        if library != "torch":
            raise ValueError(f"the activation '{name}' is not PyTorch's")
        self.activation_function = getattr(torch.nn, name)()
        self.residual = None
        if keys.get("use_residual"):
            same = sizes[0] == sizes[1]
            self.residual = torch.nn.Identity() if same else torch.nn.Linear(*sizes, False)

    def forward(self, x: Any) -> Any:
        result = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return torch.nn.functional.normalize(x, dim=-1)


def _layer_norm(keys: Mapping[str, Any]) -> Any:
    step = torch.nn.Sequential()
    step.add_module("norm", torch.nn.LayerNorm(keys["dimension"]))
    return step


_AFTER_POOLING: Mapping[str, Callable[[Mapping[str, Any]], Any]] = {
    "Dense": _DenseStep,
    "Dropout": lambda _: torch.nn.Identity(),
    "LayerNorm": _layer_norm,
    "Normalize": lambda _: _Normalize(),
}


class SentenceHead(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, steps: Sequence[Any], longest: int | None) -> None:
        super().__init__()
        self.longest = longest  # the library cuts a text to so many tokens
        self.pooling, self.steps = steps[0], torch.nn.Sequential(*steps[1:])

    def forward(self, tokens: Any, mask: Any) -> Any:
        return self.steps(self.pooling(tokens, mask))

    def attach(self, encoder: Any) -> None:
        """The encoder then gives the sentence's embedding, and nothing else."""
        encoder.add_module(_ATTRIBUTE, self.eval())
        encoder.register_forward_hook(_embed, with_kwargs=True)


def _embed(encoder: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    given = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
    tokens, mask = result[0], given.get("attention_mask")
    mask = tokens.new_ones(tokens.shape[:2]) if mask is None else mask
    return {OUTPUT: getattr(encoder, _ATTRIBUTE)(tokens, mask)}


def longest_sentence(module: Any) -> int | None:
    head = getattr(module, _ATTRIBUTE, None)
    return head.longest if isinstance(head, SentenceHead) else None


def encoder_and_head(whole: Repository, place: str) -> tuple[Repository, SentenceHead | None]:
    """With no head, unless the folder lists steps after its encoder."""
    listed = whole.read(STEPS) or []
    if len(listed) < 2:
        return whole, None
    steps = []
    for index, step in enumerate(listed):
        library, *_, kind = step["type"].split(".")
        known = [["Transformer"], ["Pooling"], _AFTER_POOLING][min(index, 2)]
        keys = (whole.read(f"{step['path']}/{CONFIG}") if index else None) or {}
        ports = {keys.get(key) or OUTPUT for key in ("module_input_name", "module_output_name")}
        if library != _LIBRARY or kind not in known or ports != {OUTPUT}:
            cause = f"nnprec does not run step {index} of its {STEPS}, '{step['type']}'"
            hint = "load the model in a file of your own, and give FILE.py:NAME"
            raise UserError(cause, place=place, hint=hint)
        if index:
            with torch.device("meta"):  # so that no weight is drawn
                made = _Pooling(keys) if index == 1 else _AFTER_POOLING[kind](keys)
            steps.append(_with_weights(made, whole, step["path"]))
    encoder = Repository(f"{whole.name}/{listed[0]['path']}") if listed[0]["path"] else whole
    longest = (encoder.read("sentence_bert_config.json") or {}).get("max_seq_length")
    return encoder, SentenceHead(steps, longest)


def _with_weights(step: Any, whole: Repository, folder: str) -> Any:
    if step.state_dict():
        files = (whole.file(f"{folder}/{x}") for x in ("model.safetensors", "pytorch_model.bin"))
        if not (file := next(filter(None, files), None)):
            raise FileNotFoundError(f"'{folder}' has no weights")
        step.load_state_dict(load_state_dict(str(file)), assign=True)
    return step
