"""The rule of thumb: each dense layer multiplies the input's noise variance by its fan-in."""

import math
import sys

from nnprec.engine.program import Program
from nnprec.results import FanInRule


def fan_in_rule(program: Program) -> FanInRule | None:
    """It speaks only of a chain of dense layers, with no branch around any of them."""
    nodes, products = program.graph.nodes, []
    depths: dict[int, int] = {}  # the products before each value that varies
    for node in (node for node in program.live if not node.constant):
        before = {depths[arg] for arg in node.args if not nodes[arg].constant}
        weighted = sum(nodes[arg].constant for arg in node.args[:2]) == 1
        if len(before) > 1 or node.op == "windows" or (node.op == "dot" and not weighted):
            return None
        if node.op in ("mul", "div") and weighted and before == {0}:  # the input has other units
            return None
        depths[node.index] = max(before, default=0) + (node.op == "dot")
        if node.op == "dot":
            products.append(node)
    if not products or len(products) > max(depths.values()):
        return None
    gain = math.prod(max(program.fan_in(node), 1) for node in products)
    return FanInRule(
        variance_gain=float(gain) if gain < sys.float_info.max else None,
        lost_digits=math.log10(gain),
    )
