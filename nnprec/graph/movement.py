"""Primitives that only move values, as views where NumPy allows, on any kind of array.

Each takes its node and its operands. `attrs["rank"]` is the rank of the first operand's node:
any axes before those belong to the engine.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnprec.errors import UserError
from nnprec.numerics.arrays import Array, Shape

if TYPE_CHECKING:
    from nnprec.graph.nodes import Node

Add = Callable[[Array, Array], Array]  # from totals and one more term of each


def _lead(node: Node, x: Array) -> Shape:
    return x.shape[: x.ndim - node.attrs["rank"]]


def reshape(node: Node, x: Array) -> Array:
    return x.reshape(_lead(node, x) + node.shape)


def transpose(node: Node, x: Array) -> Array:
    lead = len(_lead(node, x))
    return x.transpose(*range(lead), *(lead + axis for axis in node.attrs["axes"]))


def broadcast(node: Node, x: Array) -> Array:
    return np.broadcast_to(x, _lead(node, x) + node.shape)


def sliced(node: Node, x: Array) -> Array:
    return x[..., *node.attrs["slices"]]


def unslice(node: Node, x: Array) -> Array:
    whole = np.zeros(_lead(node, x) + node.shape, x.dtype)
    whole[..., *node.attrs["slices"]] = x
    return whole


def concat(node: Node, *parts: Array) -> Array:
    lead = np.broadcast_shapes(*(_lead(node, part) for part in parts))
    rank = len(node.shape)
    spread = [np.broadcast_to(part, lead + part.shape[-rank:]) for part in parts]
    return np.concatenate(spread, axis=node.attrs["axis"] - rank)


def _rows(lead: Shape, indices: Array) -> tuple[Array, ...]:
    """An index that picks each evaluation's own rows of a (*lead, rows, columns) array."""
    evaluations = (axis[..., None] for axis in np.indices(lead, sparse=True))
    return (*evaluations, indices.astype(np.intp))


def has_rows(table: Array, indices: Array) -> Array:
    """For each index, whether it is in range. A negative one counts from the end."""
    return np.asarray((indices >= -table.shape[-2]) & (indices < table.shape[-2]))


def take(node: Node, table: Array, indices: Array) -> Array:
    outside = indices[~has_rows(table, indices)]
    if outside.size:
        raise UserError(
            f"the index {outside[0]:.0f} is out of range for an axis of length {table.shape[-2]}",
            place=f"layer '{node.attrs['place']}'",
            hint="the model computes it from the data",
        )
    return table[_rows(table.shape[:-2], indices)]


def take_or_nan(node: Node, table: Array, indices: Array) -> Array:
    """An index that an error takes out of range would crash a runtime, so it gives NaN."""
    inside = has_rows(table, indices)
    rows = take(node, table, np.where(inside, indices, 0))
    return rows if inside.all() else np.where(inside[..., None], rows, np.nan)


def scatter_add(node: Node, rows: Array, indices: Array, add: Add = np.add) -> Array:
    """Rows that meet are added in their order. One whose index is out of range is left out."""
    lead, (count, width) = np.broadcast_shapes(rows.shape[:-2], indices.shape[:-1]), node.shape
    table = np.zeros((math.prod(lead) * count, width), rows.dtype)
    rows = np.broadcast_to(rows, lead + rows.shape[-2:]).reshape(-1, width)
    inside = (indices >= -count) & (indices < count)
    starts = np.arange(math.prod(lead)).reshape(*lead, 1) * count
    targets = (starts + np.where(inside, indices, 0).astype(np.intp) % count).ravel()
    order = np.argsort(targets, kind="stable")
    order = order[np.broadcast_to(inside, lead + inside.shape[-1:]).ravel()[order]]
    # Each round takes the next row of every target that has one left.
    places, firsts, lengths = np.unique(targets[order], return_index=True, return_counts=True)
    for turn in range(lengths.max(initial=0)):
        left = lengths > turn
        places, firsts, lengths = places[left], firsts[left], lengths[left]
        table[places] = add(table[places], rows[order[firsts + turn]])
    return table.reshape(lead + node.shape)


def joined_in_runs(node: Node, rows: Array, indices: Array, length: int) -> Array:
    """A `scatter_add`'s rows. In each run, the first with an index takes over the others'."""
    firsts = []
    for start in range(0, indices.shape[-1], length):
        run = indices[..., start : start + length]
        firsts.append(start + (run[..., None] == run[..., None, :]).argmax(-1))
    return scatter_add(replace(node, shape=rows.shape[-2:]), rows, np.concatenate(firsts, -1))


def windows(node: Node, x: Array) -> Array:
    """(..., *space, channels) to (..., *positions, channels, *kernel)."""
    kernel, strides, dilations = (node.attrs[key] for key in ("kernel", "strides", "dilations"))
    spans = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
    axes: Any = tuple(range(-len(kernel) - 1, -1))
    every: Any = (slice(None, None, step) for step in (*strides, 1, *dilations))
    return sliding_window_view(x, spans, axes)[..., *every]


def overlap_add(node: Node, windows: Array, add: Add = np.add) -> Array:
    kernel, strides, dilations = (node.attrs[key] for key in ("kernel", "strides", "dilations"))
    total = np.zeros(_lead(node, windows) + node.shape, windows.dtype)
    positions = windows.shape[-2 * len(kernel) - 1 : -len(kernel) - 1]
    for tap in range(math.prod(kernel)):
        offsets: Any = np.unravel_index(tap, kernel)
        reach: Any = [
            slice(offset * dilation, offset * dilation + count * stride, stride)
            for offset, dilation, count, stride in zip(
                offsets, dilations, positions, strides, strict=True
            )
        ]
        total[..., *reach, :] = add(total[..., *reach, :], windows[..., *offsets])
    return total
