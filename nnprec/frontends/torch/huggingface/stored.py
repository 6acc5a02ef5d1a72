"""What a module's checkpoint records: how its tensors were stored, and its settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nnprec.engine.checkpoint import Activations, Checkpoint, Setting, StoredTensor
from nnprec.frontends.torch.kernels import type_name

_ATTRIBUTE = "nnprec_checkpoint"  # of a module that we made
# The keys of a configuration that change its results, and none of its shapes.
_SETTINGS = re.compile(
    r".*eps(ilon)?|.*softcapping|query_pre_attn_scalar|num_attention_heads|n_head|sliding_window"
)


def note_storage(
    module: Any,
    tensors: Mapping[str, StoredTensor],
    activations: Activations | None = None,
    names: Mapping[str, str] | None = None,
) -> None:
    """The other parameters are as the module holds them. `names` are the file's for settings."""
    transposed = transposed_weights(module)
    plain = {
        name: StoredTensor(name, type_name(x.dtype), x.nbytes, transposed=name in transposed)
        for name, x in module.named_parameters()
    }
    settings = {
        key: Setting((names or {}).get(key, key), value) for key, value in _settings(module)
    }
    setattr(module, _ATTRIBUTE, Checkpoint({**plain, **tensors}, settings, activations))


def checkpoint_of(module: Any) -> Checkpoint:
    own = {key: Setting(key, value) for key, value in _settings(module)}
    return getattr(module, _ATTRIBUTE, Checkpoint(settings=own))


def transposed_weights(module: Any) -> set[str]:
    layers = module.named_modules()
    return {f"{path}.weight" for path, layer in layers if is_transposed(layer)}


def is_transposed(layer: Any) -> bool:
    """GPT-2's dense layers hold their weights with the summed axis first."""
    return type(layer).__name__ == "Conv1D"


def _settings(module: Any) -> Iterator[tuple[str, float | tuple[float, ...]]]:
    if not hasattr(config := getattr(module, "config", None), "get_text_config"):
        return
    keys = config.get_text_config().to_dict()  # type: ignore[union-attr]
    for key, value in keys.items():
        if _SETTINGS.fullmatch(key) and isinstance(value, int | float):
            yield key, float(value)
        elif key.endswith("softcapping"):
            yield key, 0.0  # as llama.cpp says that there is no cap
    rotary = keys.get("rope_parameters") or {}
    kinds = {"": rotary} if "rope_theta" in rotary else rotary  # of layers
    for kind, own in kinds.items():
        if isinstance(own, Mapping) and (base := own.get("rope_theta")):
            prefix = f"{kind}/" if kind else ""
            yield f"{prefix}rope_theta", float(base)
            if factors := _rotary_factors(module, f"{kind}_inv_freq".lstrip("_"), base):
                yield f"{prefix}rope_scaling", factors


def _rotary_factors(module: Any, buffer: str, base: float) -> tuple[float, ...]:
    """What multiplies each frequency. Files spell one scaling in several ways."""
    found = (x for name, x in module.named_buffers() if name.rpartition(".")[2] == buffer)
    table = next(found, None)
    # A module that was cast to 16 bits has rounded its table, which no setting did.
    if table is None or table.is_meta or table.itemsize < 4:
        return ()
    return tuple(x * base ** (i / len(table)) for i, x in enumerate(table.tolist()))
