"""What combines many values or chooses among them: reductions, scans, sorting and scatter.

They work on the last axis, unless they take another.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nnprec.graph.tensor import Axes, Tensor, concat
from nnprec.ops.elementwise import at_least, is_nonzero, nan_as_largest
from nnprec.ops.indexing import (
    added_rows,
    along,
    check_foldable,
    from_start,
    gather_elements,
    indices,
    pad,
    positions,
    with_length,
)

_MAX_WINNERS = 1000  # that are picked one by one, each by several steps of the graph
_MAX_COMPARED = 2**22  # terms. Comparing is dear, but gives sums that can be proved and exported


def joined_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with these axes as one, after the others."""
    axes = sorted(normalize_axis_tuple(axes, x.ndim))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    return x.transpose(*others, *axes).reshape(*(x.shape[axis] for axis in others), count)


def nonempty(x: Tensor, identity: float) -> Tensor:
    """An empty last axis gets the one value that the reduction should give."""
    return x if x.shape[-1] else with_length(x, 1, identity)


def total(x: Tensor) -> Tensor:
    return nonempty(x, 0).sum()


def smallest(x: Tensor) -> Tensor:
    return -(-x).max()


def vector_norm(x: Tensor, order: float = 2, axes: Axes = -1) -> Tensor:
    """The order 0 counts the values that are not 0."""
    if order == 2:
        return (x * x).sum(axes).apply("sqrt")
    if order == 1:
        return abs(x).sum(axes)
    if order == 0:
        return is_nonzero(x).sum(axes)
    if math.isinf(order):
        return abs(x).max(axes) if order > 0 else -(-abs(x)).max(axes)
    return abs(x).apply("pow", order).sum(axes).apply("pow", 1 / order)


def product(x: Tensor, run: int = 2) -> Tensor:
    """Runs of factors are multiplied in sequence, and then runs of those products."""
    x = nonempty(x, 1).moveaxis(-1, 0)
    while x.shape[0] > 1:
        run = min(run, x.shape[0])
        x = pad(x, [(0, -x.shape[0] % run)], 1)
        x = reduce(Tensor.__mul__, (x[i::run] for i in range(run)))
    return x.moveaxis(0, -1)


def running_products(x: Tensor) -> Tensor:
    """A scan in log2(n) steps. A product of k factors has k - 1 roundings in any order."""
    x, stride = x.moveaxis(-1, 0), 1
    while stride < x.shape[0]:
        x = concat([x[:stride], x[stride:] * x[:-stride]], 0)
        stride *= 2
    return x.moveaxis(0, -1)


def argmax(x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """The axis stays, with length 1. The index is in range even where x holds a NaN."""
    top = x.shape[axis] - 1
    if top < 0:
        raise ValueError("no values to choose from")
    x = x.moveaxis(axis, -1)
    ranks = x.builder.literal(np.arange(top + 1)[:: 1 if last else -1], integer=True)
    best = (x.apply("equal", x.max()) * ranks).max().moveaxis(-1, axis)
    return best if last else top - best


def top_k(
    x: Tensor,
    count: int,
    axis: int,
    largest: bool,
    ranking: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The values in order, and their positions. The first of equals wins, and NaN is the largest.

    Winners are picked one by one, unless a `ranking` gives all the keys' descending positions.
    """
    keys = nan_as_largest(x)
    keys = (keys if largest else -keys).moveaxis(axis, -1)
    order = ranking(keys) if ranking else _top_positions(keys, count)
    order = along(order, -1, slice(count)).moveaxis(-1, axis)
    return [gather_elements(x, order, axis), order]


def _top_positions(keys: Tensor, count: int) -> Tensor:
    length = keys.shape[-1]
    if not 0 < count <= min(length, _MAX_WINNERS):
        raise ValueError(f"k must be from 1 to {min(length, _MAX_WINNERS):,}, not {count}")
    places, floor = indices(keys, positions(length)), smallest(keys)
    left, winners = indices(keys, 1), []
    for _ in range(count):
        best = left.select(keys, floor).max()
        winners.append(argmax(keys.apply("equal", best) * left, -1))
        left = left * (1 - places.apply("equal", winners[-1]))
    return concat(winners, -1)


def descending_positions(keys: Tensor) -> Tensor:
    """All of them, in a few steps: a value's rank is the number of those that come before it."""
    *lead, length = keys.shape
    check_foldable(*keys.shape, length)
    own, other = keys.reshape(*lead, length, 1), keys.reshape(*lead, 1, length)
    rows, columns = indices(keys, positions(length, 1)), indices(keys, positions(length))
    ranks = (columns < rows).select(at_least(other, own), other > own).sum()
    return (ranks.mT.apply("equal", rows) * columns).max(keepdims=False)


_REDUCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {  # each with its identity
    "sum": (Tensor.sum, 0),
    "mean": (Tensor.sum, 0),
    "prod": (product, 1),
    "amax": (Tensor.max, -math.inf),
    "amin": (smallest, math.inf),
}


def scatter(
    x: Tensor,
    index: Tensor,
    updates: Tensor,
    reduction: str = "",
    include_self: bool = True,
    store: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """y[g, index[g, j]] = updates[g, j], for x of (groups, rows, width).

    The index may be computed from the data, so each place is compared with each index, and then
    reads the updates that name it. With no reduction, the last update of a row stands. A mean
    divides the total by the count, and passes both through `store` first.
    """
    (groups, rows, width), count = x.shape, index.shape[1]
    if reduction == "sum" and include_self and groups * rows * count * width > _MAX_COMPARED:
        return _added_by_index(x, index, updates)
    check_foldable(groups, rows, count, width if reduction else 1)
    index = from_start(index, rows).reshape(groups, 1, count)
    hits = index.apply("equal", indices(x, positions(rows, 1)))
    if not reduction:
        last = (hits * indices(x, positions(count) + 1)).max()
        own = indices(x, positions(groups, rows, 1))
        first = indices(x, positions(groups, 1, 1) * count + groups * rows)
        pool = concat([x.reshape(-1, width), updates.reshape(-1, width)], 0)
        return pool.take((last > 0).select(first + last - 1, own)).reshape(*x.shape)
    combine, identity = _REDUCTIONS[reduction]
    nothing = x.builder.literal(identity, integer=x.integer)
    hits, x = hits.reshape(groups, rows, 1, count), x.reshape(*x.shape, 1)
    terms = hits.select(updates.mT.reshape(groups, 1, width, count), nothing)
    joined = combine(concat([x, terms], -1) if include_self else terms)
    if reduction == "mean":
        counted = (hits if x.integer else hits.to_float()).sum() + (1 if include_self else 0)
        joined = store(joined) / store(counted.apply("maximum", 1))
    return (joined if include_self else hits.max().select(joined, x)).reshape(groups, rows, width)


def _added_by_index(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    """As `scatter` sums: each row of x comes first, and then its updates in order."""
    groups, rows, width = x.shape
    named = from_start(index, rows) + indices(x, positions(groups, 1) * rows)
    places = concat([indices(x, positions(groups * rows)), named.reshape(-1)], 0)
    terms = concat([x.reshape(-1, width), updates.reshape(-1, width)], 0)
    return added_rows(terms, places, groups * rows).reshape(*x.shape)
