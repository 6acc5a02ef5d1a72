"""The width at which each layer's sums are exact and cannot overflow."""

import math
from collections import defaultdict

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, Format
from nnprec.numerics.rounding import round_array
from nnprec.precision.rules import Round
from nnprec.precision.table import Table
from nnprec.questions.plan.fixed.structure import separate_biases, sources_of, stored_in
from nnprec.questions.plan.results import AccumulatorWidth
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel


def accumulators(reference: ReferenceModel, table: Table) -> dict[int, AccumulatorWidth]:
    """For the layers that are one product of what they read with weights, and perhaps a bias."""
    graph, sources = reference.graph, sources_of(reference.graph)
    # A bias that is added in a layer of its own shares the accumulator if nothing is rounded first.
    product_of = {
        bias: chain[0]
        for bias, chain in separate_biases(graph).items()
        if all(table.layers[layer].storage == EXACT for layer in chain)
    }
    steps, parameters = defaultdict(list), stored_in(graph, Role.PARAMETER)
    for node in reference.program.nodes:
        steps[node.layer].append(node)
    found = {}
    for number, layer in enumerate(graph.layers):
        product = product_of.get(number, number)
        dots = [node for node in steps[product] if node.op == "dot"]
        step = min((table.steps.get(index, 0.0) for index in layer.results), default=0.0)
        if len(dots) != 1 or not 0 < step < math.inf:
            continue
        axes = [axis for axis in (0, 1) if graph.nodes[dots[0].args[axis]].constant]
        if len(axes) != 1:
            continue
        operands = table.layers[product].operands
        own = [operands] if isinstance(operands, Format) and operands.fixed else []
        read = own or [table.layers[source].storage for source in sources[product]]
        if not read or not all(format.fixed for format in read):
            continue
        weights = _rounded(table, dots[0].args[axes[0]])
        biases = [_rounded(table, node.index) for node in parameters[number] if node.constant]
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
