"""A dot product on a matrix unit: the unit's sums, their promotion to float32, and the scales."""

from dataclasses import replace

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import lift, product
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.quantizing import quantize
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from nnprec.numerics.unit_product import Factor, unit_product
from nnprec.precision.rules import Accumulate, UnitOperand

_ONE = np.ones((1, 1))
_DEQUANTISING = 2.0**-22  # the relative error that float32 may have put on an element x its scale


def unit_sums(rule: Accumulate, a: Array, b: Array, bias: Array | None = None) -> Array:
    accumulator, unit, terms = rule.accumulator, rule.accumulator.unit, a.shape[-1]
    assert unit
    (left, left_scales), (right, right_scales) = map(_unscaled, rule.operands, (a, b))
    start: Array | float = 0.0
    if bias is not None and accumulator.bias_first:
        start, bias = round_array(bias, rule.rounding), None

    total, by_block = None, left_scales.shape[-1] > 1 or right_scales.shape[-2] > 1
    for first in range(0, max(terms, 1), accumulator.order.run):
        run = slice(first, first + accumulator.order.run)
        part = unit_product(
            _cut(left, slice(None), run), _cut(right, run, slice(None)), unit, start
        )
        if by_block:
            part *= _rounded(_at(left_scales, first, -1) * _at(right_scales, first, -2), rule)
        total, start = _rounded(part if total is None else part + total, rule), 0.0
    assert total is not None
    if not by_block and (left_scales is not _ONE or right_scales is not _ONE):
        total = _rounded(total * _rounded(left_scales * right_scales, rule), rule)
    return total if bias is None else _rounded(np.add(total, bias, dtype=np.float64), rule)


def redrawn_unit_sums(rule: Accumulate, a: Array, b: Array, factor: float) -> Array:
    """a @ b with another draw of the unit's errors: those that it makes on about factor x a.

    What truncation costs depends on how many bits the terms have, so the operands get no more.
    """
    a, b = lift(a), lift(b)
    left, right = map(_on_grid, rule.operands, (a * factor, b))
    total = unit_sums(rule, left, right)
    error = (total - product(left, right)) / factor
    return np.where(np.isfinite(total), product(a, b) + error, total)


def _on_grid(operand: UnitOperand, values: Array) -> Array:
    if not operand.scaling or not operand.cast:
        return round_array(values, Rounding(replace(operand.format, largest=FLOAT32.largest)))
    format, scales = operand.scaling.format, operand.scaling.grouped(operand.cast, values)
    return lift(quantize(values, format, Rounding(operand.format, saturate=True), scales, None))


def _unscaled(operand: UnitOperand, values: Array) -> tuple[Factor, Array]:
    """What the unit is given, and the scales that are left for later.

    A dynamic scale is found again from the quantised values. That fails if their largest is gone,
    as after a convolution's stride, and then they go in as they are, with no second rounding.
    """
    least = operand.format.smallest_normal
    if not operand.scaling or not operand.cast:
        return Factor(values, least), _ONE
    values = lift(values)
    scales = np.atleast_2d(operand.scaling.scales(operand.cast, values))
    if operand.scaled_inside:
        return Factor(values, least * scales), _ONE
    quotients = values / np.where(scales == 0, 1.0, scales)
    elements = round_array(quotients, Rounding(operand.format, saturate=True))
    on_grid = np.abs(elements - quotients) <= _DEQUANTISING * np.abs(elements)
    return Factor(np.where(on_grid, elements, quotients), least), scales


def _cut(factor: Factor, rows: slice, columns: slice) -> Factor:
    least = factor.least if isinstance(factor.least, float) else factor.least[..., rows, columns]
    return Factor(factor.values[..., rows, columns], least)


def _at(scales: Array, term: int, axis: int) -> Array:
    return scales.take([min(term, scales.shape[axis] - 1)], axis)


def _rounded(x: Array, rule: Accumulate) -> Array:
    if rule.rounding == Rounding(FLOAT32):
        return x.astype(np.float32)
    return round_array(x, rule.rounding)
