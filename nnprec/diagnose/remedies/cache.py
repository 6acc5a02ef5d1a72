"""Remedies for the cache of keys and values, which no dtype changes."""

from collections.abc import Container, Iterable, Sequence

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.remedies.settings import MOST_SETTINGS, Remedy, Setting, globs_for, named
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Layer, Node
from nnprec.harm import SMALL
from nnprec.numerics.scaled import SCALED_FORMATS, ScaledFormat
from nnprec.precision.cache import CACHE_KEY, PARTS, UNROUNDED, spelt_cache
from nnprec.precision.table import Table


def wider_caches(figures: RunFigures) -> list[Remedy]:
    """The mildest first: one layer's worse part; 8 bits, for that part and both; and no rounding.

    There are none if the cache is predicted to cost little.
    """
    table, variances = figures.simulation.table, figures.variances
    casts = [cast for cast in caches(table.graph) if cast.index in table.rules]

    def cost(some: Iterable[Node]) -> float:
        return sum(variances.get(cast.index, 0.0) for cast in some)

    if not casts or cost(casts) < SMALL * sum(variances.values()):
        return []
    worse = max(([x for x in casts if x.attrs["part"] == part] for part in PARTS), key=cost)
    found = [_eight_bits(table, worse), _eight_bits(table, casts)]
    found += [_in_cache(table, worse, UNROUNDED), _in_cache(table, casts, UNROUNDED)]
    worst = max(worse or casts, key=lambda cast: cost([cast]))
    if len(worse) > 2 and 2 * cost([worst]) > cost(casts) and not table.precision.layers:
        part, names = worst.attrs["part"], [table.graph.layers[worst.owner].name]
        setting = Setting(CACHE_KEY, spelt_cache({part: UNROUNDED}), globs_for(table, names)[0])
        found.insert(0, Remedy([setting], f"Leave the {part} of {named(table, names)} unrounded."))
    return [*{x.options: x for x in found if 0 < len(x.settings) <= MOST_SETTINGS}.values()]


def cached_layers(table: Table, names: Container[str]) -> list[Layer]:
    pairs = zip(table.graph.layers, table.layers, strict=True)
    return [layer for layer, keys in pairs if keys.cache and layer.name in names]


def _eight_bits(table: Table, casts: Sequence[Node]) -> Remedy:
    """For those that keep fewer digits. One who has llama.cpp's blocks can have its q8_0."""
    int8, q8_0 = SCALED_FORMATS["int8"], SCALED_FORMATS["q8_0"]
    coarse = [x for x in casts if table.rules[x.index].rounding.format.digits < int8.digits]
    formats = (dict(table.layers[x.owner].cache)[x.attrs["part"]] for x in coarse)
    in_blocks = all(isinstance(x, ScaledFormat) and x.block == q8_0.block for x in formats)
    return _in_cache(table, coarse, q8_0.name if in_blocks else int8.name)


def _in_cache(table: Table, casts: Sequence[Node], name: str) -> Remedy:
    """It changes the key wherever that was set."""
    precision, settings = table.precision, dict[str | None, Setting]()
    parts = [part for part in PARTS if any(cast.attrs["part"] == part for cast in casts)]
    for cast in casts:
        layer = table.graph.layers[cast.owner]
        glob = precision.rule_for(layer.name, layer.module)
        glob = glob if glob and CACHE_KEY in precision.layers[glob] else None
        own = {part: format.name for part, format in table.layers[cast.owner].cache}
        value = spelt_cache(own | dict.fromkeys(parts, name))
        settings.setdefault(glob, Setting(CACHE_KEY, value, glob))
    what = " and ".join(parts)
    words = f"Leave the {what} unrounded." if name == UNROUNDED else f"Cache the {what} in {name}."
    return Remedy([*settings.values()], words)
