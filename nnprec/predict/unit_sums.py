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

import numpy as np

from nnprec.numerics.arrays import Array, significant_bits
from nnprec.numerics.float64 import product
from nnprec.numerics.norms import peak
from nnprec.precision.rules import Accumulate
from nnprec.predict.roundings import LocalError, rounding_error
from nnprec.predict.sums import ULP, ULP_SQUARED, by_slabs

_SEGMENTS = 8
_SAMPLED, _QUANTILES = 32, 128  # rows and columns whose terms show how terms vary in size
_PER_BINADE, _BINADES = 4, 48  # of the table of losses, on each side of a typical term
_QUANTA = 2.0 ** (np.arange(-_BINADES * _PER_BINADE, _BINADES * _PER_BINADE + 1) / _PER_BINADE)


class _Losses:
    """What a term loses to a quantum q, in tables by q. Sizes are in units of the terms' RMS."""

    def __init__(self, a: Array, b: Array, rule: Accumulate, block: int) -> None:
        sizes = _term_sizes(a, b)
        self.top = ULP**2 * float(np.quantile(sizes, block / (block + 1)))  # 2^E, without c
        fraction_bits = sum(
            (x.format.precision if x.scaling else min(x.format.precision, significant_bits(v))) - 1
            for x, v in zip(rule.operands, (a, b), strict=True)
        )
        quanta = _QUANTA[:, None]
        dropped = np.maximum(np.log2(quanta / (ULP**2 * sizes)) + fraction_bits, 0.0)
        # A product of two significands ends in j zeros with the chance (j + 1) / 2^(j + 2).
        inexact = np.where(sizes < quanta, 1.0, 1 - (dropped + 2) / 2 ** (dropped + 1))
        self.inexact = inexact.mean(1)
        self.mean = np.where(sizes < quanta, sizes, inexact * quanta / 2).mean(1)
        squares = np.where(sizes < quanta, sizes**2, inexact * quanta**2 / 3).mean(1)
        self.variance = np.maximum(squares - self.mean**2, 0.0)

    @staticmethod
    def row(quantum: Array) -> Array:
        place = np.rint((np.log2(quantum) + _BINADES) * _PER_BINADE)
        return np.asarray(np.fmin(np.fmax(place, 0), len(_QUANTA) - 1), np.intp)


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
def unit_error(a: Array, b: Array, y: Array, rule: Accumulate, biased: bool) -> LocalError:
    """Of y = a b, plus a bias if `biased`."""
    unit = rule.accumulator.unit
    assert unit
    if not a.shape[-1] or not 0 < peak(a) * peak(b) < math.inf:
        return LocalError(*np.zeros((2, *y.shape)))
    losses = _Losses(a, b, rule, unit.terms)
    return by_slabs(b, y, lambda x: _slab_error(a, b[..., x], y[..., x], rule, losses, biased))


def _segments(terms: int, run: int, block: int) -> Iterator[tuple[slice, bool]]:
    """Each is whole blocks of one run. The flag says that it opens the run."""
    length = math.ceil(terms / _SEGMENTS / block) * block
    for start in range(0, terms, run):
        stop = min(start + run, terms)
        for first in range(start, stop, length):
            yield slice(first, min(first + length, stop)), first == start


def _slab_error(
    a: Array, b: Array, y: Array, rule: Accumulate, losses: _Losses, biased: bool
) -> LocalError:
    unit = rule.accumulator.unit
    assert unit
    left, right = peak(a) or 1.0, peak(b) or 1.0
    a, b, scale, run = a / left, b / right, left * right, rule.accumulator.order.run
    format, (mean, variance, before) = unit.result.format, np.zeros((3, *y.shape))
    epsilon = 2.0 ** (1 - format.precision)
    # The unit's range is that of the elements, which scales have brought well inside it.
    ranged = not any(x.scaling for x in rule.operands)
    finest = ranged * format.smallest / scale
    grid = ranged * math.prod(x.format.smallest for x in rule.operands) / scale  # of every term
    for part, opens in _segments(a.shape[-1], run, unit.terms):
        x, w, before = a[..., part], b[..., part, :], before * (not opens)
        total, squares, signs = (
            product(x, w),
            product(x * x, w * w),
            product(np.sign(x), np.sign(w)),
        )
        count = np.maximum((x != 0).mean(-1)[..., None] * (w != 0).sum(-2)[..., None, :], 1.0)
        size, blocks = np.sqrt(squares / count), math.ceil(x.shape[-1] / unit.terms)
        scatter = np.maximum(squares - total**2 / count, 0.0)
        # Over the blocks, the running sum's mean as each starts and ends, and its variance.
        start, end = (before + total * (blocks + side) / (2 * blocks) for side in (-1, 1))
        spread = (scatter / 6 + total**2 / 12) * (1 - blocks**-2.0)

        quantum = np.maximum(ULP * np.sqrt(start**2 + spread), losses.top * size)
        quantum *= 2.0**-unit.fraction_bits
        row = losses.row(quantum / size)
        mean -= signs * size * losses.mean[row]
        variance += squares * losses.variance[row]

        # A block's sum has digits to lose only if one of its terms has.
        level = np.sqrt(end**2 + spread)
        ulp = np.maximum(ULP * epsilon * level, finest)
        exact = (1 - losses.inexact[losses.row(ulp / size)]) ** (count / blocks)
        rounded = blocks * (1 - exact) * (squares > 0) * (ulp > grid)
        noise = rounded * ulp**2 * ULP_SQUARED / ULP**2 / 12
        if unit.result.directed:
            half = rounded * ULP * epsilon / 2 * np.fmax(1 - quantum / ulp, 0.0)
            mean -= half * end
            variance += noise + half**2 * scatter / 12 * (1 - blocks**-2.0)
        else:  # once a block's terms are under half a last place, the sum stops growing
            stalls = np.sqrt(scatter / blocks + (total / blocks) ** 2) < ulp / 2
            mean -= np.where(stalls, total, 0.0)
            variance += np.where(stalls, 0.0, noise)
        before = before + total

    mean, outer = mean * scale, rule.rounding.format
    # Each promotion rounds a sum that has on average half of y's variance, and a bias all of it.
    ulp = ULP * 2.0 ** (1 - outer.precision) * abs(y) / scale
    roundings = (a.shape[-1] - 1) // run / 2 * (ulp > grid) + biased
    later = roundings * ulp**2 * ULP_SQUARED / ULP**2 / 12
    if peak(y) > outer.largest:
        mean = np.where(abs(y) > outer.largest, rounding_error(y, rule.rounding).mean, mean)
    return LocalError(mean, np.sqrt(variance + later) * scale)
