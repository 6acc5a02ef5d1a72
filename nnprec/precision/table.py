"""A precision table: for each node of a graph, the rounding that it suffers, if any."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nnprec.graph.movement import MOVEMENT, OVERLAPPING, values_of
from nnprec.graph.nodes import Graph, Layer, LazyArray, Node, Role
from nnprec.graph.primitives import ACCUMULATIONS, ELEMENTWISE
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, FLOAT32, FLOAT64, INT32, TF32, Format, ScaledFormat, ieee
from nnprec.numerics.rules import Accumulator, Rounding, parse_order
from nnprec.numerics.scaling import block_scales, outer_scale
from nnprec.precision.fixed import (
    HLS_ENTRIES,
    Span,
    exact_span,
    flattened_channels,
    index_rounding,
    table_of,
)
from nnprec.precision.keys import DECLARED, Keys, Precision, Resolved, parse_dtype, resolve
from nnprec.precision.modes import as_cast, mode_of

_BASIC = frozenset({"add", "sub", "mul", "div", "per", "sqrt"})
_EDGE_CROSSING = frozenset({"neg", "abs", "floor", "rint"})  # exact, but for a format's edges
_INFINITIES = Rounding(ieee(2, 1))  # the least format that has them
_EXACT_BITS = 52
_IN_SEQUENCE = parse_order("sequential")


@dataclass(frozen=True)
class Round:
    """Rounds a cast's operand, or an elementwise step's exact result."""

    rounding: Rounding
    needs_pairs: bool = False  # rounding the float64 result might differ from rounding the true one
    extreme: float = 0.0  # a constant of this magnitude becomes the format's lowest or largest
    instead: float | None = None  # the value, whatever the operand


@dataclass(frozen=True, eq=False)
class Quantize:
    rounding: Rounding  # of the elements
    format: ScaledFormat
    scale: Array | float | None  # the tensor's, or each channel's. None: from the values in hand

    def tensor_scale(self, cast: Node, value: Array) -> Array:
        if self.scale is not None:
            return np.asarray(self.scale)
        return outer_scale(self.format, scale_peak(cast, value, _by_channel(cast, self.format)))

    def scales(self, cast: Node, value: Array) -> Array:
        """Each element's: its block's scale, times its tensor's or its channel's."""
        axis = cast.attrs.get("axis", -1)
        return block_scales(value, self.format, axis, self.tensor_scale(cast, value))


@dataclass(frozen=True, eq=False)
class LookUp(Quantize):
    """Takes an activation's input to that of its table's entry. The scale is the table's step."""


@dataclass(frozen=True, eq=False)
class Accumulate:
    accumulator: Accumulator
    native: bool = False  # the CPU's own fused multiply-add does exactly this
    scales: tuple[Array | float, ...] = ()  # both operands', where integers are summed exactly
    channels: int = 1  # the terms are an image's, whose channels are added pixel by pixel

    @property
    def rounding(self) -> Rounding:
        return self.accumulator.rounding


Rule = Round | Quantize | Accumulate


def with_rounding(rule: Rule, rounding: Rounding) -> Rule:
    if isinstance(rule, Accumulate):
        return Accumulate(replace(rule.accumulator, rounding=rounding))
    return replace(rule, rounding=rounding)


@dataclass(frozen=True, eq=False)
class Table:
    graph: Graph
    precision: Precision
    layers: list[Resolved]
    rules: dict[int, Rule] = field(default_factory=dict)
    exact: set[int] = field(default_factory=set)  # the steps whose format is `exact`
    wide: set[int] = field(default_factory=set)  # those of them that float64 cannot hold
    steps: dict[int, float] = field(default_factory=dict)  # of fixed-point values, until rounded

    @property
    def formats(self) -> set[Format]:
        return {rule.rounding.format for rule in self.rules.values()} | {
            keys.storage for keys in self.layers
        }

    def given_keys(self, index: int) -> Keys:
        """What the user set for a layer, without the defaults."""
        layer = self.graph.layers[index]
        return self.precision.keys_for(layer.name, layer.module)


def range_limits(table: Table) -> dict[int, float]:
    """The largest value that each step's format holds, unless the step is constant or scaled."""
    return {
        index: rule.rounding.format.largest
        for index, rule in table.rules.items()
        if not table.graph.nodes[index].constant and not isinstance(rule, Quantize)
    }


def resolve_layers(graph: Graph, precision: Precision) -> list[Resolved]:
    known = [layer.declared for layer in graph.layers]
    known += [node.attrs.get("declared") for node in graph.nodes if node.layer == 0]
    usual = next(filter(None, known), None)
    return [_resolved(precision, layer, layer.declared or usual) for layer in graph.layers]


def _resolved(precision: Precision, layer: Layer, declared: Format | None) -> Resolved:
    return resolve(as_cast(precision.keys_for(layer.name, layer.module), layer), declared)


def cast_format(node: Node, keys: Resolved) -> Format | ScaledFormat:
    if node.role == Role.CODES:
        codes: Format = node.attrs["format"]
        return codes
    if node.role == Role.READ and keys.storage.fixed:
        return keys.operands if isinstance(keys.operands, Format) else EXACT
    by_role = {
        Role.WEIGHTS: keys.weights,
        Role.OPERANDS: keys.operands,
        Role.CONSTANT: keys.compute,
    }
    return by_role.get(node.role or Role.RESULT, keys.storage)


def origin(graph: Graph, index: int) -> Node:
    """The step that made a value, looking through data movement and padding."""
    node = graph.nodes[index]
    while node.op in MOVEMENT:
        parts = [graph.nodes[arg] for arg in values_of(node)]
        node = max(parts, key=lambda part: (not part.constant, part.size))
    return node


def calibrated_nodes(graph: Graph, precision: Precision) -> set[int]:
    """The casts whose scale depends on the largest magnitude that the reference run gives them."""
    layers = resolve_layers(graph, precision)
    formats = {n.index: cast_format(n, layers[n.layer]) for n in graph.nodes if n.op == "cast"}
    return {i for i, f in formats.items() if isinstance(f, ScaledFormat) and f.tensor_scale}


def scale_peak(cast: Node, value: Array, by_channel: bool) -> Array:
    """max |x| over each channel, or over the whole tensor. Each evaluation has its own."""
    axes = cast.attrs["axis"] if by_channel else tuple(range(-len(cast.shape), 0))
    return np.asarray(np.abs(value).max(axes, keepdims=True, initial=0), np.float64)


def _by_channel(cast: Node, format: ScaledFormat) -> bool:
    return format.channel_scale and cast.role == Role.WEIGHTS


def build_table(
    graph: Graph,
    precision: Precision,
    peaks: Mapping[int, Array] | None = None,
    *,
    dynamic: bool = False,
    held: Mapping[int, Rounding] | None = None,
) -> Table:
    """`peaks` holds the largest magnitudes of the `calibrated_nodes`. `dynamic` scales need none.

    `held` names the inputs that come already rounded, as an optimiser's weights do.
    """
    peaks, held = None if dynamic else peaks or {}, held or {}
    table = Table(graph, precision, resolve_layers(graph, precision))
    grids: list[frozenset[Rounding] | None] = []
    extremes: dict[int, float] = {}
    spans: dict[int, Span] = {}
    for node in graph.nodes:
        keys = table.layers[node.layer]
        if declared := node.attrs.get("declared"):  # inputs may differ in type
            keys = _resolved(precision, graph.layers[0], declared)
        values = values_of(node)
        # Whole numbers, such as a ReLU's slope of 0 or 1, add no digits to a product.
        whole = node.op == "mul" and not node.integer
        operands = [grids[i] for i in values if not (whole and graph.nodes[i].integer)]
        rule = None if node.integer else _rule(node, keys, operands, table, peaks)
        rule = _table_rule(node, keys, graph) or rule
        _note_span(node, rule, table, spans)
        if rule and _rounds_nothing(rule):
            table.exact.add(node.index)
            grids.append(operands[0] if node.op == "cast" else None)
            continue
        if extreme := _unrounded_extreme(node, extremes):
            if rule is None and node.role != Role.RESULT:
                extremes[node.index] = extreme
            elif isinstance(rule, Round) and _stands_in(table, node, rule, extreme):
                rule = replace(rule, extreme=extreme)
        if rule:
            table.rules[node.index] = rule
        given = held.get(node.index)
        grids.append(frozenset({given}) if given else _grid(node, rule, operands))
    return table


def _table_rule(node: Node, keys: Resolved, graph: Graph) -> Rule | None:
    """A lookup is two roundings: of the input to an entry's, and in hls4ml of the entry itself."""
    layer = graph.layers[node.layer]
    if not (lookup := table_of(layer, keys.hls)):
        return None
    if node.role == Role.READ:
        index = index_rounding(lookup)
        return LookUp(index, ScaledFormat("table", index.format), lookup.step)
    is_entry = any(graph.nodes[result].args == (node.index,) for result in layer.results)
    return Round(HLS_ENTRIES) if keys.hls and is_entry else None


def _note_span(node: Node, rule: Rule | None, table: Table, spans: dict[int, Span]) -> None:
    """Follows fixed-point values through exact steps, to know their last place and their width."""
    nodes = table.graph.nodes
    terms = nodes[node.args[0]].shape[-1] if node.op in ACCUMULATIONS else 1
    span = exact_span(node, spans, max(terms, 1))
    if node.op == "constant" and not node.shape and not node.is_parameter and node.value == 0:
        span = Span(math.inf, 0.0)  # such as a ReLU's
    if rule and not _rounds_nothing(rule):
        if span:
            table.steps[node.index] = span.step
        span = Span.of(rule.rounding.format) if not isinstance(rule, Quantize) else None
    elif rule and table.layers[node.layer].storage.fixed:
        widths = [spans[arg].bits for arg in node.args if arg in spans and spans[arg].reach]
        # Past half of float64's bits, rounding a function's value twice may also change it.
        if span.bits > _EXACT_BITS if span else max(widths, default=0) > _EXACT_BITS / 2:
            table.wide.add(node.index)
    if rule and _rounds_nothing(rule) and not table.wide.isdisjoint(node.args):
        table.wide.add(node.index)
    if span:
        spans[node.index] = span


def _rounds_nothing(rule: Rule) -> bool:
    return rule.rounding.format == EXACT


def _unrounded_extreme(node: Node, extremes: Mapping[int, float]) -> float:
    """The largest value of the file's type, if a stored one has come here by movement alone."""
    if node.op == "constant":
        return float(node.attrs.get("extreme", 0.0))
    moved = node.op == "cast" or node.op in MOVEMENT
    return max(extremes.get(arg, 0.0) for arg in values_of(node)) if moved else 0.0


def _stands_in(table: Table, node: Node, rule: Round, extreme: float) -> bool:
    """Where the file's own types narrow such a constant, it does overflow."""
    if extreme <= rule.rounding.format.largest:
        return False
    keys = table.given_keys(node.layer)
    return parse_dtype(keys.get("dtype", "float32")) != DECLARED or "storage" in keys


# A value's grid is the roundings that its elements are known to come from. None: it may be
# anything. Knowing it spares casts that would change nothing.
_Grid = frozenset[Rounding] | None
_Peaks = Mapping[int, Array] | None  # None: scales are dynamic


def _grid(node: Node, rule: Rule | None, operands: list[_Grid]) -> _Grid:
    if node.op == "constant":
        return _constant_grid(node.attrs["value"])
    if node.integer or node.op in ("input", "noise"):
        return frozenset({Rounding(FLOAT64)}) if node.integer else None
    if isinstance(rule, Quantize):
        return frozenset({Rounding(FLOAT32)})
    if isinstance(rule, Accumulate) and rule.scales:
        return frozenset({Rounding(FLOAT64)})
    if rule:
        return frozenset({rule.rounding})
    known = [grid for grid in operands if grid is not None]
    if len(known) < len(operands):
        return None
    grid = frozenset().union(*known)
    leaves = node.op in _EDGE_CROSSING and not all(_is_roomy(source.format) for source in grid)
    return frozenset({Rounding(FLOAT64)}) if leaves else grid


def _constant_grid(value: object) -> _Grid:
    if not isinstance(value, np.ndarray | LazyArray) or value.dtype.kind == "c":
        return None
    if (
        isinstance(value, np.ndarray)
        and value.size == 1
        and value.item() in (0, math.inf, -math.inf)
    ):  # padding and masks
        return frozenset({_INFINITIES} if value.any() else ())
    return frozenset({Rounding(FLOAT32 if value.dtype == np.float32 else FLOAT64)})


def _is_roomy(format: Format) -> bool:
    """Fixed point does not hold -(-128), nor float6_e2m3fn rint(7.5), nor fnuz -(0)."""
    return format.signed_zero and format.largest.is_integer()


def _fits(grid: _Grid, format: Format) -> bool:
    return grid is not None and all(format.holds(source.format) for source in grid)


def _changes_nothing(rounding: Rounding, grid: _Grid) -> bool:
    if grid is not None and grid <= {rounding}:
        return True
    keeps_extremes = rounding.format.beyond == "infinity" and not rounding.saturate
    return keeps_extremes and not rounding.flush and _fits(grid, rounding.format)


def _rule(
    node: Node, keys: Resolved, operands: list[_Grid], table: Table, peaks: _Peaks
) -> Rule | None:
    if node.role == Role.MODE:
        taken = mode_of(table.given_keys(node.layer)) in node.attrs["modes"]
        return Round(Rounding(FLOAT32), instead=1.0) if taken else None
    if "skip" in node.attrs and mode_of(table.given_keys(node.layer)) in node.attrs["skip"]:
        return None  # in these modes PyTorch's kernel does not round here
    if node.op == "cast":
        return _cast_rule(node, keys, operands[0], peaks)
    if node.op in ACCUMULATIONS:
        return _accumulation_rule(node, keys, operands, table)
    if node.op in OVERLAPPING:
        return Round(keys.computing(keys.accumulate))
    if node.op not in ELEMENTWISE:
        return None
    rounding = keys.computing(keys.compute)
    if ELEMENTWISE[node.op].exact:
        return None if _changes_nothing(rounding, _grid(node, None, operands)) else Round(rounding)
    format = rounding.format
    if format == FLOAT64:
        harmless = node.op in _BASIC
    else:  # rounding twice is harmless from 2p + 2 bits, for operands that the format holds
        narrow = 2 * format.precision + 2 <= FLOAT64.precision
        harmless = narrow and all(_fits(grid, format) for grid in operands)
    return Round(rounding, needs_pairs=not (harmless and rounding.mode == "nearest_even"))


def _cast_rule(node: Node, keys: Resolved, grid: _Grid, peaks: _Peaks) -> Rule | None:
    format, role = cast_format(node, keys), node.role
    if isinstance(format, ScaledFormat):
        scale = _static_scale(node, format, peaks)
        mode = (role == Role.WEIGHTS and keys.weight_rounding) or keys.rounding
        return Quantize(Rounding(format.element, mode, True, keys.flush), format, scale)
    if role == Role.CODES:  # the file fixes how, whatever the other keys say
        return Round(Rounding(EXACT if keys.storage == EXACT else format))
    rounding = keys.computing(format) if role == Role.CONSTANT else keys.storing(format)
    if role in (Role.PARAMETER, Role.WEIGHTS):
        rounding = keys.storing_offline(format)
    if format == TF32 and rounding.mode == "nearest_even" and format != keys.storage:
        rounding = replace(rounding, mode="nearest_away")  # as the GPU's conversion does
    if keys.clamp_constants and (node.constant or role in (Role.PARAMETER, Role.WEIGHTS)):
        rounding = replace(rounding, saturate=True, wrap=False)
    return None if _changes_nothing(rounding, grid) else Round(rounding)


def _static_scale(cast: Node, format: ScaledFormat, peaks: _Peaks) -> Array | float | None:
    if not format.tensor_scale:
        return 1.0
    if peaks is None:
        return None
    peak = peaks[cast.index]
    return outer_scale(format, peak if _by_channel(cast, format) else peak.max())


def _accumulation_rule(node: Node, keys: Resolved, operands: list[_Grid], table: Table) -> Rule:
    rounding = keys.computing(keys.accumulate)
    native = rounding in (Rounding(FLOAT32), Rounding(FLOAT64)) and all(
        _fits(grid, rounding.format) for grid in operands
    )
    if node.op == "sum":
        return Accumulate(Accumulator(rounding, keys.sum_order), native)
    if node.op == "cumsum":
        order = keys.sum_order if "order" in table.given_keys(node.layer) else _IN_SEQUENCE
        return Accumulate(Accumulator(rounding, order), native)
    if keys.dot_accumulate == INT32:
        left, right = _shared_scale(table, node.args[0], -1), _shared_scale(table, node.args[1], -2)
        if left is not None and right is not None:
            return Accumulate(Accumulator(Rounding(FLOAT64), keys.dot_order), True, (left, right))
    native = native and keys.fma and not keys.dot_order.tree
    accumulator = Accumulator(rounding, keys.dot_order, keys.fma, keys.bias_first)
    channels = flattened_channels(table.graph, node) if keys.hls else 1
    return Accumulate(accumulator, native, channels=channels)


def _shared_scale(table: Table, operand: int, summed_axis: int) -> Array | float | None:
    """The operand's scale, if all the terms of each sum share it, so that it can wait till last."""
    node, cast = table.graph.nodes[operand], origin(table.graph, operand)
    rule = table.rules.get(cast.index)
    if not isinstance(rule, Quantize) or rule.scale is None:
        return None
    while node.op == "reshape" and node.shape[-len(cast.shape) :] == cast.shape:
        node = table.graph.nodes[node.args[0]]
    unmoved = node is cast and cast.attrs["axis"] == summed_axis
    return rule.scale if unmoved or np.ndim(rule.scale) == 0 else None
