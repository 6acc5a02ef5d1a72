"""The error of a sum or a dot product: one rounding for each partial sum s.

A plain sum's partial sums are those of the reference. A dot product has too many. Its terms are
cut into a few blocks, each with its sum S = a w and its sum of squares Q = a^2 w^2. If a block's n
terms come in random order, the sum of m of them has

    E s = S m / n        Var s = (Q - S^2 / n) m (n - m) / (n (n - 1))

and for s spread evenly over a binade, E ulp = 0.721 eps |s| and E ulp^2 = 0.541 (eps s)^2.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import product
from nnprec.numerics.norms import peak
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Accumulator, Order, Rounding
from nnprec.predict.roundings import LocalError, grid_moments, rounding_error, term_error

ULP, ULP_SQUARED = 1 / (2 * math.log(2)), 3 / (8 * math.log(2))  # the 0.721 and 0.541 above
_BLOCK, _MOST_BLOCKS = 32, 8  # a block's fewest terms, and the most blocks in a sum
_SLAB = 2**20  # values


def running_errors(terms: Array, rounding: Rounding) -> tuple[Array, Array]:
    """The mean and std that each addition adds, along the last axis."""
    totals = terms.real.cumsum(-1)
    before = np.concatenate([np.zeros_like(totals[..., :1]), totals[..., :-1]], -1)
    # float64's own totals would all seem exact in float64, so each gets a low part.
    exact = totals * (1 + 2.0**-55 * 1j) if rounding.format.needs_pairs else totals
    mean, std = rounding_error(exact, rounding, [before, terms], summed=True)
    repeats = (terms == np.roll(terms, 1, -1)) & (std > 0) & (rounding.mode == "nearest_even")
    if repeats.any():  # the total is on its grid, so equal terms lose the same part each time
        term = round_array(terms, rounding)
        known, certain = term_error(term, np.frexp(totals)[1], rounding.format)
        repeats &= certain
        mean, std = np.where(repeats, known, mean), np.where(repeats, 0.0, std)
    exactly = (before == 0) | (terms == 0)
    return np.where(exactly, 0.0, mean), np.where(exactly, 0.0, std)


def sum_error(terms: Array, accumulator: Accumulator) -> LocalError:
    """Over the last axis, which stays with length 1."""
    lead, level, order = terms.shape[:-1], terms.real, accumulator.order
    mean, std = np.zeros((2, *lead, 1))
    run = order.run
    while (count := level.shape[-1]) > 1:
        run = min(run, count)
        runs = np.pad(level, [*[(0, 0)] * len(lead), (0, -count % run)]).reshape(*lead, -1, run)
        means, stds = running_errors(runs, accumulator.rounding)
        mean += means.sum((-2, -1))[..., None]
        scale = peak(stds) or 1.0
        std = np.hypot(std, scale * np.sqrt(((stds / scale) ** 2).sum((-2, -1)))[..., None])
        level, run = runs.sum(-1), 2 if order.tree else count
    return LocalError(mean, std)


def dot_error(a: Array, b: Array, y: Array, bias: Array | None, rule: Accumulator) -> LocalError:
    """Of y = a b + bias."""
    biases = None if bias is None else np.broadcast_to(bias, y.shape)

    def slab(x: slice) -> LocalError:
        return _slab_error(
            a, b[..., x], y[..., x], None if biases is None else biases[..., x], rule
        )

    return by_slabs(b, y, slab)


def by_slabs(b: Array, y: Array, error: Callable[[slice], LocalError]) -> LocalError:
    """Takes a product's columns a few at a time, to bound the memory."""
    width = max(_SLAB * y.shape[-1] // max(b.size, y.size, 1), _BLOCK)
    parts = [error(slice(start, start + width)) for start in range(0, y.shape[-1], width)]
    return LocalError(*(np.concatenate(each, -1) for each in zip(*parts, strict=True)))


def _slab_error(a: Array, b: Array, y: Array, bias: Array | None, rule: Accumulator) -> LocalError:
    n, rounding, format = a.shape[-1], rule.rounding, rule.rounding.format
    left, right = peak(a) or 1.0, peak(b) or 1.0
    unit = left * right  # in which no square overflows
    if not n or not 0 < unit < math.inf:
        return LocalError(*np.zeros((2, *y.shape)))
    additions = _Additions.of(n, rule.order, rule.fused, rounding.directed)
    a, b = a / left, b / right
    blocks = np.array([product(a[..., part], b[..., part, :]) for part in additions.blocks])
    # Adding a zero is exact.
    density = (a != 0).mean(-1)[..., None] * (np.count_nonzero(b, -2)[..., None, :] / n)
    total, squares = blocks.sum(0), product(np.square(a, out=a), np.square(b, out=b))

    scatter = np.maximum(squares - (blocks**2).sum(0) * len(blocks) / n, 0.0)
    means = (np.tensordot(additions.overlaps, blocks, 1) * blocks).sum(0)
    sums = means + scatter * additions.bridge
    epsilon = 0.0 if format.fixed else 2.0 ** (1 - format.precision)
    finest, count = format.smallest / unit, additions.weights.sum() * density
    ulps = ULP_SQUARED * epsilon**2 * np.maximum(sums * density, total**2)
    ulps = np.maximum(ulps, np.minimum(count * finest * finest, 12 * squares))
    variance, mean = ulps / (6 if rounding.mode == "stochastic" else 12), np.zeros(y.shape)
    if rounding.directed:
        drift, wander = additions.drift(total, squares, rounding)
        half = ULP * epsilon / 2 * density
        mean = half * drift + count * finest / 2 * _direction(rounding, total)
        variance = variance + half**2 * wander
    elif rounding.mode != "stochastic" and not rule.order.tree:
        # Once the typical term is under half a last place, the sum stops growing.
        stalls = abs(total) * min(rule.order.run / n, 1) * epsilon / 4 > np.sqrt(squares / n)
        mean = np.where(stalls, -total, 0.0)

    mean, std = mean * unit, np.sqrt(variance) * unit
    if peak(y) > format.largest:
        mean = np.where(abs(y) > format.largest, rounding_error(y, rounding).mean, mean)
    if bias is not None:  # one more addition
        ulp = np.maximum(ULP * epsilon * abs(y), format.smallest)
        ulp = np.where((bias != 0) & (total != 0), ulp, 0.0)
        std = np.hypot(std, ulp * math.sqrt(ULP_SQUARED / 12) / ULP)
        mean = mean + ulp / 2 * _direction(rounding, y)
    return LocalError(mean, std)


def _direction(rounding: Rounding, y: Array) -> Array | float:
    if rounding.mode == "toward_zero":
        return np.asarray(-np.sign(y))
    return {"up": 1.0, "down": -1.0}.get(rounding.mode, 0.0)


@dataclass(frozen=True)
class _Additions:
    """All the roundings of a dot product of one length, in one order."""

    blocks: list[slice]
    overlaps: Array  # M, such that the sum of (E s)^2 is S' M S for the blocks' sums S
    bridge: float  # the sum of Var s, over that of the blocks' Q - S^2 / n
    parts: Array  # in groups of like size: m / n for all the terms
    weights: Array  # and each group's count
    depths: Array  # by term: the roundings that it goes through

    @staticmethod
    @lru_cache(maxsize=256)
    def of(n: int, order: Order, fused: bool, directed: bool) -> "_Additions":
        starts, stops, smaller = np.array([*_spans(n, order, fused)]).T
        sizes = stops - starts
        # A sum of two rounded values has ties, and is often exact. The factors for that are fitted
        # to Gaussian operands, of which the smaller has the part r of the terms.
        r = smaller / sizes
        weights = 1 - r**0.5 / (1 + 1.5 * r**0.5) if directed else 1 + 2 * r / (1 + 6 * r**0.5)
        edges = np.linspace(0, n, min(max(n // _BLOCK, 1), _MOST_BLOCKS) + 1).astype(int)
        lengths = np.diff(edges)
        shares = np.diff(np.clip(edges, starts[:, None], stops[:, None])) / lengths
        bridges = shares * (1 - shares) * lengths / np.maximum(lengths - 1, 1)
        groups = np.floor(2 * np.log2(sizes)).astype(int) + 8 * sizes // n
        totals = np.bincount(groups, weights)
        opened = np.bincount(starts, minlength=n + 1) - np.bincount(stops, minlength=n + 1)
        return _Additions(
            [slice(*ends) for ends in pairwise(edges)],
            shares.T @ (shares * weights[:, None]),
            float(weights @ bridges.mean(1)),
            np.bincount(groups, weights * sizes / n)[totals > 0] / totals[totals > 0],
            totals[totals > 0],
            np.cumsum(opened)[:n],
        )

    def drift(self, total: Array, squares: Array, rounding: Rounding) -> tuple[Array, Array]:
        """Directed errors add in line: the mean and variance of the sum of -s, or of +-|s|."""
        scatter = np.maximum(squares - total**2 / len(self.depths), 0.0)
        wander = scatter * self.depths.var()
        if rounding.mode == "toward_zero":
            return -total * (self.weights @ self.parts), wander
        sizes = (
            np.sqrt((total * p) ** 2 + scatter * p * (1 - p) * 2 / math.pi) for p in self.parts
        )
        mean = sum(map(np.multiply, self.weights, sizes)) * _direction(rounding, total)
        return np.asarray(mean), wander * (1 - 2 / math.pi)


def _spans(n: int, order: Order, fused: bool) -> Iterator[tuple[int, int, int]]:
    """For each rounding: its terms, and the number in its smaller operand if both were rounded."""
    run = min(order.run, n)
    for k in range(n):
        start = k - k % run
        apart = not fused and k > start
        if apart:
            yield k, k + 1, 0
        yield start, k + 1, apart
    while order.tree and run < n:
        for start in range(0, n - run, 2 * run):
            yield start, min(start + 2 * run, n), min(run, n - start - run)
        run *= 2
    for start in range(run, n, run):
        yield 0, min(start + run, n), min(run, n - start)


def fixed_dot_error(a: Array, b: Array, y: Array, rule: Accumulator, step: float) -> LocalError:
    """Sums on a fixed-point grid are exact, so only each nonzero product is rounded.

    `step` is that of the exact products, or 0 if it is not known.
    """
    format = rule.rounding.format
    ulp, count = format.smallest, product(np.abs(np.sign(a)), np.abs(np.sign(b)))
    upward, outward, variance = grid_moments(rule.rounding.mode, step / ulp)
    # A fused step rounds the running total, whose sign stands for each one's.
    signs = count * np.sign(y) if rule.fused or not outward else product(np.sign(a), np.sign(b))
    variances = count * variance
    if not rule.rounding.directed:  # a product under half a last place is lost, and no more
        variances = np.minimum(variances, product(a * a, b * b) / ulp**2)
    mean = (upward * count + outward * signs) * ulp
    beyond = (y > format.largest) | (y < format.lowest)
    if beyond.any():
        mean = np.where(beyond, rounding_error(y, rule.rounding).mean, mean)
    return LocalError(mean, np.sqrt(variances) * ulp)
