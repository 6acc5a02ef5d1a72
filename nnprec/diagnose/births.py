"""Traces an infinity or a NaN to the step that made it.

Experiments cannot take away float64's own limits, nor a fault that the reference shares.
"""

from collections.abc import Mapping

import numpy as np

from nnprec.diagnose.hazards import Hazard
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.reference.model import ReferenceModel
from nnprec.reference.rescue import underflowed


def birth_of_nonfinite(
    subject: ReferenceModel,
    values: Mapping[int, Array],
    reference: Mapping[int, Array],
    masked: set[int],
) -> Hazard | None:
    def broken(index: int) -> bool:
        value, truth = values[index].real, reference[index].real
        mask = (value == -np.inf) & ((truth == -np.inf) | (index in masked))
        return bool((~np.isfinite(value) & ~mask).any())

    graph = subject.graph
    ends = [index for index in subject.output_nodes if broken(index)]
    ends = ends or [node.index for node in subject.program.live if broken(node.index)]
    if not ends:
        return None
    node = graph.nodes[ends[0]]
    while inherited := [arg for arg in node.args if arg in values and broken(arg)]:
        node = graph.nodes[inherited[0]]

    args = [values[arg].real for arg in node.args if arg in values]
    right = np.isfinite(reference[node.index]).all()
    at_zero = node.op in ("div", "log") and (args[-1] == 0).any()
    if at_zero and right and (vanished := _first_to_vanish(subject, node, values)):
        return Hazard("underflow", vanished, 0.0)
    if at_zero or np.isnan(values[node.index]).any():
        whole_row = node.op == "sub" and (args[-1] == -np.inf).any()
        return Hazard("invalid", node, -np.inf if whole_row else 0.0)
    return Hazard("overflow", node, float(np.abs(reference[node.index].real).max()), too_large=True)


def _first_to_vanish(
    subject: ReferenceModel, birth: Node, values: Mapping[int, Array]
) -> Node | None:
    for node in subject.graph.ancestors(birth.args[-1:]):
        if node.index in values and not node.constant and node.args:
            args = [values[arg].real for arg in node.args]
            if underflowed(node, values[node.index], args).any():
                return node
    return None
