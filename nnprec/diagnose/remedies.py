"""Turns layers into at most three settings, tries those, and finds some that meet a budget.

A training step's remedy may also be a loss scale, and says how to write it in PyTorch.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from nnprec.config.precision import LayerPrecision
from nnprec.config.section import spelled
from nnprec.config.train import FIRST_DYNAMIC_SCALE
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.intervention import narrower, own_casts, widened
from nnprec.diagnose.ranges import (
    HEADROOM,
    fixed_format,
    format_at,
    is_past,
    peak_at,
    range_hazards,
)
from nnprec.diagnose.search import fewest_parts, part_groups, parts_of
from nnprec.engine.effort import Allowance, affordable, is_large
from nnprec.errors import listed
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Graph, Layer, Node, Role
from nnprec.harm import SMALL
from nnprec.measure.measurement import RunErrors, measure
from nnprec.measure.readings import simulations_of
from nnprec.numerics.digits import digits
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format, fixed_point
from nnprec.numerics.scaled import E8M0, SCALED_FORMATS, ScaledFormat
from nnprec.precision.cache import CACHE_KEY, PARTS, UNROUNDED, spelt_cache
from nnprec.precision.globs import GlobWriter, matches
from nnprec.precision.hls import in_format, is_hls
from nnprec.precision.keys import AUTOCAST, FORMAT_KEYS, OPERAND_KEYS, Precision
from nnprec.precision.table import Table, range_limits, resolve_layers
from nnprec.reference import arithmetic
from nnprec.reference.model import ReferenceModel
from nnprec.results import BudgetRemedy, Run, Trial, Violation
from nnprec.verdict.limits import variance_that_may_stay

_MOST_SETTINGS = 3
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
                rules[setting.glob] = {**rules.pop(setting.glob, {}), setting.key: setting.value}
        return Precision({**precision.keys, **keys}, rules)


NOTHING = Remedy((), "")


def remedies_for(
    figures: RunFigures, layers: Sequence[str], wider: Format, hazards: Sequence[Hazard]
) -> list[Remedy]:
    """The mildest first: longer words, keys that leave storage alone, and then wider layers.

    Layers in fixed point stay in it, since their hardware may have nothing else.
    """
    table, names = figures.simulation.table, set(layers)
    fixed = [_in_fixed_point(table, each) for each in _fixed_changes(figures, names, hazards)]
    pairs = zip(table.graph.layers, table.layers, strict=True)
    if (
        fixed
        and not _cached(table, names)
        and all(keys.storage.fixed for layer, keys in pairs if layer.name in names)
    ):
        return fixed
    cache = wider_caches(figures) if _cached(table, names) else []
    return [*fixed, *cache, *_keys(table, names, wider, hazards), widening(table, layers, wider)]


def widening(table: Table, layers: Sequence[str], wider: Format) -> Remedy:
    narrowed = own_casts(table.graph, wider)
    cast = next((x for x in table.graph.layers if x.name in narrowed and x.name in layers), None)
    keys = ("dtype", "storage") if cast else ("dtype",)
    settings, cached = [], _cached(table, layers)
    for glob in _globs(table, layers):
        settings += [Setting(key, wider.name, glob) for key in keys]
        if any(matches(layer.name, glob, layer.module) for layer in cached):
            settings.append(Setting(CACHE_KEY, UNROUNDED, glob))
    where = "every layer" if len(layers) == len(table.graph.modules) else _named(table, layers)
    words = f"Keep {where} in {wider.name}."
    if cast:
        words += (
            f" In PyTorch, remove its cast to {narrowed[cast.name].name}, at {cast.short_line}."
        )
    elif table.graph.is_step and _is_pytorch(table) and len(layers) < len(table.graph.layers):
        words += f" {_widening_in_pytorch(table, wider)}"
    return Remedy(settings, words, widens=True)


def tried(figures: RunFigures, remedy: Remedy) -> tuple[RunErrors, Trial]:
    """On all the samples."""
    precision = remedy.applied(figures.simulation.table.precision)
    reference = _References(figures.reference).for_judging(precision, remedy.loss_scale)
    (after,) = measure(reference, simulations_of(reference, [precision]), "Trying a remedy").runs
    error = figures.counted(after.stats.relative_errors()[reference.points.at_outputs]).max()
    kept = digits(error, 1.0, reference.arithmetic.digits)
    return after, Trial(settings=remedy.options, loss_scale=remedy.loss_scale, digits=kept)


class _References:
    def __init__(self, reference: ReferenceModel) -> None:
        self._own = reference
        self._made: dict[tuple[bool, float | None], ReferenceModel] = {}

    def for_judging(self, precision: Precision, loss_scale: float | None) -> ReferenceModel:
        layers = resolve_layers(self._own.graph, precision)
        return self.for_formats((keys.storage for keys in layers), loss_scale)

    def for_formats(self, formats: Iterable[Format], loss_scale: float | None) -> ReferenceModel:
        """Against float64, a layer in float64 would seem exact."""
        too_fine = any(format.needs_pairs for format in formats)
        finer = too_fine and self._own.arithmetic is arithmetic.FLOAT64
        if (key := (finer, loss_scale)) not in self._made:
            made = self._own.in_arithmetic(arithmetic.DOUBLE_DOUBLE) if finer else self._own
            self._made[key] = made.at_loss_scale(loss_scale) if loss_scale else made
        return self._made[key]


def _keys(
    table: Table, names: set[str], wider: Format, hazards: Sequence[Hazard]
) -> Iterator[Remedy]:
    pairs = [x for x in zip(table.graph.layers, table.layers, strict=True) if x[0].name in names]
    layers = [keys for _, keys in pairs]
    # A layer's own rule overrides the keys that are set for all.
    scopes = dict.fromkeys(table.precision.rule_for(x.name, x.module) for x, _ in pairs)
    if len(scopes) > _MOST_SETTINGS:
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


def _globs(table: Table, layers: Sequence[str]) -> list[str]:
    """Plain globs if three will do; then a list of alternatives; then ever wider globs."""
    modules = table.graph.modules
    if len(layers) == len(modules):
        return ["*"]
    if table.graph.is_step and (parts := _whole_modules(table.graph, layers)):
        # Only modules are offered, since no user can widen a backward layer alone.
        modules = {module: module for module in modules.values() if module}
        layers = [x for x in modules if any(matches(x, part, x) for part in parts)]
    writer = GlobWriter(modules)
    covers = [writer.cover(layers, slack) for slack in _SLACKS]
    if found := next((globs for globs in covers if len(globs) <= _MOST_SETTINGS), None):
        return found
    for globs in covers:
        if len(globs) <= _MOST_ALTERNATIVES and not any(c in glob for glob in globs for c in "{,}"):
            return ["{" + ",".join(globs) + "}"]
    globs = writer.cover(layers, slack=len(modules))
    return globs if len(globs) <= _MOST_SETTINGS else ["*"]


def _named(table: Table, layers: Sequence[str]) -> str:
    """By their modules, if those fit in a line."""
    if table.graph.is_step:
        parts, lines = parts_of(table.graph), {x.line: x.short_line for x in table.graph.layers}
        chosen = dict.fromkeys(parts[name] for name in layers)
        return listed([f"the line {lines[x]}" if x in lines else x for x in chosen], limit=3)
    modules = table.graph.modules
    places = [*dict.fromkeys(modules[name] or name for name in layers)]
    return listed(places) if len(", ".join(places)) < 60 else f"{len(layers):,} layers"


# The cache of keys and values, which no dtype changes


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
        setting = Setting(CACHE_KEY, spelt_cache({part: UNROUNDED}), _globs(table, names)[0])
        found.insert(0, Remedy([setting], f"Leave the {part} of {_named(table, names)} unrounded."))
    return [*{x.options: x for x in found if 0 < len(x.settings) <= _MOST_SETTINGS}.values()]


def _cached(table: Table, names: Container[str]) -> list[Layer]:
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


# Training steps


def loss_scales(figures: RunFigures, hazards: Sequence[Hazard]) -> list[float]:
    """Powers of two to try, if a backward pass is out of range: a usual one, and then a larger.

    A backward pass is linear in the scale, so the reference's peaks show what fits.
    """
    step, peaks = figures.reference.model.step, figures.measurement.peaks
    passed = (x for x in hazards if x.too_large or x.code == "underflow")
    if step is None or figures.scaled.isdisjoint(hazard.node.index for hazard in passed):
        return []
    limits = range_limits(figures.simulation.table)
    rooms = [limits[i] / peaks[i] for i in figures.scaled.intersection(limits) if peaks.get(i)]
    if not 0 < (most := step.loss_scale * min(rooms, default=0.0)) < math.inf:
        return []
    top = 2.0 ** math.floor(math.log2(most))
    roomy = top / HEADROOM
    scales = (FIRST_DYNAMIC_SCALE, roomy) if roomy > FIRST_DYNAMIC_SCALE else (roomy, top)
    return [scale for scale in scales if scale != step.loss_scale]


def _subnormal_gradients(figures: RunFigures) -> list[Hazard]:
    """The results of a backward pass of which at least one value in a hundred is."""
    table, quantiles = figures.simulation.table, figures.reference.pilot.quantiles
    return [
        Hazard("underflow", node, sizes[0])
        for node in table.graph.nodes
        if node.index in figures.scaled
        and (sizes := quantiles.get(node.index))
        and sizes[0] < table.layers[node.layer].storage.smallest_normal
    ]


def with_scale(table: Table, remedy: Remedy, scale: float | None) -> Remedy:
    if scale is None:
        return remedy
    factor = f"{scale:,.0f}" if scale >= 1 else f"1/{1 / scale:,.0f}"
    words = f"{remedy.words} Also use" if remedy.words else "Use"
    words += f" a loss scale of {factor}."
    if table.precision.dtype in AUTOCAST:
        words += " In PyTorch, torch.amp.GradScaler finds one."
    elif _is_pytorch(table):  # whose GradScaler refuses float16 gradients
        words += (
            " In PyTorch, multiply the loss by it before backward(), and divide each gradient by "
            "it in float32. Under autocast, torch.amp.GradScaler does that."
        )
    return replace(remedy, words=words, loss_scale=scale)


def _is_pytorch(table: Table) -> bool:
    return any(layer.formats for layer in table.graph.layers)


def _whole_modules(graph: Graph, layers: Sequence[str]) -> set[str]:
    """Those of the layers, or none if some layer is in no module."""
    parts = parts_of(graph)
    chosen = {parts[name] for name in layers}
    return chosen if chosen <= set(graph.modules.values()) else set()


def _widening_in_pytorch(table: Table, wider: Format) -> str:
    cast = ".double()" if wider == FLOAT64 else ".float()"
    if table.precision.dtype in AUTOCAST and wider != FLOAT64:
        return f"In PyTorch, call {cast} on its inputs, under torch.autocast(..., enabled=False)."
    return f"In PyTorch, call {cast} on its inputs and any weights, and cast its result back."


# Fixed point

_WORDS = (16, 24, 32, 48)
_MOST_BITS = 53  # that a float64 holds
_GUARD_BITS = 4  # a running sum can pass its total, which is all that was measured
_ROLE_KEYS = {Role.WEIGHTS: "weights", Role.OPERANDS: "operands", Role.READ: "operands"}


class _Need(NamedTuple):
    """What a step's values need, beside the format that it has."""

    node: Node
    format: Format
    signed: bool
    integer_bits: int


class _Change(NamedTuple):
    key: str
    value: str
    layers: list[str]
    need: str  # in words: "7 integer bits"

    def __str__(self) -> str:
        words = f"{self.need}: use {self.value}"
        return words if self.key == "dtype" else f"{words} for `{self.key}`"


def spelt(table: Table, layer: int, format: Format, key: str) -> str:
    """As an ap_fixed type where the layer's dtype is one. Only a dtype takes its modes."""
    dtype = table.given_keys(layer).get("dtype", "")
    if not is_hls(dtype):
        return format.name
    return in_format(dtype if key == "dtype" else "ap_fixed<16,6>", format)


def more_integer_bits(table: Table, hazard: Hazard) -> str:
    """For a fixed-point step: "7 integer bits: use q7.9"."""
    format = format_at(table, hazard.node)
    signed = _is_signed(format)
    count = max(_integer_bits_for(hazard.size, signed), format.integer_bits + 1)
    return str(_changes(table, [_Need(hazard.node, format, signed, count)])[0])


def _fixed_changes(
    figures: RunFigures, blamed: set[str], hazards: Sequence[Hazard]
) -> Iterator[list[_Change]]:
    """Each is a remedy. First the binary point moves where values do not fit; then words grow."""
    table, negative = figures.simulation.table, any(hazard.negative for hazard in hazards)
    overflows = any(hazard.too_large for hazard in hazards)
    needs, cramped = [], []
    for node in figures.reference.program.nodes:
        if not (format := fixed_format(table, node)):
            continue
        size = peak_at(figures.reference, figures.measurement.peaks, node)
        at_fault = table.graph.layers[node.layer].name in blamed
        signed = _is_signed(format) or (negative and at_fault)
        past = is_past(format, size) and node.index not in figures.measurement.masked
        held = format.integer_bits + int(signed) - int(_is_signed(format))
        count = max(_integer_bits_for(size, signed), held + 1) if past else held
        if count < _MOST_BITS:
            need = _Need(node, format, signed, count)
            if at_fault or (past and overflows):
                needs.append(need)
            if count > format.integer_bits and overflows:
                cramped.append(need)
    yield from _fewest_first(_changes(table, cramped))
    for word in _WORDS:
        if any(need.format.bits < word for need in needs):
            yield from _fewest_first(_changes(table, needs, word))
            if overflows:
                guarded = [x._replace(integer_bits=x.integer_bits + _GUARD_BITS) for x in needs]
                yield from _fewest_first(_changes(table, guarded, word))


def _fewest_first(changes: list[_Change]) -> Iterator[list[_Change]]:
    """Blame names layers, and not whether their weights or their other values are at fault."""
    weights = [change for change in changes if change.key == "weights"]
    others = [change for change in changes if change.key != "weights"]
    if weights and others:
        yield from (others, weights)
    if changes:
        yield changes


def _changes(table: Table, needs: Sequence[_Need], word: int = 0) -> list[_Change]:
    """One format for each key, so that a few settings can state it."""
    keys, changes = [_key_of(table, need.node) for need in needs], []
    if set(keys) - {"dtype"}:  # the settings share their globs, and a dtype would undo the others
        keys = ["storage" if key == "dtype" else key for key in keys]
    for key in dict.fromkeys(keys):
        own = [need for need, its in zip(needs, keys, strict=True) if its == key]
        format = _format_for(own, word)
        if all(need.format == format for need in own):
            continue
        gains = []
        if any(need.signed and not _is_signed(need.format) for need in own):
            gains.append("a sign bit")
        if any(need.integer_bits > need.format.integer_bits for need in own):
            gains.append(f"{format.integer_bits} integer bits")
        if format.fraction_bits > min(need.format.fraction_bits for need in own):
            gains.append("more fraction bits")
        layers = [*dict.fromkeys(table.graph.layers[need.node.layer].name for need in own)]
        name = spelt(table, own[0].node.layer, format, key)
        changes.append(_Change(key, name, layers, " and ".join(gains) or "a longer word"))
    return changes


def _format_for(needs: Sequence[_Need], word: int) -> Format:
    """In the longest of their words, unless `word` is longer or no fraction bit would be left."""
    signed = any(need.signed for need in needs)
    count = min(max(x.integer_bits + int(signed) - int(x.signed) for x in needs), _MOST_BITS)
    widest = max((need.format for need in needs), key=lambda format: format.bits)
    fraction = widest.bits - count
    if fraction <= 0:
        fraction = max(min(widest.fraction_bits, _MOST_BITS - count), 0)
    return fixed_point(count, max(fraction, word - count), signed=signed)


def _in_fixed_point(table: Table, changes: Sequence[_Change]) -> Remedy:
    """Only one rule applies to a layer, so several keys share their globs."""
    layers = [*dict.fromkeys(name for change in changes for name in change.layers)]
    globs = _globs(table, layers)
    settings = [Setting(change.key, change.value, glob) for change in changes for glob in globs]
    if len(layers) == len(table.graph.modules):
        who = "Every layer needs"
    else:
        who = f"{_named(table, layers)} {'needs' if len(layers) == 1 else 'need'}"
    return Remedy(settings, f"{who} {'; and '.join(map(str, changes))}.")


def _key_of(table: Table, node: Node) -> str:
    """One not set on its own follows `storage`. A layer's dtype would undo those that were set."""
    key = "accumulate" if node.primitive.accumulates else "compute"
    if node.role and node.role != Role.CONSTANT:
        key = _ROLE_KEYS.get(node.role, "storage")
    given = table.given_keys(node.layer)
    own = [x for x in FORMAT_KEYS if given.get(x, "storage") != "storage"]
    if key in own:
        return key
    return "storage" if own else "dtype"


def _is_signed(format: Format) -> bool:
    return format.lowest < 0


def _integer_bits_for(size: float, signed: bool) -> int:
    """The least I with size < 2^I, and one for any sign."""
    return math.frexp(size)[1] + int(signed)


# A missed budget. A finding's remedy wins back what a hazard cost. This one is held to the verdict
# itself, on all the samples, so it also serves where ordinary rounding is too much.

_MOST_RUNS = 40
_AIM = 0.8  # of the variance that the budget allows, since shares are estimates
_PASSES = 2  # of the model in each run: the reference, and the simulation

# The run in a precision, if that meets the budget.
Passing = Callable[[ReferenceModel, Precision], Run | None]
# The precision of a dtype, after these values of `--set`.
WithSettings = Callable[[str, Sequence[str]], Precision]


def remedy_for_budget(
    figures: RunFigures,
    run: Run,
    misses: Sequence[Violation],
    passing: Passing,
    with_settings: WithSettings,
) -> BudgetRemedy | None:
    """That of a finding if it is enough, or else the mildest for the fewest layers."""
    table, references = figures.simulation.table, _References(figures.reference)
    # A loss scale costs nothing, so one that a finding needs stays while layers are widened.
    scale = next((x.trial.loss_scale for x in run.findings if x.trial), None)

    def passed(options: Sequence[str], loss_scale: float | None) -> Run | None:
        precision = with_settings(run.dtype, options)
        return passing(references.for_judging(precision, loss_scale), precision)

    @cache
    def suffice(wider: Format, layers: frozenset[str]) -> bool:
        precision = widened(table.precision, layers, wider, own_casts(table.graph, wider))
        return passing(references.for_formats([wider], scale), precision) is not None

    def candidates() -> Iterator[tuple[tuple[str, ...], float | None, str]]:
        for finding in run.findings:
            if trial := finding.trial:
                yield trial.settings, trial.loss_scale, finding.remedy
        for larger in loss_scales(figures, _subnormal_gradients(figures))[:1]:
            yield (), larger, with_scale(table, NOTHING, larger).words
        limits = range_hazards(figures.reference, table, figures.measurement)
        overflows = [hazard for hazard in limits if hazard.too_large]
        room = _AIM * min(map(variance_that_may_stay, misses))
        for wider in _wider_formats(figures):
            likely = _likely_layers(table, run, wider, room)
            for names in map(set, _enough_layers(figures, likely, partial(suffice, wider))):
                layers = [layer.name for layer in table.graph.layers if layer.name in names]
                for remedy in remedies_for(figures, layers, wider, overflows):
                    remedy = with_scale(table, remedy, scale)
                    yield remedy.options, scale, remedy.words

    failed: set[tuple[tuple[str, ...], float | None]] = set()
    for options, loss_scale, advice in candidates():
        if (options, loss_scale) not in failed and (after := passed(options, loss_scale)):
            return BudgetRemedy(
                settings=options,
                loss_scale=loss_scale,
                digits=after.output.digits or 0.0,
                advice=advice,
                bytes=after.bytes,
            )
        failed.add((options, loss_scale))
    return None


def _wider_formats(figures: RunFigures) -> list[Format]:
    """A recipe's own storage comes first: it only takes the scaled formats away."""
    reference, layers = figures.reference, figures.simulation.table.layers
    formats = [*(keys.storage for keys in layers if keys.scaled or keys.cache), FLOAT32]
    if not (is_large(reference.program) or reference.graph.original):
        formats.append(FLOAT64)
    return [*dict.fromkeys(formats)]


def _likely_layers(table: Table, run: Run, wider: Format, room: float) -> list[list[str]]:
    """Those with the largest shares, until under `room` of the variance is left; and then all."""
    shares = {layer.name: layer.error_share or 0.0 for layer in run.layers}

    def share(group: Sequence[str]) -> float:
        return sum(shares.get(name, 0.0) for name in group)

    layers = sorted(narrower(table, wider), key=lambda name: -share([name]))
    if not layers:
        return []
    largest: list[str] = []
    for group in sorted(part_groups(table.graph, layers), key=share, reverse=True):
        if share(largest) < 1 - room:
            largest += group
    return [largest, layers] if 0 < len(largest) < len(layers) else [layers]


def _enough_layers(
    figures: RunFigures, likely: list[list[str]], suffice: Callable[[frozenset[str]], bool]
) -> list[list[str]]:
    """The fewest whose widening meets the budget, and then more, should no settings state those.

    Where no search can be afforded, the `likely` ones are taken on trust until they are tried.
    """
    reference = figures.reference
    work = _PASSES * reference.program.batch_work(reference.model.evaluations)
    runs = affordable(Allowance.REMEDY_SEARCH, work, _MOST_RUNS)
    if runs < len(likely):
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
        return likely
    if (pool := next((x for x in likely if suffice(frozenset(x))), None)) is None:
        return []
    groups, cut_short = fewest_parts(reference.graph, pool, suffice, runs)
    if cut_short:
        reference.shortcuts.note(Allowance.REMEDY_SEARCH, 0, 1)
    return [[name for group in groups for name in group], pool, likely[-1]]
