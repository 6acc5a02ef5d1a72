"""The accumulator in which a sum or a dot product is added up.

On a named device that may be a matrix unit, which takes only some products, and sees their
operands without their scales.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, FLOAT64, INT32, Format
from nnprec.numerics.rules import Accumulator, KernelArithmetic, Order, Rounding, parse_order
from nnprec.numerics.scaled import TENSOR, ScaledFormat
from nnprec.precision.casts import cast_format
from nnprec.precision.devices import Device, UnitRow, device_of
from nnprec.precision.fixed import flattened_channels
from nnprec.precision.keys import Resolved
from nnprec.precision.rules import Accumulate, Quantize, RoundedBy, Rule, UnitOperand, fits

_IN_SEQUENCE = parse_order("sequential")

_GIVEN_IN = "given_in"
_FP8_ORDER = parse_order("blocked:128")  # as cuBLAS and DeepGEMM promote


def accumulation_rule(
    node: Node, keys: Resolved, operands: list[RoundedBy], graph: Graph, rules: Mapping[int, Rule]
) -> Rule:
    rounding = keys.computing(keys.accumulate)
    native = rounding in (Rounding(FLOAT32), Rounding(FLOAT64)) and all(
        fits(sources, rounding.format) for sources in operands
    )
    if node.op != "dot":
        order = _IN_SEQUENCE if node.op == "cumsum" and not keys.ordered else keys.sum_order
        return Accumulate(Accumulator(rounding, order), native)
    rule = _unit_rule(node, keys, graph, rules) or _dot_rule(node, keys, native, graph, rules)
    if keys.storage.bits >= FLOAT32.bits or keys.kernel == KernelArithmetic():
        return rule
    # It keeps storage's digits. The range is left to the layer's result, which is diagnosed.
    stored = Rounding(replace(FLOAT32, precision=keys.storage.precision))
    if keys.kernel.bias_apart and len(node.args) == 3:
        return replace(rule, before_bias=stored)
    run = keys.kernel.stored_every
    if 0 < run < graph.nodes[node.args[0]].shape[-1]:
        return replace(rule, stored_every=(run, stored))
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
    unmoved = _is_unmoved(graph, node, cast, summed_axis)
    return rule.scale if unmoved or np.ndim(rule.scale) == 0 else None


def _unit_rule(
    dot: Node, keys: Resolved, graph: Graph, rules: Mapping[int, Rule]
) -> Accumulate | None:
    """None if no device is named, or if its unit cannot do what the keys ask."""
    device = device_of(keys.device)
    if not device or keys.dot_order.tree or not keys.fma:
        return None
    given = [_as_given(graph, index) for index in dot.args[:2]]
    cast = [_as_cast(dot, side, keys, graph, rules) for side in range(2)]
    for left, right in (given, cast):
        if left and right and (rule := _on_device(device, (left, right), keys, graph, dot)):
            return rule
    return None


def format_of_operand(graph: Graph, index: int, keys: Resolved) -> Format | ScaledFormat:
    """Whole numbers, such as a mask, have no cast of their own."""
    cast = origin(graph, index)
    return cast_format(cast, keys) if cast.role in (Role.WEIGHTS, Role.OPERANDS) else keys.operands


def _on_device(
    device: Device, operands: tuple[UnitOperand, ...], keys: Resolved, graph: Graph, dot: Node
) -> Accumulate | None:
    row = device.row_for(*(x.format for x in operands))
    unit = row and device.unit(row, keys.dot_accumulate)
    if not row or not unit or not all(_takes_scales(row, x) for x in operands):
        return None
    order = _promotion(operands, keys)
    scaled = any(x.scaling and not x.scaled_inside for x in operands)
    widened = scaled or order.run < graph.nodes[dot.args[0]].shape[-1]
    rounding = Rounding(FLOAT32 if widened else keys.dot_accumulate)
    accumulator = Accumulator(rounding, order, bias_first=keys.bias_first and not scaled, unit=unit)
    return Accumulate(accumulator, operands=operands)


def _takes_scales(row: UnitRow, operand: UnitOperand) -> bool:
    """A scale cannot change within one of the unit's blocks."""
    return operand.block % row.terms == 0 and (row.block_scales or not operand.scaled_inside)


def _promotion(operands: tuple[UnitOperand, ...], keys: Resolved) -> Order:
    is_fp8 = all(x.format.bits == 8 for x in operands)
    usual = _FP8_ORDER if is_fp8 else _IN_SEQUENCE
    order = keys.dot_order if keys.ordered else usual
    # Scales that the unit does not apply wait for a promotion, so no run may span two of them.
    block = math.gcd(*(x.block for x in operands if not x.scaled_inside))
    if not block:
        return order
    return parse_order(f"blocked:{block if order.run > block else math.gcd(order.run, block)}")


def _as_cast(
    dot: Node, side: int, keys: Resolved, graph: Graph, rules: Mapping[int, Rule]
) -> UnitOperand | None:
    """None if the scales have been moved, so that they change along the summed axis in any way."""
    node, cast = graph.nodes[dot.args[side]], origin(graph, dot.args[side])
    format, rule = format_of_operand(graph, node.index, keys), rules.get(cast.index)
    if isinstance(format, Format):
        return UnitOperand(format)
    if not isinstance(rule, Quantize) or format.zero_point:
        return None
    format = rule.format  # a gradient's may differ from its product's other operands'
    if _is_unmoved(graph, node, cast, summed_axis=-1 - side):
        return UnitOperand(format.element, rule, cast)
    if format.group == TENSOR:
        return UnitOperand(format.element, rule, replace(cast, shape=node.shape))
    return None


def _is_unmoved(graph: Graph, operand: Node, cast: Node, summed_axis: int) -> bool:
    """Whether a product takes the cast's value as it is, but for leading axes of length 1."""
    while operand.op == "reshape" and operand.shape[-len(cast.shape) :] == cast.shape:
        operand = graph.nodes[operand.args[0]]
    return operand is cast and cast.attrs["axis"] == summed_axis


def with_given_formats(graph: Graph, formats: Mapping[str, Format]) -> Graph:
    """Notes the format in which a kernel was given each of these inputs."""
    nodes = [*graph.nodes]
    for name in formats.keys() & graph.inputs.keys():
        node = nodes[graph.inputs[name]]
        nodes[node.index] = replace(node, attrs={**node.attrs, _GIVEN_IN: formats[name]})
    return replace(graph, nodes=tuple(nodes))


def _as_given(graph: Graph, index: int) -> UnitOperand | None:
    """A kernel multiplies what it was given, though its definition may widen or scale it first."""
    node, scaled = origin(graph, index), False
    while node.op in ("cast", "mul", "div"):
        first, last = origin(graph, node.args[0]), origin(graph, node.args[-1])
        if node.op == "mul" and first.size < last.size:
            first, last = last, first
        if node.op != "cast" and first.size <= last.size:  # a scale is shared by several values
            return None
        node, scaled = first, scaled or node.op != "cast"
    format: Format | None = node.attrs.get(_GIVEN_IN)
    if format and scaled:  # which values were subnormal is no longer known
        format = replace(format, min_exponent=FLOAT32.min_exponent)
    return UnitOperand(format) if format else None
