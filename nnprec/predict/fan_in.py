"""The rule of thumb: each dense layer multiplies the input's noise variance by its fan-in."""

import math
import sys

from nnprec.engine.program import Program
from nnprec.results import FanInRule

_DENSE_TYPES = frozenset({"dense", "Gemm", "MatMul"})


def fan_in_rule(program: Program) -> FanInRule | None:
    graph = program.graph
    fan_ins = [
        max(program.fan_in(node), 1)
        for node in program.live
        if node.op == "dot"
        and graph.layers[node.layer].type in _DENSE_TYPES
        and graph.nodes[node.args[0]].constant != graph.nodes[node.args[1]].constant
    ]
    if not fan_ins:
        return None
    gain = math.prod(fan_ins)
    return FanInRule(
        variance_gain=float(gain) if gain < sys.float_info.max else None,
        lost_digits=math.log10(gain),
    )
