"""How PyTorch runs a module, where that is not what the keys say: its casts, and its kernels.

A *mode* is a type that the module is moved to, as by `module.to(dtype)`, or an autocast policy.
The module's own casts make each mode differ from layer to layer.

Operators name the runs that a fact about a kernel holds in as *targets*: a kind of device, such as
`cpu`; one with a layer's type, such as `bfloat16 on cpu`; or a mode. Without a device, the kind is
`cuda`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from nnprec.errors import UserError
from nnprec.graph.nodes import Layer, Node, Role, Trait
from nnprec.graph.primitives import Fact, Kind
from nnprec.numerics.formats import BFLOAT16, EXACT, FLOAT32, TF32, Format, parse_format
from nnprec.numerics.rules import KernelArithmetic, parse_order
from nnprec.precision.devices import device_of
from nnprec.precision.keys import AUTOCAST, DECLARED, Keys, Precision, Resolved, dtype_in, recipe_of

ON_CPU = " on cpu"
_NATIVE = frozenset({"float16", "bfloat16", "float32", "float64", EXACT.name, DECLARED})

CPU, CUDA = "cpu", "cuda"
WITH_TF32 = "a GPU with tf32"
CPU_AUTOCAST = frozenset(mode + ON_CPU for mode in AUTOCAST)

# The keys that the user can set to overrule each field.
_OVERRULED_BY = {
    "numbers": {"compute"},
    "steps": {"compute"},
    "sums": {"compute", "accumulate"},
    "order": {"order"},
    "products": {"weights", "operands"},
    "bias_apart": {"bias_first", "accumulate"},
    "stored_every": {"order", "accumulate"},
}


def mode_of(keys: Keys) -> str:
    """A format that PyTorch cannot compute in takes the place of bfloat16, unless it is fixed."""
    dtype = dtype_in(keys)
    if dtype in AUTOCAST:
        return dtype + ON_CPU if keys.get("device") == CPU else dtype
    storage: str = recipe_of(dtype)["storage"]
    if storage in _NATIVE:
        return storage
    return FLOAT32.name if parse_format(storage).fixed else BFLOAT16.name


def precision_in(mode: str, device: str | None = None) -> Precision:
    """The one that simulates a module just as PyTorch runs it in this mode."""
    device = CPU if mode.endswith(ON_CPU) else device
    keys = {"dtype": mode.removesuffix(ON_CPU)}
    return Precision({**keys, "device": device} if device else keys)


def is_native(keys: Keys) -> bool:
    """Whether PyTorch has the dtype or, for a recipe, the type that it stores."""
    return recipe_of(dtype_in(keys))["storage"] in _NATIVE - {EXACT.name}


def has_no_mode(keys: Keys) -> bool:
    """Whether no floating-point module is run at all: in fixed point, or in exact arithmetic."""
    storage = recipe_of(dtype_in(keys))["storage"]
    return storage == EXACT.name or (storage != DECLARED and parse_format(storage).fixed)


def modes_of(precisions: Sequence[Precision]) -> list[str]:
    """All that these and their layer rules are run in."""
    every = [{**x.keys, **rule} for x in precisions for rule in ({}, *x.layers.values())]
    # A rule that widens a layer to float64, as a remedy may, widens all of it.
    in_float64 = any(x.keys.get("dtype") == "float64" for x in precisions)
    return [*dict.fromkeys(mode_of(x) for x in every if in_float64 or x.get("dtype") != "float64")]


def as_cast(keys: Keys, layer: Layer) -> Keys:
    """Where the model itself puts a layer in another type, that replaces the dtype."""
    mode, dtype = mode_of(keys), dtype_in(keys)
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


def on(kind: str, *types: str) -> list[str]:
    """The targets of a kind of device, for layers of these types."""
    return [f"{name} on {kind}" for name in types]


def _targets_of(given: Keys, storage: Format) -> list[str]:
    """From the most general to the most specific. Fixed point runs on no device of PyTorch's."""
    if storage.fixed or storage == EXACT:
        return [mode_of(given)]
    device = device_of(given.get("device"))
    kinds = [CPU if given.get("device") == CPU else CUDA]
    if device and device.row_for(TF32, TF32):
        kinds.append(WITH_TF32)
    return [*kinds, *(name for kind in kinds for name in on(kind, storage.name)), mode_of(given)]


def with_kernel(keys: Resolved, given: Keys, layer: Layer) -> Resolved:
    """A layer's keys, with the arithmetic of the kernel that it runs."""
    if not layer.kernels:
        return keys
    facts = _merged(
        layer.kernels[name] for name in _targets_of(given, keys.storage) if name in layer.kernels
    )
    overruled = {field for field, names in _OVERRULED_BY.items() if names & given.keys()}
    if keys.weights != keys.storage or keys.operands != keys.storage:
        # A recipe's products have other kernels.
        overruled |= {"products", "bias_apart", "stored_every"}
    kernel = KernelArithmetic(**{name: facts[name] for name in facts.keys() - overruled})
    if kernel.products:
        products = parse_format(kernel.products)
        keys = replace(keys, weights=products, operands=products)
    return replace(keys, kernel=kernel)


def for_step(keys: Resolved, node: Node) -> Resolved:
    """The keys of one step. The layer's own stay as they were set, since remedies change those."""
    kernel = keys.kernel
    if Trait.IN_REGISTERS in node.traits:
        return replace(keys, kernel=KernelArithmetic())
    sums = node.kind is Kind.ADDITION and node.primitive.accumulates
    if sums or node.primitive.has(Fact.OVERLAPS):
        if kernel.order:
            keys = replace(keys, sum_order=parse_order(kernel.order), ordered=True)
        return replace(keys, accumulate=_format_of(kernel.sums, keys)) if kernel.sums else keys
    name = kernel.numbers if node.role == Role.CONSTANT else kernel.steps
    return replace(keys, compute=_format_of(name, keys)) if name else keys


def is_conditional(node: Node) -> bool:
    """A cast may be there `only` for some targets' kernels, and others may `skip` it."""
    return "only" in node.attrs or "skip" in node.attrs


def rounds_in(cast: Node, given: Keys, storage: Format) -> bool:
    targets = _targets_of(given, storage)
    wanted = "only" not in cast.attrs or not cast.attrs["only"].isdisjoint(targets)
    return wanted and cast.attrs.get("skip", frozenset()).isdisjoint(targets)


def _format_of(name: str, keys: Resolved) -> Format:
    return keys.storage if name == "storage" else parse_format(name)


def _merged(kernels: Iterable[KernelArithmetic]) -> Keys:
    return {name: value for each in kernels for name, value in asdict(each).items() if value}
