"""The `precision:` keys, and what they resolve to for a layer. Loads neither NumPy nor numba."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from nnprec.errors import UserError
from nnprec.numerics.formats import EXACT, FLOAT32, FLOAT64, INT32, Format, canonical, parse_format
from nnprec.numerics.rules import KernelArithmetic, Mode, Order, Rounding, parse_order
from nnprec.numerics.scaled import E8M0, ScaledFormat
from nnprec.precision.cache import (
    CACHE_KEY,
    UNROUNDED,
    overlaid_cache,
    parts_of_cache,
    spelt_cache,
)
from nnprec.precision.devices import device_of
from nnprec.precision.globs import GlobIndex
from nnprec.precision.hls import hls_name, hls_recipe, is_hls
from nnprec.precision.mappings import operand_format, overlaid


def _both(format: str, storage: str) -> Mapping[str, str]:
    return {"storage": storage, "weights": format, "operands": format}


RECIPES: dict[str, Mapping[str, str]] = {
    "tf32": _both("tf32", "float32"),
    "fp8": _both("fp8", "bfloat16"),
    "fp8-dynamic": _both("fp8-dynamic", "bfloat16"),
    "fp8-block": _both("fp8-block", "bfloat16"),
    "mxfp8": _both("mxfp8", "bfloat16"),
    "mxfp6": _both("mxfp6", "bfloat16"),
    "mxfp4": _both("mxfp4", "bfloat16"),
    "nvfp4": _both("nvfp4", "bfloat16"),
    "int8": _both("int8", "float32"),
    "int8-dynamic": _both("int8-dynamic", "float32"),
    "w4a16": {"storage": "float16", "weights": "int4"},
    "nf4": {"storage": "bfloat16", "weights": "nf4"},
    "q8_0": {"storage": "float16", "weights": "q8_0"},
    "q4_0": {"storage": "float16", "weights": "q4_0"},
}


Keys = Mapping[str, Any]

FINEST_STEP = 12  # a `table_step` is no smaller than 2 to the minus this
DEFAULT_DPS = 50  # mpmath's digits
DECLARED = "declared"  # the dtype that takes each layer's format from the model's own file
AUTOCAST = {"autocast-float16": "float16", "autocast-bfloat16": "bfloat16"}

FORMAT_KEYS = ("storage", "weights", "operands", "compute", "accumulate")
OPERAND_KEYS = ("weights", "operands")
# The keys whose value may be a mapping, and how a new one changes an old one.
OVERLAYS = {"weights": overlaid, "operands": overlaid, CACHE_KEY: overlaid_cache}


def merged(old: Keys, new: Keys) -> Keys:
    """The new keys win, but a mapping may change only a part of a scaled format."""
    both = (key for key in OVERLAYS if key in old and key in new)
    return {**old, **new, **{key: OVERLAYS[key](old[key], new[key]) for key in both}}


def parse_dtype(text: str) -> str:
    """The canonical name of a format or recipe."""
    name = canonical(text)
    if is_hls(name):
        return hls_name(text)
    if name.startswith("autocast"):
        name = "autocast-" + canonical(name.removeprefix("autocast")[1:])
        if name not in AUTOCAST:
            raise UserError(f"unknown dtype '{text}'", hint=f"use {' or '.join(AUTOCAST)}")
    return name if name in (*RECIPES, *AUTOCAST, DECLARED) else parse_format(text).name


def dtype_in(keys: Keys) -> str:
    return parse_dtype(keys.get("dtype", "float32"))


def recipe_of(dtype: str) -> Keys:
    """The keys that a dtype stands for."""
    if is_hls(dtype):
        return hls_recipe(dtype)
    return RECIPES.get(dtype, {"storage": AUTOCAST.get(dtype, dtype)})


@dataclass(frozen=True)
class Resolved:
    """Every key's value in one layer."""

    storage: Format
    weights: Format | ScaledFormat
    operands: Format | ScaledFormat
    compute: Format
    accumulate: Format
    dot_accumulate: Format  # int32 where both operands are scaled integers
    dot_order: Order
    sum_order: Order
    fma: bool
    rounding: Mode
    saturate: bool
    flush: bool
    clamp_constants: bool
    weight_rounding: Mode | None = None
    wrap: bool = False
    bias_first: bool = False
    attention: bool = False  # scaled formats also narrow the products that have no weights
    hls: bool = False
    ordered: bool = False  # the user chose the order of sums
    device: str | None = None
    kernel: KernelArithmetic = field(default_factory=KernelArithmetic)
    constants: Format | None = None  # of all but weights. None: `storage`, or `compute` for numbers
    table_step: Fraction | None = None  # in fixed point, of the functions' interpolated tables
    shifts: tuple[int, ...] = ()  # of the input's binary point, by feature
    cache: tuple[tuple[str, Format | ScaledFormat], ...] = ()  # the parts that `kv_cache` rounds

    @property
    def scaled(self) -> list[ScaledFormat]:
        return [x for x in (self.weights, self.operands) if isinstance(x, ScaledFormat)]

    @cached_property
    def wide(self) -> "Resolved":
        """For a product that scaled formats leave alone."""
        pairs = zip((self.weights, self.operands), _unscaled(self.storage), strict=True)
        weights, operands = (x if isinstance(x, Format) else usual for x, usual in pairs)
        return replace(self, weights=weights, operands=operands, dot_accumulate=self.accumulate)

    def storing(self, format: Format) -> Rounding:
        wrap = self.wrap and format.fixed
        return Rounding(format, self.rounding, self.saturate, self.flush, wrap)

    def storing_offline(self, format: Format) -> Rounding:
        """Of a parameter. A converter rounds to nearest, even for a device that truncates."""
        usual: Mode = "nearest_even" if format.fixed else self.rounding
        return replace(self.storing(format), mode=self.weight_rounding or usual)

    def computing(self, format: Format) -> Rounding:
        """The modes leave alone a floating-point format that is wider than storage."""
        wider = format.holds(self.storage) and not self.storage.holds(format) and not format.fixed
        return Rounding(format) if wider else self.storing(format)

    def keys(self) -> dict[str, str | bool]:
        """As reports print them."""
        storing, offline = self.storing(self.storage), self.storing_offline(self.storage).mode
        unusual: dict[str, str | bool] = {"bias_first": True} if self.bias_first else {}
        if self.storage.fixed or self.weight_rounding:
            unusual["weight_rounding"] = offline
        if self.constants:
            unusual["constants"] = self.constants.name
        if self.shifts:
            unusual["shifts"] = ", ".join(map(str, self.shifts))
        if self.table_step:
            unusual["table_step"] = str(self.table_step)
        if self.cache:
            unusual[CACHE_KEY] = spelt_cache({part: format.name for part, format in self.cache})
        if device := device_of(self.device):
            unusual["device"] = device.name
        if self.scaled:
            unusual["attention"] = self.attention
        if modes := dict.fromkeys(x.scale_rounding for x in self.scaled if x.scale == E8M0):
            unusual["scale_rounding"] = "/".join(modes)
        return {
            "storage": self.storage.name,
            "weights": self.weights.name,
            "operands": self.operands.name,
            "compute": self.compute.name,
            "accumulate": self.dot_accumulate.name,
            "order": self.dot_order.name,
            "fma": self.fma,
            "rounding": self.rounding,
            "overflow": "wrap" if storing.wrap else "saturate" if storing.saturates else "ieee",
            "subnormals": "flush" if self.flush else "keep",
            "clamp_constants": self.clamp_constants,
            **unusual,
        }


@dataclass(frozen=True)
class Precision:
    """The keys that the user gave, already validated, and other keys for layers by glob."""

    keys: Keys
    layers: Mapping[str, Keys] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        """With none, the name of the storage format. As a dtype, fixed<W,I> would be hls4ml's."""
        if dtype := self.keys.get("dtype"):
            return parse_dtype(dtype)
        return parse_format(self.keys.get("storage", "float32")).name

    @property
    def label(self) -> str:
        """The dtype, and whatever else was set: `float16 (accumulate=float16)`."""
        return self.dtype + self.qualifier

    @property
    def qualifier(self) -> str:
        extras = [f"{k}={str(v).lower()}" for k, v in self.keys.items() if k != "dtype"]
        if self.layers:
            extras.append(f"{len(self.layers)} layer {'rules' if len(self.layers) > 1 else 'rule'}")
        return f" ({', '.join(extras)})" if extras else ""

    def in_dtypes(self, dtypes: Iterable[str]) -> list["Precision"]:
        """The same keys and rules under each dtype, once."""
        return [
            self if x == self.dtype else replace(self, keys={**self.keys, "dtype": x})
            for x in dict.fromkeys(dtypes)
        ]

    def rule_for(self, layer: str, module: str = "", line: str = "") -> str | None:
        """The last glob that matches wins."""
        return self._globs.last_match(layer, module, line) if self.layers else None

    @cached_property
    def _globs(self) -> GlobIndex:
        return GlobIndex(self.layers)

    def keys_for(self, layer: str, module: str = "", line: str = "") -> Keys:
        """A rule's own dtype replaces the formats set for all, but not the cache's."""
        rule = self.rule_for(layer, module, line)
        own = {} if rule is None else self.layers[rule]
        shared = {
            key: value
            for key, value in self.keys.items()
            if not ("dtype" in own and key in FORMAT_KEYS and value != "storage")
        }
        return merged(shared, own)


def _unscaled(storage: Format) -> tuple[Format, Format]:
    """The default `weights` and `operands`."""
    return storage, EXACT if storage.fixed else storage


def _is_static_integer(format: Format | ScaledFormat) -> bool:
    """Whether a whole sum can be taken in int32, and scaled afterwards."""
    if not isinstance(format, ScaledFormat) or format.block or format.zero_point:
        return False
    element = format.element
    return format.static and element.fixed and element.smallest == 1 and element.bits <= 8


def resolve(keys: Keys, declared: Format | None = None) -> Resolved:
    dtype = dtype_in(keys)
    if dtype == DECLARED:
        if declared is None:
            raise UserError("the dtype 'declared' needs an ONNX or PyTorch model, which has types")
        dtype = declared.name
    keys = merged(recipe_of(dtype), keys)
    storage = parse_format(keys["storage"])

    def named(key: str, default: Format) -> str:
        name: str = keys.get(key, default.name)
        return storage.name if name == "storage" else name

    weights, operands = (
        operand_format(named(key, default), key, keys.get("scale_rounding"))
        for key, default in zip(OPERAND_KEYS, _unscaled(storage), strict=True)
    )
    # Integer hardware takes its inputs as they are, and widens each step as far as it needs.
    floating = FLOAT32 if FLOAT32.holds(storage) else FLOAT64
    usual = EXACT if storage == EXACT or storage.fixed else floating
    compute = parse_format(named("compute", usual))
    accumulate = parse_format(named("accumulate", EXACT if storage.fixed else compute))
    integers = "accumulate" not in keys and all(map(_is_static_integer, (weights, operands)))
    return Resolved(
        storage,
        weights,
        operands,
        compute,
        accumulate,
        dot_accumulate=INT32 if integers else accumulate,
        dot_order=parse_order(keys.get("order", "blocked:256")),
        sum_order=parse_order(keys.get("order", "pairwise")),
        fma=keys.get("fma", True),
        rounding=keys.get("rounding", "nearest_even"),
        saturate=keys.get("overflow") == "saturate",
        flush=keys.get("subnormals") == "flush",
        clamp_constants=keys.get("clamp_constants", False),
        weight_rounding=keys.get("weight_rounding"),
        wrap=keys.get("overflow") == "wrap",
        bias_first=keys.get("bias_first", False),
        attention=keys.get("attention", False),
        hls=is_hls(dtype),
        ordered="order" in keys,
        device=keys.get("device"),
        constants=parse_format(named("constants", storage)) if "constants" in keys else None,
        table_step=Fraction(keys["table_step"]) if storage.fixed and "table_step" in keys else None,
        shifts=tuple(map(int, keys["shifts"].split(","))) if "shifts" in keys else (),
        cache=(*cache_formats(keys).items(),),
    )


def cache_formats(keys: Keys) -> dict[str, Format | ScaledFormat]:
    """For each part that is rounded."""
    return {
        part: operand_format(name, CACHE_KEY, keys.get("scale_rounding"))
        for part, name in parts_of_cache(keys.get(CACHE_KEY, UNROUNDED)).items()
        if name != UNROUNDED
    }
