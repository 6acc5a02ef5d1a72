"""Holds the reference's magnitudes against each format's limits. This needs no simulation."""

from collections.abc import Mapping

from nnprec.diagnose.hazards import Hazard, is_stored_constant
from nnprec.graph.nodes import Node
from nnprec.measure.measurement import Measurement
from nnprec.numerics.rules import Rounding
from nnprec.precision.table import Quantize, Round, Table, origin
from nnprec.reference.model import ReferenceModel
from nnprec.results import Code

HEADROOM = 4  # inputs only this many times larger should not overflow


def peak_at(reference: ReferenceModel, peaks: Mapping[int, float], node: Node) -> float:
    if node.index in peaks:
        return peaks[node.index]
    source = origin(reference.graph, node.index)
    while source.op == "cast":
        source = origin(reference.graph, source.args[0])
    return reference.constant_peak(source.index) if source.op == "constant" else 0.0


def range_hazards(reference: ReferenceModel, table: Table, found: Measurement) -> list[Hazard]:
    """In order. A value that is too large only because its operand already was gets none."""
    hazards: list[Hazard] = []
    fullness: dict[int, float] = {}  # a large value's size, at the step that reported it
    for node in reference.program.nodes:
        rule = table.rules.get(node.index)
        before = max((fullness.get(arg, 0.0) for arg in node.args), default=0.0)
        if rule is None or isinstance(rule, Quantize) or (isinstance(rule, Round) and rule.extreme):
            fullness[node.index] = max(before, getattr(rule, "extreme", 0.0))
            continue
        size = peak_at(reference, found.peaks, node)
        hazard = _hazard(node, rule.rounding, size, node.index in found.masked)
        if size * HEADROOM > before > 0:
            fullness[node.index] = before
        if hazard is None or (hazard.code == "low_headroom" and before):
            continue
        if hazard.too_large and before > rule.rounding.format.largest:
            continue
        hazards.append(hazard)
        if hazard.too_large or hazard.code == "low_headroom":
            fullness[node.index] = size
    return hazards


def _hazard(node: Node, rounding: Rounding, size: float, masked: bool) -> Hazard | None:
    format, stored = rounding.format, is_stored_constant(node)
    if size > format.largest * (1 + 2.0 ** -(format.precision + 1)):
        clamps = rounding.saturates or rounding.mode == "toward_zero"
        code: Code = "constant_out_of_range" if stored else "saturation" if clamps else "overflow"
        return Hazard(code, node, size, too_large=True)
    if size * HEADROOM > format.largest and not (rounding.saturates or node.constant or masked):
        return Hazard("low_headroom", node, size)
    if 0 < size < format.smallest / 2:
        return Hazard("constant_out_of_range" if stored else "underflow", node, size)
    return None
