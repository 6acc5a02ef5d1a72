"""The remedies that give blamed layers more digits or range, the mildest first."""

from collections.abc import Iterator, Sequence

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.intervention import own_casts
from nnprec.diagnose.remedies.cache import cached_layers, wider_caches
from nnprec.diagnose.remedies.fixed_point import fixed_point_remedies
from nnprec.diagnose.remedies.settings import (
    MOST_SETTINGS,
    Remedy,
    Setting,
    globs_for,
    is_pytorch,
    named,
)
from nnprec.numerics.formats import FLOAT64, Format
from nnprec.numerics.scaled import E8M0, SCALED_FORMATS
from nnprec.precision.cache import CACHE_KEY, UNROUNDED
from nnprec.precision.globs import matches
from nnprec.precision.keys import AUTOCAST, OPERAND_KEYS
from nnprec.precision.table import Table


def remedies_for(
    figures: RunFigures, layers: Sequence[str], wider: Format, hazards: Sequence[Hazard]
) -> list[Remedy]:
    """The mildest first: longer words, keys that leave storage alone, and then wider layers.

    Layers in fixed point stay in it, since their hardware may have nothing else.
    """
    table, names = figures.simulation.table, set(layers)
    fixed = fixed_point_remedies(figures, names, hazards)
    pairs = zip(table.graph.layers, table.layers, strict=True)
    if (
        fixed
        and not cached_layers(table, names)
        and all(keys.storage.fixed for layer, keys in pairs if layer.name in names)
    ):
        return fixed
    cache = wider_caches(figures) if cached_layers(table, names) else []
    return [*fixed, *cache, *_keys(table, names, wider, hazards), widening(table, layers, wider)]


def widening(table: Table, layers: Sequence[str], wider: Format) -> Remedy:
    narrowed = own_casts(table.graph, wider)
    cast = next((x for x in table.graph.layers if x.name in narrowed and x.name in layers), None)
    keys = ("dtype", "storage") if cast else ("dtype",)
    settings, cached = [], cached_layers(table, layers)
    for glob in globs_for(table, layers):
        settings += [Setting(key, wider.name, glob) for key in keys]
        if any(matches(layer.name, glob, layer.module) for layer in cached):
            settings.append(Setting(CACHE_KEY, UNROUNDED, glob))
    where = "every layer" if len(layers) == len(table.graph.modules) else named(table, layers)
    words = f"Keep {where} in {wider.name}."
    if cast:
        words += (
            f" In PyTorch, remove its cast to {narrowed[cast.name].name}, at {cast.short_line}."
        )
    elif table.graph.is_step and is_pytorch(table) and len(layers) < len(table.graph.layers):
        words += f" {_widening_in_pytorch(table, wider)}"
    return Remedy(settings, words, widens=True)


def _widening_in_pytorch(table: Table, wider: Format) -> str:
    cast = ".double()" if wider == FLOAT64 else ".float()"
    if table.precision.dtype in AUTOCAST and wider != FLOAT64:
        return f"In PyTorch, call {cast} on the inputs, under torch.autocast(..., enabled=False)."
    # A cast between two widened lines would bring the fault back.
    back = "cast back only where the rest of the model reads a result"
    return f"In PyTorch, call {cast} on the inputs and any weights, and {back}."


def _keys(
    table: Table, names: set[str], wider: Format, hazards: Sequence[Hazard]
) -> Iterator[Remedy]:
    pairs = [x for x in zip(table.graph.layers, table.layers, strict=True) if x[0].name in names]
    layers = [keys for _, keys in pairs]
    # A layer's own rule overrides the keys that are set for all.
    scopes = dict.fromkeys(
        table.precision.rule_for(x.name, x.module, x.short_line) for x, _ in pairs
    )
    if len(scopes) > MOST_SETTINGS:
        return

    def setting(keys: Sequence[str], value: str | bool, words: str) -> Remedy:
        return Remedy([Setting(key, value, scope) for scope in scopes for key in keys], words)

    unclamped = not all(keys.clamp_constants for keys in layers)
    if unclamped and any(x.too_large and x.code == "constant_out_of_range" for x in hazards):
        words = "Clamp constants to the format's range, as converters do."
        yield setting(["clamp_constants"], True, words)
    if any(x.scale == E8M0 and x.scale_rounding == "floor" for keys in layers for x in keys.scaled):
        words = "Round the scales up, so that no block's largest value is clamped."
        yield setting(["scale_rounding"], "up", words)
    dynamics = {f"{keys.operands.name}-dynamic" for keys in layers if keys.scaled}
    if len(dynamics) == 1 and (dynamic := dynamics.pop()) in SCALED_FORMATS:
        yield setting(["operands"], dynamic, "Take each token's scale from its own values.")
    if any(keys.kernel.products for keys in layers):
        words = "Turn tf32 off: set torch.backends.cudnn.allow_tf32 = False."
        yield setting(OPERAND_KEYS, "float32", words)
    if not all(keys.accumulate.holds(wider) for keys in layers):
        yield setting(["accumulate"], wider.name, f"Accumulate in {wider.name}.")
    if not all(keys.compute.holds(wider) for keys in layers):
        yield setting(["compute"], wider.name, f"Compute in {wider.name}.")
