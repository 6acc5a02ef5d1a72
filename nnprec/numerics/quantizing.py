"""Rounding to a scaled format, a row at a time, so that no step leaves the CPU's cache."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.draws import Stream
from nnprec.numerics.jit import inline, kernel
from nnprec.numerics.rounding import Draws, Grid, grid_of, round_into
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaled import ScaledFormat, integers
from nnprec.numerics.scaling import Scales, as_matrices, is_transposed


class _Method(NamedTuple):
    height: int
    width: int
    divides: bool
    exact: bool
    offset: float  # that is added in float32 before rounding, and so can make a tie
    lowest: float
    largest: float


def quantize(
    values: Array, format: ScaledFormat, element: Rounding, scales: Scales, stream: Stream | None
) -> Array:
    """Each value's rounded element times its scale, as the float32 that a kernel would see."""
    tile, *parts = scales
    if is_transposed(values) and element.mode != "stochastic":  # draws go by position
        turned = Scales(tile[::-1], *(np.atleast_2d(x).mT for x in parts))
        return quantize(values.mT, format, element, turned, stream).mT
    stack = as_matrices(values)
    counts = [-(-length // size) for length, size in zip(stack.shape[1:], tile, strict=True)]
    step, zero, factor = (
        contiguous(np.broadcast_to(x, (*values.shape[:-2], *counts))).reshape(len(stack), *counts)
        for x in parts
    )
    lowest, largest = element.format.lowest, element.format.largest
    if format.zero_point:  # round(x / scale) + zero, whose ties differ from those of the sum
        element = replace(element, format=integers(element.format.bits + 2))
    truncates = format.quotient == "ggml" and element.mode == "nearest_up"  # trunc(x + 8.5)
    method = _Method(
        *tile,
        divides=format.quotient in ("exact", "divide"),
        exact=format.quotient == "exact",
        offset=0.5 - lowest if truncates else 0.0,
        lowest=lowest,
        largest=largest,
    )
    out, room = np.empty(stack.shape, np.float32), np.empty((5, stack.shape[-1]))
    draws, levels = (*(stream or Stream()), 1), np.array(format.levels, np.float64)
    _quantize_into(out, stack, (step, zero, factor), method, grid_of(element), levels, draws, room)
    return out.reshape(values.shape)


@inline
def _spread_into(row: Array, by_group: Array, width: int) -> None:
    if width == 1:
        for j in range(len(row)):
            row[j] = by_group[j]
        return
    for group in range(len(by_group)):
        part, value = row[group * width : (group + 1) * width], by_group[group]
        for j in range(len(part)):
            part[j] = value


@inline
def _nearest_levels_into(out: Array, quotients: Array, levels: Array) -> None:
    """A tie goes to the lower level, and a NaN stays."""
    for j in range(len(out)):
        out[j] = levels[0] if quotients[j] == quotients[j] else math.nan
    for k in range(1, len(levels)):
        level, middle = levels[k], float(np.float32((levels[k - 1] + levels[k]) / 2))
        for j in range(len(out)):
            out[j] = level if quotients[j] > middle else out[j]


@kernel
def _quantize_into(
    out: Array,
    stack: Array,
    scales: tuple[Array, Array, Array],
    method: _Method,
    grid: Grid,
    levels: Array,
    draws: Draws,
    room: Array,
) -> None:
    step, zero, factor, quotients, elements = room[0], room[1], room[2], room[3], room[4]
    rows, length = stack.shape[1:]
    for matrix in range(len(stack)):
        for i in range(rows):
            if i % method.height == 0:
                for part in range(3):
                    _spread_into(room[part], scales[part][matrix, i // method.height], method.width)
            row, result = stack[matrix, i], out[matrix, i]
            for j in range(length):
                x = row[j] / factor[j] if method.divides else row[j] * factor[j]
                x = x if method.exact else np.float32(x)
                x = np.float32(x + method.offset) - method.offset if method.offset else x
                x = method.lowest - zero[j] if x < method.lowest - zero[j] else x
                quotients[j] = method.largest - zero[j] if x > method.largest - zero[j] else x
            if len(levels):
                _nearest_levels_into(elements, quotients, levels)
            else:
                start = draws[1] + (matrix * rows + i) * length
                round_into(elements, quotients, quotients[:0], grid, (draws[0], start, 1))
            for j in range(length):
                result[j] = elements[j] * step[j]
