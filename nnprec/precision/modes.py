"""The ways in which a PyTorch module is run. Its own casts make each differ from layer to layer.

A mode is a type that the module is moved to, as by `module.to(dtype)`, or an autocast policy.
"""

from nnprec.errors import UserError
from nnprec.graph.nodes import Layer
from nnprec.numerics.formats import BFLOAT16, EXACT
from nnprec.precision.keys import AUTOCAST, DECLARED, RECIPES, Keys, parse_dtype

ON_CPU = " on cpu"
_NATIVE = frozenset({"float16", "bfloat16", "float32", "float64", EXACT.name, DECLARED})


def mode_of(keys: Keys) -> str:
    """A format that PyTorch cannot compute in takes the place of bfloat16."""
    dtype = parse_dtype(keys.get("dtype", "float32"))
    if dtype in AUTOCAST:
        return dtype + ON_CPU * (keys.get("device") == "cpu")
    storage = RECIPES.get(dtype, {}).get("storage", dtype)
    return storage if storage in _NATIVE else BFLOAT16.name


def as_cast(keys: Keys, layer: Layer) -> Keys:
    """Where the model itself puts a layer in another type, that replaces the dtype."""
    mode = mode_of(keys)
    if mode in layer.formats:
        own = layer.formats[mode].name
        return keys if own == mode else {**keys, "dtype": own}
    if mode.removesuffix(ON_CPU) in AUTOCAST:
        cause = f"{parse_dtype(keys['dtype'])} needs a PyTorch module"
        raise UserError(cause, hint="give file.py:name or hf:NAME as the model")
    return keys
