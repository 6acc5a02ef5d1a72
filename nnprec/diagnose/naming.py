"""How findings name a graph's steps, tables and scales, and spell numbers."""

from nnprec.diagnose.ranges import is_stored_constant
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Layer, Lookup, Node, Role, Trait
from nnprec.numerics.formats import Format
from nnprec.precision.fixed import table_of
from nnprec.precision.table import Table


def percent(share: float) -> str:
    return "over 99%" if 0.99 < share < 1 else "under 1%" if share < 0.01 else f"{share:.0%}"


_STEPS = {
    "add": "a sum",
    "sub": "a difference",
    "mul": "a product",
    "div": "a quotient",
    "per": "the mean",
    "pow": "a power",
    "sqrt": "the square root",
    "sum": "the running sum",
    "cumsum": "the running total",
    "dot": "the dot product's sum",
    "less": "a comparison",
    "equal": "a choice",
    "floor": "a rounding down",
    "rint": "a rounding to a whole number",
    Role.CODES: "a quantised value",
    Role.CACHE: "a value in the cache",
    Role.INPUT: "the input",
    Role.READ: "a value that it reads",
    Role.OPERANDS: "an operand",
    Role.RESULT: "the result",
}


def subject(graph: Graph, node: Node) -> str:
    """A step's name at the start of a sentence. A function, such as sin, keeps its small letter."""
    name = step_name(graph, node)
    return name if _is_named_function(graph, node) else capitalised(name)


def step_name(graph: Graph, node: Node) -> str:
    """It names only a step that the user wrote, or that the layer's definition has."""
    if is_stored_constant(node):
        name = origin(graph, node.args[0]).attrs.get("name")
        return f"the constant {name}" if name else "a constant"
    if _is_named_function(graph, node):
        return node.op
    inner = f"a step inside {graph.layers[node.layer].type}"
    if not (node.role or node.primitive.decides) and is_our_formula(graph, node.layer):
        return inner
    made = origin(graph, node.args[0]) if node.role == Role.RESULT else node
    if made.op == "mul" and made.args[0] == made.args[1]:
        return "the square"
    if node.role in (Role.RESULT, Role.READ, Role.OPERANDS) and graph.is_step:
        layer = graph.layers[node.layer]
        if layer.type == "to":
            return f"{'a gradient' if layer.backward else 'a value'} that is cast"
        return f"{'the result' if node.role == Role.RESULT else 'an operand'} of {layer.type}"
    if node.op == "exp":
        return "the exponential"
    return _STEPS.get(node.role or node.op, inner)


def operation(layer: Layer) -> str:
    return "a cast" if layer.type == "to" else layer.type


def _is_named_function(graph: Graph, node: Node) -> bool:
    """The layer is this one function, such as sin, for which there is no better name."""
    return node.op not in _STEPS and node.op == graph.layers[node.layer].type.lower()


def is_our_formula(graph: Graph, layer: int) -> bool:
    """Whether a layer is one function of its operands, such as acos, that we build from others.

    A layer with sums or weights has steps that its users know, and so has a naive variant.
    """
    nodes = [node for node in graph.nodes if node.layer == layer]
    if any(x.primitive.accumulates or x.role == Role.PARAMETER for x in nodes):
        return False
    steps = {x.op for x in nodes if x.args and not (x.constant or x.primitive.exact)}
    return len(steps) > 1 and not is_naive(graph, layer)


def is_naive(graph: Graph, layer: int) -> bool:
    return any(Trait.NAIVE in node.traits for node in graph.nodes if node.layer == layer)


def lookup_of(table: Table, node: Node) -> Lookup:
    lookup = table_of(table.graph.layers[node.layer], hls=True)
    assert lookup
    return lookup


def table_name(table: Table, node: Node) -> str:
    lookup = lookup_of(table, node)
    ends = f"from {number(lookup.low)} to {number(lookup.high)}"
    return f"The table of {lookup.entries:,} entries {ends}"


def scale_name(graph: Graph, codes: Node) -> str:
    if "scale" not in codes.attrs:
        return f"the scale that {graph.layers[codes.layer].name} takes from its values"
    name, value = codes.attrs["scale"]
    return f"the scale '{name}' ({number(value)} a step)"


def largest_value(format: Format) -> str:
    return f"{format.name}'s largest value, {number(format.largest)}"


def smallest_value(format: Format) -> str:
    return f"{format.name}'s smallest value, {number(format.smallest)}"


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def capitalised(words: str) -> str:
    return words[0].upper() + words[1:]
