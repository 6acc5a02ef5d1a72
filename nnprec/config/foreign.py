"""Other frameworks' names for layers and keys. Each has that framework's meaning, or is refused."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nnprec.config.document import place_of
from nnprec.config.section import shown, spelled
from nnprec.errors import UserError


@dataclass(frozen=True)
class Meaning:
    """One of our types, and how a name's own framework differs from it."""

    type: str
    defaults: Mapping[str, float] = field(default_factory=dict)
    axes: int | None = None  # the meanings agree only for samples of this rank, or with `axis` set
    otherwise: str = ""  # what to write for other samples


_CHANNELS_FIRST = "with the channels on a sample's first axis, where Keras has them last"
_KERAS_EPS = {"eps": 1e-3}
_GIVE_AXIS = "give its `axis`"
_NO_PADDING = ("0", "valid")

# In lower case, without underscores. Any name may also have PyTorch's `nn.` in front.
_TYPES = {
    other: Meaning(name)
    for name, others in {
        "dense": "linear fc",
        "silu": "swish",
        "batch_norm": "batchnorm1d batchnorm2d",
        "standardize": "standardise standardscaler",
        "l2_normalize": "l2norm",
        "mul": "multiply",
        "concat": "concatenate",
        "attention": "multiheadattention selfattention mha",
        "avg_pool": "averagepool",
        "global_avg_pool": "globalaveragepool",
    }.items()
    for other in others.split()
} | {
    "layernormalization": Meaning("layer_norm", _KERAS_EPS),
    "batchnormalization": Meaning(
        "batch_norm", _KERAS_EPS, 1, f"write batch_norm and `eps: 1e-3`, {_CHANNELS_FIRST}"
    ),
    "cat": Meaning("concat", axes=1, otherwise=_GIVE_AXIS),
    "nn.softmax": Meaning("softmax", axes=1, otherwise=_GIVE_AXIS),
    "nn.logsoftmax": Meaning("log_softmax", axes=1, otherwise=_GIVE_AXIS),
    **{
        f"{other}pool{rank}d": Meaning(name, {}, rank + 1, f"{name} pools all axes but the first")
        for other, name in {"max": "max_pool", "avg": "avg_pool", "average": "avg_pool"}.items()
        for rank in (1, 2)
    },
}

# Other names for our keys. Each applies to every type that has the key.
KEY_SPELLINGS = {
    "inputs": "input from",
    "units": "out_features",
    "channels": "out_channels",
    "bias": "use_bias",
    "axis": "dim axes",
    "eps": "epsilon",
    "affine": "elementwise_affine",
    "slope": "negative_slope alpha",
    "kernel": "kernel_size",
    "stride": "strides",
    "dilation": "dilation_rate",
    "heads": "num_heads",
    "causal": "is_causal",
    "rate": "p",
    "vocabulary": "num_embeddings vocab_size vocab",
    "width": "embedding_dim units",
    "in_features": "in_channels num_features embed_dim",
    "times": "count repeat repeats",
    "keepdims": "keepdim",
}

# Keys that show a layer to be another framework's, in which it computes something else.
_REFUSED_KEYS = {
    (kind, key): (owner, advice)
    for kinds, key, owner, advice in [
        ("conv1d conv2d", "filters", "Keras", f"write `channels`, {_CHANNELS_FIRST}"),
        ("max_pool avg_pool", "pool_size", "Keras", f"write `kernel`, {_CHANNELS_FIRST}"),
        ("l2_normalize", "epsilon", "TensorFlow", "it bounds the square: give its root as `eps`"),
        ("layer_norm", "use_bias", "Flax", "write `bias`, and `eps: 1e-6` for Flax's default"),
    ]
    for kind in kinds.split()
}


def meaning_of(written: str, keys: Mapping[str, Any], types: Collection[str]) -> Meaning | None:
    """Of a layer with this `type` and these keys. None if no framework has the type."""
    full = spelled(written).removeprefix("torch.").replace("_", "")
    name = full.removeprefix("nn.")
    if keras := re.fullmatch(r"(global)?(max|average)pooling(\dd)?", name):
        pool = "max_pool" if keras[2] == "max" else "avg_pool"
        ours = f"global_{pool}" if keras[1] else pool
        raise _refused(written, "Keras", f"write {ours}, {_CHANNELS_FIRST}")
    own = next((Meaning(kind) for kind in types if kind.replace("_", "") == name), None)
    if (meaning := _TYPES.get(full) or _TYPES.get(name) or own) is None:
        return None
    for key in keys:
        if refusal := _REFUSED_KEYS.get((meaning.type, spelled(key))):
            raise _refused(key, *refusal)
    given = {spelled(key): value for key, value in keys.items()}
    if (
        name == "rmsnorm"
        and spelled(written) not in types
        and not given.keys() & {"eps", "epsilon"}
    ):
        hint = "give `eps`: 1.1920929e-7, or 2.220446e-16 in float64; or write rms_norm for 1e-6"
        cause = f"the default eps of PyTorch's {shown(written)} depends on the dtype"
        raise UserError(cause, place=place_of(written), hint=hint)
    if name.startswith("averagepool") and spelled(str(given.get("padding", 0))) not in _NO_PADDING:
        raise _refused(written, "ONNX", "write avg_pool, whose average counts the padding")
    return meaning


def _refused(name: str, owner: str, advice: str) -> UserError:
    cause = f"{shown(name)} is {owner}'s name, and its layer differs from nnprec's"
    return UserError(cause, place=place_of(name), hint=advice)
