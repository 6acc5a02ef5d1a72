"""The ways in which a PyTorch module is run. Its own casts make each differ from layer to layer.

A mode is a type that the module is moved to, as by `module.to(dtype)`, or an autocast policy.
"""

from collections.abc import Sequence

from nnprec.errors import UserError
from nnprec.graph.nodes import Layer
from nnprec.numerics.formats import BFLOAT16, EXACT, FLOAT32, parse_format
from nnprec.precision.keys import AUTOCAST, DECLARED, Keys, Precision, parse_dtype, recipe_of

ON_CPU = " on cpu"
_NATIVE = frozenset({"float16", "bfloat16", "float32", "float64", EXACT.name, DECLARED})


def mode_of(keys: Keys) -> str:
    """A format that PyTorch cannot compute in takes the place of bfloat16, unless it is fixed."""
    dtype = parse_dtype(keys.get("dtype", "float32"))
    if dtype in AUTOCAST:
        return dtype + ON_CPU * (keys.get("device") == "cpu")
    storage: str = recipe_of(dtype)["storage"]
    if storage in _NATIVE:
        return storage
    return FLOAT32.name if parse_format(storage).fixed else BFLOAT16.name


def precision_in(mode: str, device: str | None = None) -> Precision:
    """The one that simulates a module just as PyTorch runs it in this mode."""
    device = "cpu" if mode.endswith(ON_CPU) else device
    keys = {"dtype": mode.removesuffix(ON_CPU)}
    return Precision({**keys, "device": device} if device else keys)


def is_native(keys: Keys) -> bool:
    """Whether PyTorch has the dtype or, for a recipe, the type that it stores."""
    return recipe_of(parse_dtype(keys.get("dtype", "float32")))["storage"] in _NATIVE - {EXACT.name}


def has_no_mode(keys: Keys) -> bool:
    """Whether no floating-point module is run at all: in fixed point, or in exact arithmetic."""
    storage = recipe_of(parse_dtype(keys.get("dtype", "float32")))["storage"]
    return storage == EXACT.name or (storage != DECLARED and parse_format(storage).fixed)


def modes_of(precisions: Sequence[Precision]) -> list[str]:
    """All that these and their layer rules are run in."""
    every = [{**x.keys, **rule} for x in precisions for rule in ({}, *x.layers.values())]
    # A rule that widens a layer to float64, as a remedy may, widens all of it.
    in_float64 = any(x.keys.get("dtype") == "float64" for x in precisions)
    return [*dict.fromkeys(mode_of(x) for x in every if in_float64 or x.get("dtype") != "float64")]


def as_cast(keys: Keys, layer: Layer) -> Keys:
    """Where the model itself puts a layer in another type, that replaces the dtype."""
    mode, dtype = mode_of(keys), parse_dtype(keys.get("dtype", "float32"))
    if not layer.formats and dtype not in AUTOCAST:
        return keys
    if dtype != DECLARED and parse_format(recipe_of(dtype)["storage"]).fixed:
        return keys  # such hardware has no floating point to go back to
    if mode in layer.formats:
        own = layer.formats[mode].name
        return keys if own == mode else {**keys, "dtype": own}
    if dtype in AUTOCAST:
        cause = f"{dtype} needs a PyTorch module"
        raise UserError(cause, hint="give file.py:name or hf:NAME as the model")
    return keys
