"""The words for a hazard, and for the step at which it happened."""

import math

from nnprec.diagnose.fixed_formats import fixed_format, spelt
from nnprec.diagnose.hazards import Hazard, format_at, is_stored_constant
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.formats import Format
from nnprec.precision.fixed import table_of
from nnprec.precision.rules import LookUp, Quantize
from nnprec.precision.table import Table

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
    Role.INPUT: "the input",
    Role.READ: "a value that it reads",
    Role.OPERANDS: "an operand",
    Role.RESULT: "the result",
}


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def capitalised(words: str) -> str:
    return words[0].upper() + words[1:]


def largest_value(format: Format) -> str:
    return f"{format.name}'s largest value, {number(format.largest)}"


def smallest_value(format: Format) -> str:
    return f"{format.name}'s smallest value, {number(format.smallest)}"


def step_name(graph: Graph, node: Node) -> str:
    if is_stored_constant(node):
        name = origin(graph, node.args[0]).attrs.get("name")
        return f"the constant {name}" if name else "a constant"
    if node.role == Role.RESULT and _is_square(origin(graph, node.args[0])):
        return "the square"
    if _is_square(node):
        return "the square"
    kind = graph.layers[node.layer].type
    if node.op == kind.lower() and node.op not in _STEPS:
        return node.op
    # Any other function is how we compute the layer, and nothing that the user wrote.
    inner = "the exponential" if node.op == "exp" else f"a step inside {kind}"
    return _STEPS.get(node.role or node.op, inner)


def table_name(table: Table, node: Node) -> str:
    lookup = table_of(table.graph.layers[node.layer], hls=True)
    assert lookup
    ends = f"from {number(lookup.low)} to {number(lookup.high)}"
    return f"the table of {lookup.entries:,} entries {ends}"


def scale_name(graph: Graph, codes: Node) -> str:
    if "scale" not in codes.attrs:
        return f"the scale that {graph.layers[codes.layer].name} takes from its values"
    name, value = codes.attrs["scale"]
    return f"the scale '{name}' ({number(value)} a step)"


def _is_square(node: Node) -> bool:
    return node.op == "mul" and node.args[0] == node.args[1]


def evidence(table: Table, hazard: Hazard) -> str:
    """A sentence, without its full stop. A function's name, such as sin, keeps its small letter."""
    words = _evidence(table, hazard)
    names = hazard.node.op, table.graph.layers[hazard.node.layer].name
    return words if words.split()[0] in names else capitalised(words)


def _evidence(table: Table, hazard: Hazard) -> str:
    step, format = step_name(table.graph, hazard.node), format_at(table, hazard.node)
    size = number(hazard.size)
    if hazard.code == "cancellation":
        return f"{step} cancels: its terms are {size} times its value, and their errors remain"
    if hazard.code == "amplification":
        return f"{step} magnifies its operand's relative error {size} times"
    if hazard.code == "decision_flip":
        layer = table.graph.layers[hazard.node.layer]
        return f"{step} in {layer.name} ({layer.type}) comes out differently from the reference's"
    if hazard.is_stall:
        return (
            f"a running total stops changing in {format.name}: {hazard.size:.0%} of its updates, "
            "in this step and those that follow, are so small that they round away"
        )
    if hazard.pole and hazard.code == "saturation":
        name = table.graph.layers[hazard.node.layer].name
        end = table.graph.layers[hazard.pole.layer].name
        where = "a later step of its own" if end == name else end
        storage = table.layers[hazard.node.layer].storage.name
        return f"{name} rounds to exactly {size} in {storage}, onto a pole of {where}"
    if hazard.code == "stagnation":
        return (
            f"{step} stops growing in {format.name}: terms too small to change it "
            f"make up {hazard.size:.0%} of the true total"
        )
    if hazard.code == "invalid" and hazard.size == -math.inf:
        return "every value of a row is masked by minus infinity, which leaves only NaN"
    if hazard.code == "invalid":
        return f"{step} makes a NaN or an infinity from finite values"
    rule = table.rules.get(hazard.node.index)
    if hazard.node.role == Role.CODES and not hazard.too_large:
        return f"values round to zero beside {scale_name(table.graph, hazard.node)}"
    if isinstance(rule, LookUp):
        fault = f"narrow: its input reaches {size} in size"
        fault = fault if hazard.too_large else f"coarse: inputs up to {size} get the entry for 0"
        return f"{table_name(table, hazard.node)} is too {fault}"
    if hazard.too_large and fixed_format(table, hazard.node):
        name = spelt(table, hazard.node.layer, format, "storage")
        fate = "wraps around" if rule and rule.rounding.wrap else "is clamped"
        if hazard.negative:
            return f"{step} falls to -{size} in {name}, which has no sign, and {fate}"
        span = f"{name}'s range, {number(format.lowest)} to {number(format.largest)}"
        if hazard.size <= format.largest:
            return f"{step} leaves {span}, on the way, and {fate}"
        return f"{step} reaches {size} in size, past {span}, and {fate}"
    if hazard.too_large and isinstance(rule, Quantize):
        return f"{step} reaches {size}, past what {rule.format.name}'s scale was calibrated for"
    if hazard.too_large:
        reach = f"reaches {size}" if format.largest < hazard.size < math.inf else "goes"
        clamped = ", and is clamped" * (hazard.code == "saturation")
        return f"{step} {reach}{',' * (reach != 'goes')} past {largest_value(format)}{clamped}"
    if isinstance(rule, Quantize):
        return f"values of {step} up to {size} round to zero beside {rule.format.name}'s scale"
    falls = f"falls to {size}" if hazard.size else "vanishes"
    if hazard.pole:
        root = table.graph.layers[hazard.pole.layer].name
        return f"{step} {falls} and rounds to 0, where the slope of {root} is infinite"
    if hazard.size < format.smallest:
        return f"{step} {falls}, below {smallest_value(format)}"
    normal = number(format.smallest_normal)
    return f"{step} {falls}, below {format.name}'s smallest normal value, {normal}"
