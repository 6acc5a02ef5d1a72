"""Where a simulation is not what its keys may suggest, in words for a report's assumptions."""

from collections.abc import Iterable, Iterator, Sequence

from nnprec.errors import counted, listed
from nnprec.graph.cache import caches
from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import Kind
from nnprec.numerics.formats import FLOAT32, Format
from nnprec.numerics.scaled import ScaledFormat
from nnprec.precision.devices import Device, device_of
from nnprec.precision.fixed import table_of
from nnprec.precision.keys import Resolved
from nnprec.precision.modes import CPU, for_step
from nnprec.precision.rules import Accumulate
from nnprec.precision.scope import keys_by_node
from nnprec.precision.sums import format_of_operand
from nnprec.precision.table import Table

# With movements, what dense, convolution, ReLU and max-pooling layers and their sums are made of.
_AS_IN_HLS4ML = frozenset({"input", "noise", "cast", "dot", "add", "max", "maximum"})


def caveats(tables: Iterable[Table]) -> list[str]:
    kinds = idle_keys, _unlike_hls4ml, _narrow_kernels, matrix_units, _cached
    lines = (line for table in tables for kind in kinds for line in kind(table))
    return [*dict.fromkeys(lines)]


def idle_keys(table: Table) -> Iterator[str]:
    wraps = any(rule.rounding.wrap for rule in table.rules.values())
    if not wraps and any(keys.wrap for keys in table.layers):
        yield f"overflow=wrap does nothing in {table.precision.dtype}: only fixed point wraps."


def _cached(table: Table) -> Iterator[str]:
    """An engine may spare a prompt, whose keys and values it still has at hand."""
    layers = {cast.owner for cast in caches(table.graph)}
    if count := sum(bool(table.layers[layer].cache) for layer in layers):
        yield (
            f"`kv_cache` applies in {counted(count, 'attention layer')}, where every token reads "
            "the cache, as in decoding."
        )


def _unlike_hls4ml(table: Table) -> Iterator[str]:
    layers = table.graph.layers
    unlike = [
        layers[node.layer].name
        for node in table.graph.nodes
        if node.layer
        and table.layers[node.layer].hls
        and not (node.constant or node.kind == Kind.MOVEMENT or node.op in _AS_IN_HLS4ML)
        and not table_of(layers[node.layer], True)
    ]
    if unlike:
        yield (
            f"hls4ml's own arithmetic is not modelled in {listed([*dict.fromkeys(unlike)], 4)}: "
            "the true function is taken there, so hls4ml may lose more."
        )


def _narrow_kernels(table: Table) -> Iterator[str]:
    """Where PyTorch's own kernels keep fewer digits than the keys say."""
    found: dict[str, dict[str, None]] = {}
    for index, rule in table.rules.items():
        node, format = table.graph.nodes[index], rule.rounding.format
        keys, layer = table.layers[node.layer], table.graph.layers[node.layer]
        own, device = for_step(keys, node), "a CPU" if keys.device == CPU else "a GPU"
        if keys.kernel.products and node.op == "dot":
            fact = f"On the {keys.device}, PyTorch by default multiplies in {keys.weights.name}"
        elif own.accumulate.bits < keys.accumulate.bits:
            fact = f"On {device}, PyTorch keeps the running sum in {format.name}"
        elif own.compute.bits < keys.compute.bits and node.role == Role.CONSTANT:
            fact = f"On {device}, PyTorch rounds the numbers to {format.name}"
        elif own.compute.bits < keys.compute.bits and node.primitive.elementwise:
            fact = f"On {device}, PyTorch rounds every step to {format.name}"
        else:
            continue
        found.setdefault(fact, {})[layer.name] = None
    for fact, layers in found.items():
        yield f"{fact}, in {listed([*layers], 3)}."


def matrix_units(table: Table) -> Iterator[str]:
    if not any(device_of(keys.device) for keys in table.layers):
        return
    for node, keys in zip(table.graph.nodes, keys_by_node(table.graph, table.layers), strict=True):
        if node.op == "dot" and node.index in table.rules and (device := device_of(keys.device)):
            yield _how_added(table, node, keys, device)


def _how_added(table: Table, dot: Node, keys: Resolved, device: Device) -> str:
    rule = table.rules[dot.index]
    formats = [format_of_operand(table.graph, index, keys) for index in dot.args[:2]]
    products = f"Products in {' and '.join(sorted({x.name for x in formats}))}"
    if not isinstance(rule, Accumulate) or not (unit := rule.accumulator.unit):
        return (
            f"{products} are added in the ordinary way, as with no device: nnprec's "
            f"{device.name} matrix unit does not take them{_obstacle(formats, keys, device)}."
        )
    order, row = rule.accumulator.order, device.row_for(*(x.format for x in rule.operands))
    moved = f"moved into an ordinary float32 one every {order.run:,} terms"
    text = (
        f"{products} are added as the {device.name}'s matrix unit adds them"
        f"{'' if keys.ordered else ', in place of the usual order'}: {unit.terms} terms at a time, "
        f"each cut to {unit.fraction_bits} fraction bits, into a sum that is "
        f"{'never promoted' if order.name == 'sequential' else moved}."
    )
    if row and row.recorded == "no":
        text += " No results from a real GPU confirm this unit."
    return text


def _obstacle(formats: Sequence[Format | ScaledFormat], keys: Resolved, device: Device) -> str:
    """What keeps products from a matrix unit, unless it is their formats themselves."""
    elements = [x if isinstance(x, Format) else x.element for x in formats]
    if not device.row_for(*elements):
        return ""
    if keys.dot_order.tree:
        return " with order=pairwise"
    if not keys.fma:
        return " with fma=false"
    if keys.accumulate != FLOAT32:
        return f" with accumulate={keys.accumulate.name}"
    return " with their scales" if elements != formats else ""
