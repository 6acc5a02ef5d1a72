"""Operators that read or write by index, and those that sort."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnprec.frontends.shared.dtypes import INT64, DType
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.registry import (
    BOTH,
    IN_SEQUENCE,
    NARROW_STEPS,
    NARROW_SUMS,
    as_tensor,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.elementwise import at_least, is_nan
from nnprec.ops.indexing import (
    along,
    check_foldable,
    from_start,
    gather_elements,
    indices,
    occurrences,
    overwritten,
    pad,
    positions,
    triangle,
    with_length,
)
from nnprec.ops.reductions import argmax, descending_positions, scatter, top_k, total
from nnprec.precision.modes import CPU, CUDA

Indices = Sequence[Tensor | None]

_FEW = 8  # picking winners one by one is cheaper than sorting for up to 1 in this many
_WARP = 32  # threads
MEAN, MAXIMUM = 1, 2  # a bag's modes. The first is the sum.


@operator()
def embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return table.take(index)


@operator()
def embedding_bag(
    table: Tensor, index: Tensor, starts: Tensor, *options: Any, shape: Shape, call: Call
) -> Tensor:
    _, mode, _, weights, _, *padding = options
    rows = table.take(index) * weights.reshape(-1, 1) if weights else table.take(index)
    skipped = padding[0] % table.shape[0] if padding and padding[0] is not None else -1
    bags = bags_of(index, starts, shape[0], skipped)
    empty = call.builder.literal(0.0).broadcast_to((1, shape[0] + 1, shape[1]))  # with a spare bag
    reduction = ("sum", "mean", "amax")[mode]
    kernel_has(table, IN_SEQUENCE, *BOTH)
    y = scatter(empty, bags.with_rank(2), rows.with_rank(3), reduction, False, stored_on(CPU))
    return y[:, :-1]


@operator("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag_and_records(
    table: Tensor, index: Tensor, starts: Tensor, *options: Any, shapes: Sequence[Shape], call: Call
) -> list[Tensor]:
    """With each index's bag, the bags' sizes, and the rows that hold their maxima.

    PyTorch gives a record no values, or none that mean anything, where it will not read it.
    """
    *usual, padding = options
    shape, mode = shapes[0], options[1]
    y = embedding_bag(
        table, index, starts, *usual, padding if padding >= 0 else None, shape=shape, call=call
    )
    owners = bags_of(index, starts, shape[0], padding)
    records = [owners, occurrences(owners, shape[0]).reshape(-1), call.indices([0])]
    if mode == MAXIMUM:
        inside = owners.apply("equal", call.indices(positions(shape[0], 1, 1)))
        records[2] = index.take(argmax(inside.select(table.take(index).mT, -math.inf), -1))
    fitted = (
        with_length(x.reshape(-1), math.prod(each))
        for x, each in zip(records, shapes[1:], strict=True)
    )
    return [y, *(x.reshape(*each) for x, each in zip(fitted, shapes[1:], strict=True))]


def bags_of(index: Tensor, starts: Tensor, count: int, padding: int) -> Tensor:
    """Each index's bag. The padding goes to a spare one, after the others."""
    bags = (1 - (starts > indices(index, positions(index.node.size, 1)))).sum(keepdims=False) - 1
    return index.apply("equal", padding).select(count, bags) if padding >= 0 else bags


@operator()
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool, *, call: Call) -> Tensor:
    flat, index, source = (each.reshape(each.node.size) for each in (x, index, source))
    return index_put(flat, [index], source, accumulate, call=call).reshape(*x.shape)


@operator()
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1).take(index)


@operator()
def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.with_rank(1).take(index, axis)


@operator()
def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return gather_elements(x.with_rank(1), index.with_rank(1), axis)


@operator("index", "_unsafe_index")
def indexed(x: Tensor, indices: Indices) -> Tensor:
    table, rows, _, place = _as_rows(x, indices)
    return _moved_back(table.take(rows), rows.ndim, place)


@operator("index_put", "_unsafe_index_put")
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *, call: Call
) -> Tensor:
    table, rows, order, place = _as_rows(x, indices)
    if not rows.node.size:
        return x
    rest = table.shape[1:]
    shape = (*rest[:place], *rows.shape, *rest[place:])
    values = values.reshape(*values.shape[-len(shape) :] if shape else ()).broadcast_to(shape)
    updates = _moved_back(values, place, rows.ndim).reshape(1, rows.node.size, -1)
    table, rows = table.reshape(1, table.shape[0], -1), rows.reshape(1, -1)
    if rows.constant and not accumulate:  # then the rows need not be compared
        y = overwritten(table, call.known(rows).astype(int).ravel(), updates, 1)
    else:
        y = scatter(table, rows, updates, "sum" if accumulate else "")
        # CUDA sums short rows in float32. It stores long ones after each update, as a CPU does all.
        kernel_has(x, NARROW_SUMS, CPU)
        if table.shape[-1] > _WARP:
            kernel_has(x, NARROW_SUMS, CUDA)
    return y.reshape(*(x.shape[axis] for axis in order)).transpose(*np.argsort(order).tolist())


@operator()
def masked_put(x: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> Tensor:
    """x[mask] = value, which `reading` tells from the other uses of `index_put`."""
    (axis, mask), *others = ((i, index) for i, index in enumerate(indices) if index)
    rest = x.ndim - axis - mask.ndim
    if others or math.prod(value.shape[: max(value.ndim - rest, 0)]) != 1:
        raise ValueError("a mask must be the only index, and all that it picks must get one value")
    return mask.reshape(*mask.shape, *(1,) * rest).select(x + value if accumulate else value, x)


@operator()
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, shape: Shape) -> Tensor:
    """The places that the mask picks get the source's values, in order."""
    if not source.node.size:
        return x
    counts = mask.broadcast_to(shape).reshape(-1).cumsum()
    return mask.select(source.reshape(-1).take(counts - 1).reshape(*shape), x)


@operator()
def index_copy(x: Tensor, axis: int, index: Tensor, source: Tensor, *, call: Call) -> Tensor:
    x = x.with_rank(1)
    return index_put(x, [*[None] * (axis % x.ndim), index], source, False, call=call)


@operator()
def index_add(
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: float = 1,
    types: Sequence[DType],
    call: Call,
) -> Tensor:
    """Each update is stored, unless a CPU can hand the work to `scatter_add`."""
    x, source = x.with_rank(1), source.with_rank(1)
    axis %= x.ndim
    if alpha != 1:
        source = stored_on(*BOTH)(source * (int(alpha) if x.integer else alpha))
    y = index_put(x, [*[None] * axis, index.reshape(index.node.size)], source, True, call=call)
    as_scatter = alpha == 1 and x.ndim > 1 and axis in (0, x.ndim - 1) and types[1] == INT64
    kernel_has(x, NARROW_SUMS, CUDA)
    kernel_has(x, IN_SEQUENCE if as_scatter else NARROW_SUMS, CPU)
    return y


@operator("scatter")
def scatter_elements(
    x: Tensor, axis: int, index: Tensor, source: Operand, *, reduce: str = "", call: Call
) -> Tensor:
    reduction = {"add": "sum", "multiply": "prod"}.get(reduce, "")
    return scatter_reduce(x, axis, index, source, reduction, call=call)


@operator("scatter_reduce", "scatter_add")
def scatter_reduce(
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Operand,
    reduction: str = "sum",
    *,
    include_self: bool = True,
    call: Call,
) -> Tensor:
    """The index may be smaller than x, and than the source, on any axis."""
    if not index.node.size:
        return x
    x, index, source = x.with_rank(1), index.with_rank(1), as_tensor(source, call)
    source = source[*map(slice, index.shape)] if source.ndim else source.broadcast_to(index.shape)
    x, index, source = (each.moveaxis(axis, -1) for each in (x, index, source))
    corner, count = x[*map(slice, index.shape[:-1])], index.shape[-1]
    rows, updates = corner.reshape(-1, x.shape[-1], 1), source.reshape(-1, count, 1)
    # CUDA updates each element atomically, in its own type. A CPU has a buffer of float32.
    kernel_has(x, NARROW_STEPS if reduction == "prod" else NARROW_SUMS, CUDA)
    kernel_has(x, IN_SEQUENCE, CPU)
    y = scatter(rows, index.reshape(-1, count), updates, reduction, include_self, stored_on(*BOTH))
    y = y.reshape(*corner.shape)
    if y.shape != x.shape:
        rest = [(0, whole - part) for whole, part in zip(x.shape, y.shape, strict=True)]
        y = pad(call.indices(1).broadcast_to(y.shape), rest).select(pad(y, rest), x)
    return (y.to_integer() if x.integer else y).moveaxis(-1, axis)  # a mean rounds down


@operator()
def tril(x: Tensor, diagonal: int) -> Tensor:
    return triangle(x, diagonal, upper=False)


@operator()
def triu(x: Tensor, diagonal: int) -> Tensor:
    return triangle(x, diagonal, upper=True)


@operator()
def topk(x: Tensor, k: int, axis: int, largest: bool, *_: Any, call: Call) -> list[Tensor]:
    def known_order(keys: Tensor) -> Tensor:
        return call.indices(np.argsort(-call.known(keys), kind="stable"))

    x = x.with_rank(1)
    if x.integer and x.constant:
        return top_k(x, k, axis, largest, known_order)
    return top_k(x, k, axis, largest, None if k * _FEW <= x.shape[axis] else descending_positions)


@operator()
def sort(x: Tensor, dim: int, descending: bool, *, call: Call) -> list[Tensor]:
    return topk(x, x.with_rank(1).shape[dim], dim, descending, call=call)


@operator()
def kthvalue(x: Tensor, k: int, axis: int, _: bool, *, call: Call) -> list[Tensor]:
    return [along(y, axis, slice(k - 1, k)) for y in topk(x, k, axis, False, call=call)]


@operator()
def median(x: Tensor, axis: int | None = None, *_: Any, call: Call) -> list[Tensor]:
    """The lower of the two middle values."""
    x, axis = (x.reshape(-1), 0) if axis is None else (x.with_rank(1), axis)
    value, index = kthvalue(x, (x.shape[axis] + 1) // 2, axis, True, call=call)
    return [value if x.integer else is_nan(x).max(axis).select(math.nan, value), index]


@operator("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Tensor, x: Operand, *, right: bool = False, side: str | None = None, call: Call
) -> Tensor:
    """Counts the edges below each value, and so needs them in no order."""
    x, lead = as_tensor(x, call), edges.shape[:-1]
    check_foldable(x.node.size, edges.shape[-1])
    x = x.reshape(*x.shape, 1)
    if lead:  # each row of values has its own edges
        edges = edges.reshape(*lead, 1, edges.shape[-1])
    below = 1 - (edges > x if right or side == "right" else at_least(edges, x))
    return total(below)


@operator("bucketize")
def bucketize(x: Operand, edges: Tensor, *, right: bool = False, call: Call) -> Tensor:
    return searchsorted(edges, x, right=right, call=call)


@operator()
def histc(x: Tensor, bins: int, low: float, high: float, *, call: Call) -> Tensor:
    if low == high:
        raise ValueError("it needs min and max")
    x = x.reshape(1, -1)
    index = x.apply("equal", high).select(bins - 1, ((x - low) * bins / (high - low)).to_integer())
    in_bin = index.apply("equal", call.indices(positions(bins, 1)))
    return (in_bin > (x > high)).sum()  # in the bin, and not past the last edge


def _as_rows(x: Tensor, indices: Indices) -> tuple[Tensor, Tensor, list[int], int]:
    """x with the indexed axes joined in front, the rows to take, and x's axes in that order.

    Last is where the indices' axes go in the result: in their place if they are neighbours.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    (first, rows), *others = given.items()
    rows = from_start(rows, x.shape[first]) if others else rows
    for axis, index in others:
        rows = rows * x.shape[axis] + from_start(index, x.shape[axis])
    rest = [axis for axis in range(x.ndim) if axis not in given]
    count = math.prod(x.shape[axis] for axis in given)
    table = x.transpose(*given, *rest).reshape(count, *(x.shape[axis] for axis in rest))
    return table, rows, [*given, *rest], first if max(given) - first < len(given) else 0


def _moved_back(x: Tensor, count: int, places: int) -> Tensor:
    """With its first `count` axes after the next few."""
    return x.transpose(*range(count, count + places), *range(count), *range(count + places, x.ndim))
