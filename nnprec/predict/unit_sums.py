"""The error of a dot product on a matrix unit, which truncates each term and each block's sum.

A term t is cut toward zero to a multiple of q = 2^(E - F), where 2^E follows the running sum c or
the block's largest term. It loses all of itself if |t| < q, nothing if its bits end above q, and
otherwise an even part of q. So n terms have the mean error -(the sum of their signs) x the mean
loss, and n times the loss's variance. A block's sum s then loses half a last place on average,
which is -0.36 eps s: a bias that adds in line until the sum is promoted.

Sums are known at the ends of a few segments, and between those they are taken as a random walk.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, flat, significant_bits
from nnprec.numerics.float64 import product
from nnprec.numerics.jit import bits, inline, statistic
from nnprec.numerics.norms import peak
from nnprec.numerics.rules import MatrixUnit
from nnprec.precision.rules import Accumulate
from nnprec.predict.roundings import LocalError, rounding_error
from nnprec.predict.sums import ULP, ULP_SQUARED, by_slabs

_NOISE = ULP_SQUARED / ULP**2 / 12  # a rounding's variance, over its mean last place squared
_SEGMENTS = 8
_SHORT_RUN = 4  # blocks. Where there are several such runs, each is one segment.
_SAMPLED, _QUANTILES = 32, 128  # rows and columns whose terms show how terms vary in size
# The table of losses has a row for each quantum with 2 fraction bits, from 2^-48 to 2^48.
_SHIFT, _FIRST_ROW = 50, (1023 - 48) << 2
_QUANTA = (np.arange(_FIRST_ROW, _FIRST_ROW + 4 * 96) << _SHIFT).view(np.float64)


class _Unit(NamedTuple):
    """`losses` and `top` are in units of the terms' RMS, and other sizes in the product's."""

    losses: Array  # by q: the chance that a block loses, and a term's loss's mean and variance
    top: float  # a block's 2^E, without c
    step: float  # 2^-F
    epsilon: float  # of a block's sum
    finest: float  # its least last place
    grid: float  # on which every term lies
    truncates: bool


def _unit_for(a: Array, b: Array, rule: Accumulate, unit: MatrixUnit, scale: float) -> _Unit:
    sizes, quanta, format = _term_sizes(a, b), _QUANTA[:, None], unit.result.format
    fraction_bits = sum(
        (x.format.precision if x.scaling else min(x.format.precision, significant_bits(v))) - 1
        for x, v in zip(rule.operands, (a, b), strict=True)
    )
    dropped = np.maximum(np.log2(quanta / (ULP**2 * sizes)) + fraction_bits, 0.0)
    # A product of two significands ends in j zeros with the chance (j + 1) / 2^(j + 2).
    exact = np.where(sizes < quanta, 0.0, (dropped + 2) / 2 ** (dropped + 1))
    mean = np.where(sizes < quanta, sizes, (1 - exact) * quanta / 2).mean(1)
    square = np.where(sizes < quanta, sizes**2, (1 - exact) * quanta**2 / 3).mean(1)
    nonzero = min(unit.terms, a.shape[-1]) * np.mean(a != 0) * np.mean(b != 0)  # in a block
    # The unit's range is that of the elements, which scales have brought well inside it.
    ranged = not any(x.scaling for x in rule.operands)
    return _Unit(
        losses=np.stack([1 - exact.mean(1) ** nonzero, mean, np.maximum(square - mean**2, 0.0)], 1),
        top=ULP**2 * float(np.quantile(sizes, unit.terms / (unit.terms + 1))),
        step=2.0**-unit.fraction_bits,
        epsilon=2.0 ** (1 - format.precision),
        finest=format.smallest / scale if ranged else 0.0,
        grid=math.prod(x.format.smallest for x in rule.operands) / scale if ranged else 0.0,
        truncates=unit.result.directed,
    )


@inline
def _row(quantum: float, unit: _Unit) -> int:
    nearest = (bits(quantum) + (1 << _SHIFT - 1)) >> _SHIFT
    return min(max(nearest - _FIRST_ROW, 0), len(unit.losses) - 1)


@statistic
def _add_segment(state: Array, sums: tuple[Array, ...], blocks: int, unit: _Unit) -> None:
    """`state` has each result's mean error, its variance, and the unit's running sum.

    `sums` are over the segment's nonzero terms t: of t, of t^2, of their signs, and of 1.
    """
    within = 1 - 1 / blocks**2
    for i in range(state.shape[1]):
        total, squares, signs, count = sums[0][i], sums[1][i], sums[2][i], max(sums[3][i], 1.0)
        if not squares:
            continue
        size, scatter = math.sqrt(squares / count), max(squares - total**2 / count, 0.0)
        # Over the blocks, the running sum's mean as each starts and ends, and its variance.
        start = state[2, i] + total * (blocks - 1) / (2 * blocks)
        end, spread = start + total / blocks, (scatter / 6 + total**2 / 12) * within

        quantum = max(ULP * math.sqrt(start**2 + spread), unit.top * size) * unit.step
        row = _row(quantum / size, unit)
        mean, variance = -signs * size * unit.losses[row, 1], squares * unit.losses[row, 2]

        # A block's sum has digits to lose only if one of its terms has.
        ulp = max(ULP * unit.epsilon * math.sqrt(end**2 + spread), unit.finest)
        rounded = blocks * unit.losses[_row(ulp / size, unit), 0] if ulp > unit.grid else 0.0
        if unit.truncates:
            half = rounded * ULP * unit.epsilon / 2 * (1 - quantum / max(ulp, quantum))
            mean -= half * end
            variance += rounded * _NOISE * ulp**2 + half**2 * scatter / 12 * within
        elif scatter / blocks + (total / blocks) ** 2 < ulp**2 / 4:  # the sum stops growing
            mean -= total
        else:
            variance += rounded * _NOISE * ulp**2
        state[0, i] += mean
        state[1, i] += variance
        state[2, i] += total


def _term_sizes(a: Array, b: Array) -> Array:
    """Quantiles of the nonzero terms of a few sums."""
    rows, columns = (x.reshape(-1, a.shape[-1]) for x in (a, b[(0,) * (b.ndim - 2)].T))
    picks = [x[np.linspace(0, len(x) - 1, _SAMPLED).astype(int)] for x in (rows, columns)]
    terms = np.abs((picks[0] / (peak(a) or 1.0)) * (picks[1] / (peak(b) or 1.0)))
    terms /= np.sqrt((terms**2).sum(1, keepdims=True) / (terms > 0).sum(1, keepdims=True))
    terms = terms[terms > 0]
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return np.asarray(np.quantile(terms, levels)) if len(terms) else np.ones(1)


@np.errstate(all="ignore")
def unit_dot_error(a: Array, b: Array, y: Array, rule: Accumulate, biased: bool) -> LocalError:
    """Of y = a b, plus a bias if `biased`."""
    matrix_unit, run, outer = rule.accumulator.unit, rule.accumulator.order.run, rule.rounding
    assert matrix_unit
    terms, block, left, right = a.shape[-1], matrix_unit.terms, peak(a), peak(b)
    scale = left * right  # in which no square overflows
    if not terms or not 0 < scale < math.inf:
        return LocalError(*np.zeros((2, *y.shape)))
    unit, a = _unit_for(a, b, rule, matrix_unit, scale), a / left

    def slab(columns: slice) -> LocalError:
        shape = y[..., columns].shape
        state = np.zeros((3, math.prod(shape)))
        for part, opens in _segments(terms, run, block):
            x, w = a[..., part], b[..., part, columns] / right
            count = (x != 0).mean(-1)[..., None] * (w != 0).sum(-2)[..., None, :]
            sums = product(x, w), product(x * x, w * w), product(np.sign(x), np.sign(w)), count
            each = (v if v.shape == shape else np.broadcast_to(v, shape) for v in sums)
            if opens:
                state[2] = 0.0
            _add_segment(state, tuple(map(flat, each)), math.ceil(x.shape[-1] / block), unit)
        return LocalError(state[0].reshape(shape) * scale, np.sqrt(state[1]).reshape(shape) * scale)

    mean, std = by_slabs(b, y, slab)
    # Each promotion rounds a sum that has on average half of y's variance, and a bias all of it.
    ulp = ULP * 2.0 ** (1 - outer.format.precision) * abs(y)
    roundings = np.where(ulp > unit.grid * scale, (terms - 1) // run / 2, 0.0)
    if biased:
        roundings += 1
    if peak(y) > outer.format.largest:
        mean = np.where(abs(y) > outer.format.largest, rounding_error(y, outer).mean, mean)
    return LocalError(mean, np.hypot(std, np.sqrt(roundings * _NOISE) * ulp))


def _segments(terms: int, run: int, block: int) -> Iterator[tuple[slice, bool]]:
    """Each is whole blocks of one run. The flag says that it opens the run."""
    fewest = _SHORT_RUN if terms > run else 1
    length = max(math.ceil(terms / _SEGMENTS / block), fewest) * block
    for start in range(0, terms, run):
        stop = min(start + run, terms)
        for first in range(start, stop, length):
            yield slice(first, min(first + length, stop)), first == start
