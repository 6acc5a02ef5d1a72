"""Rounding to a scaled format: the scales, from the values that share them, and then the elements.

Kernels go a row at a time, so that no step leaves the CPU's cache.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, contiguous
from nnprec.numerics.draws import Stream
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.jit import bits, from_bits, inline, kernel
from nnprec.numerics.rounding import Draws, Grid, grid_of, round_array, round_into
from nnprec.numerics.rules import Rounding
from nnprec.numerics.scaled import E8M0, ScaledFormat, integers

Tile = tuple[int, int]  # a group's extent along the last two axes. The last groups may be short.


class Scales(NamedTuple):
    """By group. A value x becomes (element - zero) x step, for the element nearest its quotient."""

    tile: Tile
    step: Array
    zero: Array
    factor: Array  # the quotient is x / factor, or x times it where the format takes reciprocals

    def spread(self, by_group: Array, value: Array) -> Array:
        """One for each value, or fewer where that broadcasts."""
        for axis, size in zip((-2, -1), self.tile, strict=True):
            if by_group.ndim >= -axis and by_group.shape[axis] > 1 and size > 1:
                by_group = by_group.take(np.arange(value.shape[axis]) // size, axis)
        return by_group


def _to_float32(value: Array | float) -> Array:
    """Rounded and saturated, in a float64 array."""
    return round_array(np.asarray(value, np.float64), Rounding(FLOAT32, saturate=True))


def outer_scale(format: ScaledFormat, peak: Array) -> Array:
    """The tensor's float32 scale, under which its groups' scales fill their own format."""
    scale = _to_float32(peak / (format.reach * format.scale.largest))
    return np.where(scale > 0, scale, 1.0)


def group_scales(
    format: ScaledFormat, tile: Tile, peak: Array, low: Array, outer: Array | float = 1.0
) -> Scales:
    """With a zero point, each group spans from `low` <= 0 to `peak` >= 0."""
    span = _to_float32(peak - low) if format.zero_point else peak
    wanted = _to_float32(span / format.reach)
    if format.scale == E8M0:
        scale = _power_of_two(format, span, wanted)
    else:
        scale = _to_float32(wanted / outer) if format.tensor_scale else wanted
        scale = np.maximum(scale, format.least_scale) if format.least_scale else scale
        scale = round_array(np.asarray(scale), Rounding(format.scale, saturate=True))
    zero, element = np.zeros(()), format.element
    if format.zero_point:
        zero = element.lowest - np.rint(_to_float32(low / np.where(scale == 0, 1.0, scale)))
        zero = np.clip(zero, element.lowest, element.largest)
    divisor = wanted if format.quotient == "ggml" else scale
    step = _to_float32(scale * outer) if format.tensor_scale else scale
    step = np.where(np.isfinite(peak + low), step, np.nan)
    return Scales(tile, step, zero, _factor(format, divisor, outer))


def given_scales(format: ScaledFormat, tile: Tile, step: Array, zero: Array) -> Scales:
    return Scales(tile, step, zero, _factor(format, step, 1.0))


def _factor(format: ScaledFormat, scale: Array, outer: Array | float) -> Array:
    scale = np.where(scale == 0, 1.0, scale)  # such a group's values all become 0
    if format.quotient in ("exact", "divide"):
        return np.asarray(scale * outer)
    return _to_float32(_to_float32(1 / outer) / scale)


def _power_of_two(format: ScaledFormat, peak: Array, wanted: Array) -> Array:
    """`floor` is the MX standard's 2^(floor(log2 peak) - the element's largest exponent)."""
    if format.scale_rounding == "up":
        fraction, exponent = np.frexp(wanted)
        exponent = np.where(fraction == 0.5, exponent - 1, exponent)  # already a power of two
    else:
        exponent = np.frexp(peak)[1] - math.frexp(format.element.largest)[1]
    return np.asarray(np.ldexp(1.0, np.clip(exponent, E8M0.min_exponent, -E8M0.min_exponent)))


def _is_transposed(values: Array) -> bool:
    """Whether its columns lie in memory as rows do, as a dense layer's weights are read."""
    return values.ndim > 1 and not values.flags.c_contiguous and values.mT.flags.c_contiguous


def _as_matrices(values: Array) -> Array:
    """A stack, as the kernels take it."""
    values = np.atleast_2d(values)
    stack = contiguous(values, np.float32 if values.dtype == np.float32 else np.float64)
    return stack.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])


def group_peaks(values: Array, tile: Tile, signed: bool = False) -> Array:
    """Each group's largest magnitude, or its NaN. `signed` gives the first value that has it."""
    if _is_transposed(values):
        return group_peaks(values.mT, tile[::-1], signed).mT
    stack = _as_matrices(values)
    counts = [-(-length // size) for length, size in zip(stack.shape[1:], tile, strict=True)]
    peaks = np.zeros((len(stack), *counts))
    _peaks_into(peaks, stack, *tile, signed)
    return (peaks if signed else np.abs(peaks)).reshape(*values.shape[:-2], *counts)


@inline
def _larger(peak: float, value: float) -> float:
    return value if (abs(value) > abs(peak)) | (value != value) else peak


@kernel
def _peaks_into(peaks: Array, stack: Array, height: int, width: int, signed: bool) -> None:
    for matrix in range(stack.shape[0]):
        for i in range(stack.shape[1]):
            row, found = stack[matrix, i], peaks[matrix, i // height]
            if width == 1:  # this loop runs on vectors
                for j in range(len(row)):
                    found[j] = _larger(found[j], row[j])
                continue
            for group in range(len(found)):
                part, most = row[group * width : (group + 1) * width], 0
                for j in range(len(part)):  # as integers, which run on vectors and rank NaN first
                    most = max(most, bits(abs(np.float64(part[j]))))
                peak = from_bits(most)
                for j in range(len(part) if signed else 0):
                    if abs(part[j]) == peak:
                        peak = part[j]
                        break
                found[group] = _larger(found[group], peak)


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
    if _is_transposed(values) and element.mode != "stochastic":  # draws go by position
        turned = Scales(tile[::-1], *(np.atleast_2d(x).mT for x in parts))
        return quantize(values.mT, format, element, turned, stream).mT
    stack = _as_matrices(values)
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
