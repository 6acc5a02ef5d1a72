"""Sums, dot products and maxima as loops, with the roundings of any fixed-point accumulator."""

from dataclasses import replace

import numpy as np

from nnprec.firmware.integers import (
    Integer,
    Load,
    Loop,
    RunningTotal,
    at_point,
    codes_of,
    larger,
    literal,
    plus,
    rounded,
    times,
    within,
)
from nnprec.numerics.rules import Accumulator


def largest_of(x: Load) -> Integer:
    assert x.offsets is not None
    so_far = RunningTotal(low=x.low, high=x.high, point=x.point)
    args = replace(x, offsets=None), larger(so_far, x)
    return Loop(args=args, low=x.low, high=x.high, point=x.point, terms=len(x.offsets))


def exact_sum(factors: list[Load], bias: Integer | None) -> Integer:
    """It starts from the bias, unless that has more fraction bits than the terms."""
    term, count = _term(factors)
    if bias and bias.point > term.point:
        return plus(exact_sum(factors, None), bias)
    first = at_point(bias, term.point) if bias else literal(0, term.point)
    low, high = _partial_sums(factors)
    low, high = low + first.low, high + first.high
    step = within(plus(RunningTotal(low=low, high=high, point=term.point), term), low, high)
    return Loop(args=(first, step), low=low, high=high, point=term.point, terms=count)


def rounded_sum(factors: list[Load], first: Integer | None, accumulator: Accumulator) -> Integer:
    """As `numerics.accumulation` adds. A `first` term comes before the others."""
    (term, count), rounding = _term(factors), accumulator.rounding
    point, (low, high) = rounding.format.fraction_bits, codes_of(rounding.format)
    total = RunningTotal(low=low, high=high, point=point)
    args = [
        rounded(first, rounding) if first else literal(0, point),
        rounded(plus(total, term if accumulator.fused else rounded(term, rounding)), rounding),
    ]
    counted = 1 if first else 0
    order = accumulator.order if accumulator.order.run < counted + count else None
    if order:
        args.append(rounded(plus(replace(total, earlier=True), total), rounding))
    return Loop(
        args=tuple(args), low=low, high=high, point=point, terms=count, order=order, counted=counted
    )


def _term(factors: list[Load]) -> tuple[Integer, int]:
    """And how many there are."""
    assert factors[0].offsets is not None
    return times(*factors) if len(factors) == 2 else factors[0], len(factors[0].offsets)


def _partial_sums(factors: list[Load]) -> tuple[int, int]:
    """Each lies between the sum of the terms that may be negative, and that of the positive."""
    for weights, x in zip(factors, reversed(factors), strict=True):
        if len(factors) == 2 and weights.memory.values is not None:
            assert weights.offsets is not None
            rows = weights.memory.values.reshape(-1, len(weights.offsets)).astype(object)
            up, down = np.maximum(rows, 0).sum(1), np.minimum(rows, 0).sum(1)
            least, most = min(x.low, 0), max(x.high, 0)
            return min(up * least + down * most), max(up * most + down * least)
    term, count = _term(factors)
    return min(term.low, 0) * count, max(term.high, 0) * count
