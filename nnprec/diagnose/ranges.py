"""Holds the reference's magnitudes against each format's limits. This needs no simulation."""

from collections.abc import Mapping

from nnprec.diagnose.fixed_formats import fixed_format, is_bounded
from nnprec.diagnose.hazards import Hazard, is_stored_constant
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Node, Role
from nnprec.measure.measurement import Measurement, measure
from nnprec.numerics.formats import Format
from nnprec.numerics.rules import Rounding
from nnprec.precision.rules import Quantize, Round
from nnprec.precision.table import Table
from nnprec.reference.model import ReferenceModel
from nnprec.results import Code

HEADROOM = 4  # inputs only this many times larger should not overflow
FIXED_HEADROOM = 2  # one spare bit: in fixed point, each costs a fraction bit


def peak_at(reference: ReferenceModel, peaks: Mapping[int, float], node: Node) -> float:
    if node.index in peaks:
        return peaks[node.index]
    source = origin(reference.graph, node.index)
    while source.op == "cast":
        source = origin(reference.graph, source.args[0])
    return reference.pilot.constant_peak(source.index) if source.op == "constant" else 0.0


def largest_stored(reference: ReferenceModel) -> float:
    """Of the inputs, parameters and layers' results, masks aside. It takes a pass."""
    found = measure(reference, [], "Finding ranges")
    casts = (node for node in reference.program.nodes if node.role not in (None, Role.CONSTANT))
    sizes = (peak_at(reference, found.peaks, x) for x in casts if x.index not in found.masked)
    return max(sizes, default=0.0)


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
        if node.role == Role.CODES and rule.rounding.format.fixed:  # which are clipped to fit
            continue
        size = peak_at(reference, found.peaks, node)
        hazard = _hazard(node, rule.rounding, size, node.index in found.masked)
        if format := fixed_format(table, node):
            if format.largest + format.smallest >= 1 and is_bounded(table.graph, node):
                continue
            steady = node.constant or node.index in found.masked or is_stored_constant(node)
            roomy = (format.largest + format.smallest) / FIXED_HEADROOM
            if not (hazard or steady) and size > roomy:
                hazard = Hazard("low_headroom", node, size)
        if size * HEADROOM > before > 0:
            fullness[node.index] = before
        if hazard is None or (hazard.code == "low_headroom" and before and not format):
            continue
        if hazard.too_large and before > rule.rounding.format.largest:
            continue
        hazards.append(hazard)
        if hazard.too_large or hazard.code == "low_headroom":
            fullness[node.index] = size
    return hazards


def is_past(format: Format, size: float) -> bool:
    return size > format.largest * (1 + 2.0 ** -(format.precision + 1))


def _hazard(node: Node, rounding: Rounding, size: float, masked: bool) -> Hazard | None:
    format, stored = rounding.format, is_stored_constant(node)
    if is_past(format, size):
        clamps = rounding.saturates or rounding.mode == "toward_zero"
        code: Code = "constant_out_of_range" if stored else "saturation" if clamps else "overflow"
        code = "wraparound" if rounding.wrap and not stored else code
        return Hazard(code, node, size, too_large=True)
    exempt = rounding.saturates or format.fixed or node.constant or masked
    if size * HEADROOM > format.largest and not exempt:
        return Hazard("low_headroom", node, size)
    if 0 < size < format.smallest / 2:
        return Hazard("constant_out_of_range" if stored else "underflow", node, size)
    return None
