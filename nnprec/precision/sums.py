"""The accumulator in which a sum or a dot product is added up."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, FLOAT64, INT32
from nnprec.numerics.rules import Accumulator, Rounding, parse_order
from nnprec.precision.fixed import flattened_channels
from nnprec.precision.grids import Grid, fits
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import Accumulate, Quantize, Rule
from nnprec.precision.units import is_unmoved, unit_rule

_IN_SEQUENCE = parse_order("sequential")


def accumulation_rule(
    node: Node, keys: Resolved, operands: list[Grid], graph: Graph, rules: Mapping[int, Rule]
) -> Rule:
    rounding = keys.computing(keys.accumulate)
    native = rounding in (Rounding(FLOAT32), Rounding(FLOAT64)) and all(
        fits(grid, rounding.format) for grid in operands
    )
    if node.op == "sum":
        return Accumulate(Accumulator(rounding, keys.sum_order), native)
    if node.op == "cumsum":
        order = keys.sum_order if keys.ordered else _IN_SEQUENCE
        return Accumulate(Accumulator(rounding, order), native)
    rule = unit_rule(node, keys, graph, rules) or _dot_rule(node, keys, native, graph, rules)
    if keys.kernel.bias_apart and len(node.args) == 3 and keys.storage.bits < FLOAT32.bits:
        # It keeps storage's digits. The range is left to the layer's result, which is diagnosed.
        stored = Rounding(replace(FLOAT32, precision=keys.storage.precision))
        return replace(rule, before_bias=stored)
    return rule


def _dot_rule(
    node: Node, keys: Resolved, native: bool, graph: Graph, rules: Mapping[int, Rule]
) -> Accumulate:
    rounding = keys.computing(keys.accumulate)
    if keys.dot_accumulate == INT32:
        left = _shared_scale(graph, rules, node.args[0], -1)
        right = _shared_scale(graph, rules, node.args[1], -2)
        if left is not None and right is not None:
            return Accumulate(Accumulator(Rounding(FLOAT64), keys.dot_order), True, (left, right))
    native = native and keys.fma and not keys.dot_order.tree
    accumulator = Accumulator(rounding, keys.dot_order, keys.fma, keys.bias_first)
    channels = flattened_channels(graph, node) if keys.hls else 1
    return Accumulate(accumulator, native, channels=channels)


def _shared_scale(
    graph: Graph, rules: Mapping[int, Rule], operand: int, summed_axis: int
) -> Array | float | None:
    """The operand's scale, if all the terms of each sum share it, so that it can wait till last."""
    node, cast = graph.nodes[operand], origin(graph, operand)
    rule = rules.get(cast.index)
    if not isinstance(rule, Quantize) or rule.scale is None:
        return None
    unmoved = is_unmoved(graph, node, cast, summed_axis)
    return rule.scale if unmoved or np.ndim(rule.scale) == 0 else None
