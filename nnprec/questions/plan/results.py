"""What `plan` gives: its part of the report, and its file."""

import io
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML

from nnprec.precision.keys import OPERAND_KEYS, Keys, Precision
from nnprec.precision.mappings import fields_of
from nnprec.results import Firmware

TF32_OFF = "torch.backends.cudnn.allow_tf32 = False"


@dataclass(frozen=True, kw_only=True)
class Uniform:
    """The cheapest single dtype that passed or, under `max_bits`, the most accurate."""

    dtype: str
    bytes: int
    weight_bytes: int = 0
    digits: float


@dataclass(frozen=True, kw_only=True)
class WideLayer:
    layer: str
    dtype: str
    extra_bytes: int  # over the cheapest dtype
    out_of_range: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class AccumulatorWidth:
    """It holds a layer's sums exactly, for any input that the formats can hold."""

    bits: int
    fraction_bits: int


@dataclass(frozen=True, kw_only=True)
class Margin:
    """From the tail of the errors, at the place with the least room under `max_abs_error`."""

    samples: int  # fresh ones, on all of which the limit should hold
    confidence: float
    measured: float  # the largest error in the samples given
    bound: float  # and in the fresh ones
    limit: float  # the bound passes it only if no plan leaves a margin


@dataclass(frozen=True, kw_only=True)
class GgufMix:
    """A file that llama-quantize made, as measured on text that planning did not see."""

    types: dict[str, str]  # by tensor
    bytes: int
    kl_divergence: float
    kl_error: float  # its standard error, among the pieces of text
    agreement: float


@dataclass(frozen=True, kw_only=True)
class GgufPlan:
    mix: GgufMix  # that the prices chose
    prices: dict[str, float]  # the KL divergence that each of its matrices was predicted to add
    stock: GgufMix | None  # the largest of llama.cpp's own mixes that fits
    stock_name: str | None
    stock_wins: bool  # it measured better, has no type that the user left out, and is the plan
    tokens: int  # in each piece
    file: str | None = None  # that was exported


@dataclass(frozen=True, kw_only=True)
class Plan:
    layers: dict[str, str | dict[str, str]]  # a dtype or, in a fixed-point plan, keys
    parameters: dict[str, int] = field(default_factory=dict)  # how many each layer has
    bits_per_weight: float | None = None  # on average, with scales and zero points
    simulations: int
    unseen_samples: int  # that confirmed the plan and took no part in pricing it
    uniform: Uniform | None
    wide: list[WideLayer]
    accumulators: dict[str, AccumulatorWidth] = field(default_factory=dict)
    margin: Margin | None = None
    firmware: Firmware | None = None  # of a plan for C
    without_tf32: list[str] = field(default_factory=list)  # the layers that need `TF32_OFF`
    gguf: GgufPlan | None = None  # whose layers are the file's tensors


def precision_yaml(precision: Precision, comment: str) -> str:
    """The `precision:` block that `--precision` reads."""
    block = _written(precision.keys)
    if precision.layers:
        rules = precision.layers.items()
        block["layers"] = {g: r["dtype"] if set(r) == {"dtype"} else _written(r) for g, r in rules}
    text, yaml = io.StringIO(), YAML()
    yaml.width = 10_000  # a long layer name stays on its line
    yaml.dump({"precision": block}, text)
    return f"# {comment}\n{text.getvalue()}"


def _written(keys: Keys) -> dict[str, Any]:
    """A scaled format's name may be a mapping's text."""
    mappings = (key for key in OPERAND_KEYS if fields_of(keys.get(key, "")))
    return {**keys, **{key: YAML().load(keys[key]) for key in mappings}}
