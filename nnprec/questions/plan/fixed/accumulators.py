"""The width at which each layer's sums are exact and cannot overflow."""

import math

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import Format
from nnprec.numerics.rounding import round_array
from nnprec.precision.rules import Round
from nnprec.precision.table import Table
from nnprec.questions.plan.fixed.structure import sources_of
from nnprec.questions.plan.results import AccumulatorWidth
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel


def accumulators(reference: ReferenceModel, table: Table) -> dict[int, AccumulatorWidth]:
    """For the layers that are one product of what they read with weights, and perhaps a bias."""
    graph, sources = reference.graph, sources_of(reference.graph)
    found = {}
    for number, layer in enumerate(graph.layers):
        steps = [node for node in reference.program.nodes if node.layer == number]
        dots = [node for node in steps if node.op == "dot"]
        step = min((table.steps.get(index, 0.0) for index in layer.results), default=0.0)
        if len(dots) != 1 or not step:
            continue
        axes = [axis for axis in (0, 1) if graph.nodes[dots[0].args[axis]].constant]
        if len(axes) != 1:
            continue
        operands = table.layers[number].operands
        own = [operands] if isinstance(operands, Format) and operands.fixed else []
        read = own or [table.layers[source].storage for source in sources[number]]
        weights = _rounded(table, dots[0].args[axes[0]])
        biases = [
            _rounded(table, x.index) for x in steps if x.role == Role.PARAMETER and x.constant
        ]
        # |sum| <= max |x| sum |w| + |bias|, and so is every partial sum.
        reach = max(max(x.largest, -x.lowest) for x in read) * abs(weights).sum(-1 - axes[0]).max()
        reach += sum(abs(bias).max() for bias in biases)
        found[number] = AccumulatorWidth(
            bits=int(reach / step).bit_length() + 1, fraction_bits=round(-math.log2(step))
        )
    return found


def _rounded(table: Table, constant: int) -> Array:
    def step(node: Node, args: list[Array]) -> Array:
        value, rule = FLOAT64.step(node, args), table.rules.get(node.index)
        return round_array(value, rule.rounding) if isinstance(rule, Round) else value

    return np.real(evaluate(table.graph.ancestors([constant]), step, {}, {constant})[constant])
