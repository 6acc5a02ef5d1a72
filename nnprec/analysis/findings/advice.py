"""Changes to a network or its data that no setting can try, and that are marked as not tried."""

from nnprec.analysis.findings.hazards import Hazard
from nnprec.engine.table import Quantize, Table

_SOFTMAXES = frozenset({"softmax", "log_softmax", "logsumexp", "softplus"})


def untried_advice(table: Table, hazard: Hazard) -> str:
    change = _change(table, hazard)
    return f"Not tried: {change}." if change else ""


def _change(table: Table, hazard: Hazard) -> str:
    node, layer = hazard.node, table.graph.layers[hazard.node.layer]
    match hazard.code:
        case "invalid" if hazard.size:
            return "a large finite mask, or a position of each row left unmasked"
        case "invalid":
            return "an epsilon or a clamp that keeps the operand in its domain"
        case "cancellation" if layer.type == "layer_norm" and node.shape[-1] == 1:
            return "the two-pass variance (variant: two_pass)"
        case "saturation" if isinstance(table.rules.get(node.index), Quantize):
            return "scales from samples that cover these values (--calibration FILE)"
        case "overflow" | "underflow" if layer.type in _SOFTMAXES and node.op != "cast":
            steps = {n.op for n in table.graph.nodes if n.layer == node.layer}
            return "the stable form (variant: stable)" * steps.isdisjoint(("max", "log1p"))
    return ""
