"""Turns the layers to blame into at most three settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnprec.config.precision import LayerPrecision
from nnprec.config.section import spelled
from nnprec.diagnose.ablation import Ablation, Blame
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.fixed_remedies import Change, fixed_changes
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.repairs import without_ceiling
from nnprec.errors import listed
from nnprec.numerics.formats import Format
from nnprec.numerics.scaled import E8M0, SCALED_FORMATS
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import OPERAND_KEYS, Precision
from nnprec.precision.table import Table

MOST_SETTINGS = 3
_SLACKS = (0.0, 1.0)  # layers that a glob may widen needlessly, for each that needs it
_MOST_ALTERNATIVES = 12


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

    def applied(self, precision: Precision) -> Precision:
        """As `--set` does it: a setting is merged into its glob's rule, which moves last."""
        keys = {s.key: s.value for s in self.settings if s.glob is None}
        rules = dict(precision.layers)
        for setting in self.settings:
            if setting.glob is not None:
                rules[setting.glob] = {**rules.pop(setting.glob, {}), setting.key: setting.value}
        return Precision({**precision.keys, **keys}, rules)


def choose_remedy(
    figures: RunFigures, ablation: Ablation, blame: Blame, hazards: Sequence[Hazard]
) -> Remedy:
    """A key that leaves every layer's storage alone if one is a cure, or else wider layers.

    Layers in fixed point stay in it, since their hardware may have nothing else.
    """
    table = figures.simulation.table
    integers = _are_fixed(table, blame.layers)
    fixed = _longer_words(figures, blame.layers, hazards)
    if fixed and any(hazard.too_large for hazard in hazards):
        # An overflow's cure need not also win back what ordinary rounding costs.
        rules = {index: without_ceiling(rule) for index, rule in table.rules.items()}
        ablation.settle_for(replace(figures.simulation, table=replace(table, rules=rules)))
    keys = () if integers and fixed else _keys(table, blame.layers, blame.wider, hazards)
    for remedy in (*fixed, *keys):
        if ablation.is_cured_by(remedy.applied(table.precision)):
            return remedy
    if integers and fixed:
        return min(fixed, key=lambda remedy: ablation.harm_in(remedy.applied(table.precision)))
    return widening(table, blame.layers, blame.wider)


def remedies_for(
    figures: RunFigures, layers: Sequence[str], wider: Format, hazards: Sequence[Hazard]
) -> list[Remedy]:
    """All that `choose_remedy` would consider for these layers, the mildest first."""
    table = figures.simulation.table
    fixed = _longer_words(figures, layers, hazards)
    if fixed and _are_fixed(table, layers):
        return fixed
    return [*fixed, *_keys(table, layers, wider, hazards), widening(table, layers, wider)]


def _are_fixed(table: Table, layers: Sequence[str]) -> bool:
    pairs, names = zip(table.graph.layers, table.layers, strict=True), set(layers)
    return all(keys.storage.fixed for layer, keys in pairs if layer.name in names)


def _longer_words(
    figures: RunFigures, layers: Sequence[str], hazards: Sequence[Hazard]
) -> list[Remedy]:
    table = figures.simulation.table
    return [_in_fixed_point(table, changes) for changes in fixed_changes(figures, layers, hazards)]


def widening(table: Table, layers: Sequence[str], wider: Format) -> Remedy:
    settings = [Setting("dtype", wider.name, glob) for glob in _globs(table, layers)]
    return Remedy(settings, f"Keep {_where(table, layers)} in {wider.name}.")


def _in_fixed_point(table: Table, changes: Sequence[Change]) -> Remedy:
    """Only one rule applies to a layer, so several keys share their globs."""
    layers = [*dict.fromkeys(name for change in changes for name in change.layers)]
    globs, where = _globs(table, layers), _where(table, layers)
    settings = [Setting(change.key, change.value, glob) for change in changes for glob in globs]
    needs = (f"{x.need}: use {x.value}" + f" for `{x.key}`" * (x.key != "dtype") for x in changes)
    one = len(layers) == 1 or where == "every layer"
    who = where.replace("every layer", "Every layer")
    return Remedy(settings, f"{who} need{'s' * one} {'; and '.join(needs)}.")


def _globs(table: Table, layers: Sequence[str]) -> list[str]:
    return _few_globs(GlobWriter(table.graph.modules), layers, len(table.graph.modules))


def _where(table: Table, layers: Sequence[str]) -> str:
    modules = table.graph.modules
    places = [*dict.fromkeys(modules[name] or name for name in layers)]
    where = listed(places) if len(", ".join(places)) < 60 else f"{len(layers):,} layers"
    return "every layer" if len(layers) == len(modules) else where


def _keys(
    table: Table, names: Sequence[str], format: Format, hazards: Sequence[Hazard]
) -> Iterator[Remedy]:
    blamed = set(names)
    layers = [x for x in zip(table.graph.layers, table.layers, strict=True) if x[0].name in blamed]
    # A layer's own rule overrides the keys that are set for all.
    scopes = dict.fromkeys(table.precision.rule_for(x.name, x.module) for x, _ in layers)
    if len(scopes) > MOST_SETTINGS:
        return

    def narrow(formats: Iterator[Format]) -> bool:
        return not all(each.holds(format) for each in formats)

    unclamped = not all(keys.clamp_constants for _, keys in layers)
    if unclamped and any(h.too_large and h.code == "constant_out_of_range" for h in hazards):
        words = "Clamp constants to the format's range, as converters do."
        yield Remedy([Setting("clamp_constants", True, scope) for scope in scopes], words)
    formats = {each for _, keys in layers for each in keys.scaled}
    if any(x.scale == E8M0 and x.scale_rounding == "floor" for x in formats):
        words = "Round the scales up, so that no block's largest value is clamped."
        yield Remedy([Setting("scale_rounding", "up", x) for x in scopes], words)
    dynamics = {f"{keys.operands.name}-dynamic" for _, keys in layers if keys.scaled}
    if len(dynamics) == 1 and (dynamic := dynamics.pop()) in SCALED_FORMATS:
        words = "Take each token's scale from its own values."
        yield Remedy([Setting("operands", dynamic, x) for x in scopes], words)
    if any(keys.kernel.products for _, keys in layers):
        words = "Turn tf32 off: set torch.backends.cudnn.allow_tf32 = False."
        yield Remedy([Setting(key, "float32", x) for x in scopes for key in OPERAND_KEYS], words)
    wider = format.name
    if narrow(keys.accumulate for _, keys in layers):
        yield Remedy([Setting("accumulate", wider, x) for x in scopes], f"Accumulate in {wider}.")
    if narrow(keys.compute for _, keys in layers):
        yield Remedy([Setting("compute", wider, x) for x in scopes], f"Compute in {wider}.")


def _few_globs(writer: GlobWriter, layers: Sequence[str], total: int) -> list[str]:
    """Plain globs if three will do; then a list of alternatives; then ever wider globs."""
    if len(layers) == total:
        return ["*"]
    covers = [writer.cover(layers, slack) for slack in _SLACKS]
    if found := next((globs for globs in covers if len(globs) <= MOST_SETTINGS), None):
        return found
    for globs in covers:
        if len(globs) <= _MOST_ALTERNATIVES and not any(c in glob for glob in globs for c in "{,}"):
            return ["{" + ",".join(globs) + "}"]
    globs = writer.cover(layers, slack=total)
    return globs if len(globs) <= MOST_SETTINGS else ["*"]
