"""Refuses formats that C's integers cannot repeat, before any step is translated."""

from nnprec.errors import UserError
from nnprec.graph.nodes import Graph, Node
from nnprec.precision.rules import LookUp, Quantize, Shifted
from nnprec.precision.table import Table


def refusal(cause: str, hint: str | None = None) -> UserError:
    return UserError(cause, place="cannot write C", hint=hint)


def layer_name(graph: Graph, number: int) -> str:
    layer = graph.layers[number]
    return f"'{layer.name}' ({layer.type})" if number else "the input"


def require_fixed_point(table: Table, node: Node) -> None:
    rule, name = table.rules.get(node.index), layer_name(table.graph, node.layer)
    if node.op == "input" and node.integer:
        raise refusal("an input holds indices, and not quantities")
    if rule is None:
        return
    if isinstance(rule, Quantize) and not isinstance(rule, LookUp | Shifted):
        cause = f"{name} has scales ({rule.format.name}), and is not in plain fixed point"
        raise refusal(cause, "`plan --dtype fixed` finds formats")
    if isinstance(rule, Shifted) and not rule.cancel:
        cause = "the layers that read an input with `shifts` need fixed point, and no `operands`"
        raise refusal(cause)
    if node.constant:  # however it was rounded, it is known
        return
    if not rule.rounding.format.fixed:
        cause = f"{name} is in {rule.rounding.format.name}, and not in fixed point"
        raise refusal(cause, "`plan --dtype fixed` finds formats")
    if rule.rounding.mode == "stochastic":
        raise refusal(f"{name} rounds stochastically, which no C can repeat bit for bit")
