"""Changes to a network or its data that no setting can try, and that are marked as not tried."""

from nnprec.diagnose.hazards import Hazard
from nnprec.graph.nodes import Trait
from nnprec.precision.rules import LookUp, Quantize
from nnprec.precision.table import Table

SCALE_ADVICE = (
    "Leave that node out of the quantisation (nodes_to_exclude), or give values of different "
    "sizes, such as boxes and scores, tensors and scales of their own."
)


def untried_advice(table: Table, hazard: Hazard) -> str:
    change = _change(table, hazard)
    return f"Not tried: {change}." if change else ""


def _change(table: Table, hazard: Hazard) -> str:
    node = hazard.node
    match hazard.code:
        case "saturation" if hazard.pole:
            return "a clamp just inside the limit, or a formula that starts from the logits"
        case "invalid" if hazard.size:
            return "a large finite mask, or a position of each row left unmasked"
        case "invalid":
            return "an epsilon or a clamp that keeps the operand in its domain"
        case "cancellation" if Trait.ONE_PASS in node.traits:
            return "the two-pass variance (variant: two_pass)"
        case _ if isinstance(table.rules.get(node.index), LookUp):
            return f"{'a larger `range`' if hazard.too_large else 'more `entries`'} for the table"
        case "saturation" if isinstance(table.rules.get(node.index), Quantize):
            return "scales from samples that cover these values (--calibration FILE)"
        case "overflow" | "underflow" if node.op != "cast":
            naive = any(Trait.NAIVE in n.traits for n in table.graph.nodes if n.layer == node.layer)
            return "the stable form (variant: stable)" * naive
    return ""
