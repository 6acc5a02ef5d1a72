"""Holds the reference's magnitudes against each format's limits. This needs no simulation."""

from collections.abc import Mapping

from nnprec.analysis.findings.hazards import Hazard, is_stored_constant
from nnprec.analysis.results import Code
from nnprec.analysis.subject import Subject
from nnprec.engine.table import Quantize, Table, origin
from nnprec.graph.nodes import Node
from nnprec.numerics.float64 import lift
from nnprec.numerics.norms import peak

HEADROOM = 4  # inputs only this many times larger should not overflow


def peak_at(subject: Subject, peaks: Mapping[int, float], node: Node) -> float:
    if node.index in peaks:
        return peaks[node.index]
    source = origin(subject.graph, node.index)
    while source.op == "cast":
        source = origin(subject.graph, source.args[0])
    return peak(lift(source.attrs["value"])) if source.op == "constant" else 0.0


def range_hazards(subject: Subject, table: Table, peaks: Mapping[int, float]) -> list[Hazard]:
    """In order. A value that is out of range only because its operand was gets none."""
    hazards: list[Hazard] = []
    spilled: set[int] = set()
    crowded: set[int] = set()
    for node in subject.program.nodes:
        rule = table.rules.get(node.index)
        inherited = not spilled.isdisjoint(node.args)
        if rule is None or isinstance(rule, Quantize):
            spilled.update([node.index] if inherited else [])
            crowded.update([] if crowded.isdisjoint(node.args) else [node.index])
            continue
        format, size = rule.rounding.format, peak_at(subject, peaks, node)
        stored = is_stored_constant(node)
        code: Code
        if size > format.largest * (1 + 2.0 ** -(format.precision + 1)):
            spilled.add(node.index)
            clamps = rule.rounding.saturates or rule.rounding.mode == "toward_zero"
            code = "saturation" if clamps else "overflow"
            code = "constant_out_of_range" if stored else code
            hazards += [] if inherited else [Hazard(code, node, size, too_large=True)]
        elif size * HEADROOM > format.largest and not rule.rounding.saturates:
            crowded.add(node.index)
            exempt = node.constant or node.index in subject.maskable
            if not exempt and not inherited and crowded.isdisjoint(node.args):
                hazards.append(Hazard("low_headroom", node, size))
        elif 0 < size < format.smallest / 2:
            hazards.append(Hazard("constant_out_of_range" if stored else "underflow", node, size))
    return hazards


def layers_out_of_range(subject: Subject, table: Table, peaks: Mapping[int, float]) -> list[int]:
    """Those that store or read a value too large for their format, masks aside."""
    found = {
        node.layer
        for node in subject.program.live
        if node.op == "cast"
        and node.index not in subject.maskable
        and peaks[node.index] > table.layers[node.layer].storage.largest
    }
    return sorted(found)
