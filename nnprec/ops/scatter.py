"""Writing by index, where the index may be computed from the data.

Each place is compared with each index, and then reads the updates that name it.
"""

import math
from collections.abc import Callable

from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.indexing import from_start
from nnprec.ops.positions import check_foldable, indices, positions
from nnprec.ops.reductions import product

_REDUCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {  # each with its identity
    "sum": (Tensor.sum, 0),
    "mean": (Tensor.sum, 0),
    "prod": (product, 1),
    "amax": (Tensor.max, -math.inf),
    "amin": (lambda x: -(-x).max(), math.inf),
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

    With no reduction, the last update of a row stands. A mean divides the total by the count, and
    passes both through `store` first.
    """
    (groups, rows, width), count = x.shape, index.shape[1]
    check_foldable(groups, rows, count, width if reduction else 1)
    index = from_start(index, rows).reshape(groups, 1, count)
    hits = index.apply("equal", indices(x, positions(rows, 1)))
    if not reduction:
        last = (hits * indices(x, positions(count) + 1)).max()
        own = indices(x, positions(groups, rows, 1))
        first = indices(x, positions(groups, 1, 1) * count + groups * rows)
        pool = concat([x.reshape(-1, width), updates.reshape(-1, width)], 0)
        return pool.take((last > 0).select(first + last - 1, own)).reshape(*x.shape)
    reduce, identity = _REDUCTIONS[reduction]
    nothing = x.builder.literal(identity, integer=x.integer)
    hits, x = hits.reshape(groups, rows, 1, count), x.reshape(*x.shape, 1)
    terms = hits.select(updates.mT.reshape(groups, 1, width, count), nothing)
    total = reduce(concat([x, terms], -1) if include_self else terms)
    if reduction == "mean":
        counted = (hits if x.integer else hits.to_float()).sum() + int(include_self)
        total = store(total) / store(counted.apply("maximum", 1))
    return (total if include_self else hits.max().select(total, x)).reshape(groups, rows, width)
