"""A remedy is at most three settings. This turns layers into their globs, and into words."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config.precision import LayerPrecision
from nnprec.config.section import spelled
from nnprec.diagnose.search import parts_of
from nnprec.errors import listed
from nnprec.graph.nodes import Graph
from nnprec.precision.globs import GlobWriter, matches
from nnprec.precision.keys import Precision, merged
from nnprec.precision.table import Table

MOST_SETTINGS = 3
_SLACKS = (0.0, 1.0)  # layers that a glob may widen needlessly, for each that needs it
_MOST_ALTERNATIVES = 12  # in one glob's braces


@dataclass(frozen=True)
class Setting:
    key: str
    value: str | bool
    glob: str | None = None

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else str(self.value).lower()
        if self.glob is None:
            return f"{self.key}={value}"
        # `dtype` goes without saying, unless a name such as block.attention would read as a key.
        _, dot, last = self.glob.rpartition(".")
        if self.key == "dtype" and not (dot and spelled(last) in LayerPrecision.model_fields):
            return f"layers.{self.glob}={value}"
        return f"layers.{self.glob}.{self.key}={value}"


@dataclass(frozen=True)
class Remedy:
    settings: Sequence[Setting]
    words: str
    widens: bool = False  # it gives whole layers a wider dtype
    loss_scale: float | None = None

    @property
    def options(self) -> tuple[str, ...]:
        """The values for `--set`."""
        return tuple(map(str, self.settings))

    def applied(self, precision: Precision) -> Precision:
        """As `--set` does it: a setting is merged into its glob's rule, which moves last."""
        keys = {s.key: s.value for s in self.settings if s.glob is None}
        rules = dict(precision.layers)
        for setting in self.settings:
            if setting.glob is not None:
                own = {setting.key: setting.value}
                rules[setting.glob] = merged(rules.pop(setting.glob, {}), own)
        return Precision(merged(precision.keys, keys), rules)


NOTHING = Remedy((), "")


def globs_for(table: Table, layers: Sequence[str]) -> list[str]:
    """Plain globs if three will do; then a list of alternatives; then ever wider globs."""
    modules, lines = table.graph.modules, list[str]()
    if len(layers) == len(modules):
        return ["*"]
    if table.graph.is_step:
        # Only modules and lines are offered, since no user can widen a backward layer alone.
        chosen, own_lines = _parts(table.graph, layers), _lines(table.graph)
        lines = [part for part in chosen if part in own_lines]
        modules = {x: x for x in parts_of(table.graph).values() if x not in own_lines}
        layers = [x for x in modules if any(matches(x, part, x) for part in chosen)]
    writer = GlobWriter(modules)
    covers = [writer.cover(layers, slack) + lines for slack in _SLACKS]
    if found := next((globs for globs in covers if len(globs) <= MOST_SETTINGS), None):
        return found
    for globs in covers:
        if len(globs) <= _MOST_ALTERNATIVES and not any(c in glob for glob in globs for c in "{,}"):
            return ["{" + ",".join(globs) + "}"]
    globs = writer.cover(layers, slack=len(modules)) + lines
    return globs if len(globs) <= MOST_SETTINGS else ["*"]


def named(table: Table, layers: Sequence[str]) -> str:
    """By their modules, if those fit in a line."""
    if table.graph.is_step:
        lines = _lines(table.graph)
        parts = [f"line {x}" if x in lines else x for x in _parts(table.graph, layers)]
        return listed(parts, limit=3)
    modules = table.graph.modules
    places = [*dict.fromkeys(modules[name] or name for name in layers)]
    return listed(places) if len(", ".join(places)) < 60 else f"{len(layers):,} layers"


def _parts(graph: Graph, layers: Sequence[str]) -> list[str]:
    parts = parts_of(graph)
    return [*dict.fromkeys(parts[name] for name in layers)]


def _lines(graph: Graph) -> set[str]:
    return {layer.short_line for layer in graph.layers}


def is_pytorch(table: Table) -> bool:
    return any(layer.formats for layer in table.graph.layers)
