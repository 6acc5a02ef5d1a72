"""A precision table: for each node of a graph, the rounding that it suffers, if any."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from nnprec.graph.flow import origin, values_of
from nnprec.graph.nodes import Graph, Layer, Node, Role
from nnprec.graph.primitives import Fact
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, FLOAT32, FLOAT64, Format
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.casts import Peaks, cast_format, cast_rule
from nnprec.precision.fixed import HLS_ENTRIES, Span, exact_span, index_rounding, table_of
from nnprec.precision.interpolation import interpolation_rule, tabulated_steps
from nnprec.precision.keys import DECLARED, Keys, Precision, Resolved, dtype_in, resolve
from nnprec.precision.modes import (
    as_cast,
    for_step,
    is_conditional,
    mode_of,
    rounds_in,
    with_kernel,
)
from nnprec.precision.rules import (
    LookUp,
    Quantize,
    Round,
    RoundedBy,
    Rule,
    Shifted,
    changes_nothing,
    fits,
    rounded_by,
)
from nnprec.precision.scope import keys_by_node, scoped
from nnprec.precision.shifts import shifted_rules
from nnprec.precision.sums import accumulation_rule

_EXACT_BITS = FLOAT64.precision - 1  # of a fixed-point value that float64 surely holds


@dataclass(frozen=True, eq=False)
class Table:
    graph: Graph
    precision: Precision
    layers: list[Resolved]
    rules: dict[int, Rule] = field(default_factory=dict)
    exact: set[int] = field(default_factory=set)  # the steps whose format is `exact`
    wide: set[int] = field(default_factory=set)  # those of them that float64 cannot hold
    steps: dict[int, float] = field(default_factory=dict)  # of fixed-point values, until rounded
    converted: bool = False  # the twins err, by all that the graph's converter changed

    @property
    def formats(self) -> set[Format]:
        return {rule.rounding.format for rule in self.rules.values()} | {
            keys.storage for keys in self.layers
        }

    def given_keys(self, index: int) -> Keys:
        """What the user set for a layer, without the defaults."""
        layer = self.graph.layers[index]
        return self.precision.keys_for(layer.name, layer.module, layer.short_line)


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
    layers = [_resolved(precision, layer, layer.declared or usual) for layer in graph.layers]
    return scoped(graph, precision, layers)


def _resolved(precision: Precision, layer: Layer, declared: Format | None) -> Resolved:
    given = precision.keys_for(layer.name, layer.module, layer.short_line)
    return with_kernel(_resolve((*as_cast(given, layer).items(),), declared), given, layer)


@lru_cache(maxsize=256)
def _resolve(keys: tuple[tuple[str, Any], ...], declared: Format | None) -> Resolved:
    """Thousands of layers have the same keys, and a search builds a table for each of its runs."""
    return resolve(dict(keys), declared)


def calibrated_nodes(graph: Graph, precision: Precision) -> set[int]:
    """The casts whose scale depends on the largest magnitude that the reference run gives them."""
    keys = keys_by_node(graph, resolve_layers(graph, precision))
    formats = {n.index: cast_format(n, keys[n.index]) for n in graph.nodes if n.op == "cast"}
    return {i for i, f in formats.items() if isinstance(f, ScaledFormat) and f.static}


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
    table = Table(
        graph, precision, resolve_layers(graph, precision), converted=bool(graph.original)
    )
    known: list[RoundedBy] = []
    extremes: dict[int, float] = {}
    spans: dict[int, Span] = {}
    stored = stored_constants(graph) if any(x.constants for x in table.layers) else set()
    tabulated, shifted = _tabulated_steps(table), shifted_rules(graph, table.layers)
    for node, keys in zip(graph.nodes, keys_by_node(graph, table.layers), strict=True):
        if declared := node.attrs.get("declared"):  # inputs may differ in type
            own = replace(graph.layers[0], formats=node.attrs["formats"])
            keys = _resolved(precision, own, declared)
        values = values_of(node)
        # Whole numbers, such as a ReLU's slope of 0 or 1, add no digits to a product.
        whole = node.op == "mul" and not node.integer
        operands = [known[i] for i in values if not (whole and graph.nodes[i].integer)]
        rule = None if node.integer else _rule(node, keys, operands, table, peaks)
        if keys.constants and rule and node.constant and node.role != Role.WEIGHTS:
            rule = _constant_rule(node, keys, rule, node.index in stored)
        if keys.table_step and node.index in tabulated:
            rule = interpolation_rule(node, float(keys.table_step), keys.storage.fraction_bits)
        rule = shifted.get(node.index) or _table_rule(node, keys, graph) or rule
        _note_span(node, rule, table, spans)
        if rule and _rounds_nothing(rule):
            table.exact.add(node.index)
            known.append(operands[0] if node.op == "cast" else None)
            continue
        if extreme := _unrounded_extreme(node, extremes):
            if rule is None and node.role != Role.RESULT:
                extremes[node.index] = extreme
            elif isinstance(rule, Round) and _stands_in(table, node, rule, extreme):
                rule = replace(rule, extreme=extreme)
        if rule:
            table.rules[node.index] = rule
        given = held.get(node.index)
        known.append(frozenset({given}) if given else rounded_by(node, rule, operands))
    return table


def stored_constants(graph: Graph) -> set[int]:
    """Those that a varying step reads. A mean divides by its count, and reads no reciprocal."""
    readers = (node for node in graph.nodes if not node.constant and node.op != "per")
    read = (arg for node in readers for arg in node.args if graph.nodes[arg].constant)
    return {origin(graph, arg).index for arg in read}


def _constant_rule(node: Node, keys: Resolved, rule: Rule, is_stored: bool) -> Rule:
    """Each is worked out beforehand, as a batch norm's gain is, and rounded once."""
    assert keys.constants
    if node.role in (Role.RESULT, Role.CODES, Role.MODE):
        return rule
    return Round(keys.storing_offline(keys.constants if is_stored else EXACT))


def _tabulated_steps(table: Table) -> set[int]:
    """A table without interpolation comes first."""
    if not any(keys.table_step for keys in table.layers):
        return set()
    both = enumerate(zip(table.graph.layers, table.layers, strict=True))
    own = {number for number, (layer, keys) in both if table_of(layer, keys.hls)}
    return {node.index for node in tabulated_steps(table.graph) if node.layer not in own}


def _table_rule(node: Node, keys: Resolved, graph: Graph) -> Rule | None:
    """A lookup is two roundings: of the input to an entry's, and in hls4ml of the entry itself."""
    layer = graph.layers[node.layer]
    if not (lookup := table_of(layer, keys.hls)):
        return None
    if node.role == Role.READ:
        index = index_rounding(lookup)
        return LookUp(index, ScaledFormat("table", index.format, quotient="exact"), lookup.step)
    is_entry = any(graph.nodes[result].args == (node.index,) for result in layer.results)
    return Round(HLS_ENTRIES) if keys.hls and is_entry else None


def _note_span(node: Node, rule: Rule | None, table: Table, spans: dict[int, Span]) -> None:
    """Follows fixed-point values through exact steps, to know their last place and their width."""
    span = exact_span(table.graph, node, spans)
    if rule and not _rounds_nothing(rule):
        if span:
            table.steps[node.index] = span.step
        # Only products read shifted values, so shifts that cancel there do not count.
        scaled = isinstance(rule, Quantize) and not (isinstance(rule, Shifted) and rule.cancel)
        span = None if scaled else Span.of(rule.rounding.format)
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
    return max(extremes.get(arg, 0.0) for arg in values_of(node)) if node.primitive.copies else 0.0


def _stands_in(table: Table, node: Node, rule: Round, extreme: float) -> bool:
    """Where the file's own types narrow such a constant, it does overflow."""
    if extreme <= rule.rounding.format.largest:
        return False
    keys = table.given_keys(node.layer)
    return dtype_in(keys) != DECLARED or "storage" in keys


def _rule(
    node: Node, keys: Resolved, operands: list[RoundedBy], table: Table, peaks: Peaks
) -> Rule | None:
    if node.role == Role.TWIN:
        return None
    if node.role == Role.MODE:
        taken = mode_of(table.given_keys(node.layer)) in node.attrs["modes"]
        return Round(Rounding(FLOAT32), instead=1.0) if taken else None
    if is_conditional(node) and not rounds_in(node, table.given_keys(node.layer), keys.storage):
        return None
    keys, primitive = for_step(keys, node), node.primitive
    if node.op == "cast":
        return cast_rule(node, keys, operands[0], peaks)
    if primitive.accumulates:
        return accumulation_rule(node, keys, operands, table.graph, table.rules)
    if primitive.has(Fact.OVERLAPS):
        run = (keys.kernel.stored_every if primitive.indexed else 0) or 1
        is_narrow = not (keys.accumulate.fixed or keys.accumulate.holds(FLOAT32))
        one_by_one = keys.kernel.order or (primitive.indexed and is_narrow)
        return Round(keys.computing(keys.accumulate), stepwise=run if one_by_one else 0)
    if not primitive.elementwise:
        return None
    rounding = keys.computing(keys.compute)
    if primitive.exact:
        sources = rounded_by(node, None, operands)
        return None if changes_nothing(rounding, sources) else Round(rounding)
    format = rounding.format
    if format == FLOAT64:
        harmless = primitive.has(Fact.IEEE)
    else:  # rounding twice is harmless from 2p + 2 bits, for operands that the format holds
        narrow = 2 * format.precision + 2 <= FLOAT64.precision
        harmless = narrow and all(fits(sources, format) for sources in operands)
    return Round(rounding, needs_pairs=not (harmless and rounding.mode == "nearest_even"))
