"""Reading and placing values by position: slices, lookups and padding.

Tables of positions are computed when a model is read.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array

Pads = Sequence[tuple[int, int]]  # (before, after) for each axis


MAX_FOLDED = 2**27  # values in a tensor that is computed at import


def check_foldable(*lengths: int) -> None:
    if math.prod(lengths) > MAX_FOLDED:
        raise ValueError(
            f"it needs a table of {math.prod(lengths):,} values, and the limit is {MAX_FOLDED:,}"
        )


def positions(*shape: int) -> Array:
    """0, 1, 2... in the given shape."""
    check_foldable(*shape)
    return np.arange(math.prod(shape)).reshape(shape)


def indices(beside: Tensor, values: Array | int) -> Tensor:
    """An integer constant in another tensor's graph."""
    return beside.builder.literal(values, integer=True)


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[*(slice(None),) * normalize_axis_index(axis, x.ndim), part]


def entry(x: Tensor, index: int) -> Tensor:
    """x[index], which has one axis fewer."""
    return x[index : index + 1].reshape(*x.shape[1:])


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Parts that reach past the end are cut short."""
    return [along(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Along a new axis."""
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return concat([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def on_axis(x: Tensor, axis: int, values: Tensor) -> Tensor:
    """The values, shaped to broadcast along one of x's axes."""
    return values.reshape(-1, *(1,) * (x.ndim - axis - 1))


def per_channel(x: Tensor, values: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast against (batch, channels, *space)."""
    return values.reshape(x.shape[1] if x.ndim > 1 else 1, *(1,) * (x.ndim - 2))


def from_start(index: Tensor, length: int) -> Tensor:
    """Negative indices made positive. Looking them up also checks their range."""
    return indices(index, positions(length)).take(index)


def gather_elements(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """y[i, j] = x[i, index[i, j]], for axis 1."""
    axis = normalize_axis_index(axis, x.ndim)
    corner = [slice(1 if each == axis else n) for each, n in enumerate(index.shape)]
    starts = indices(x, positions(*x.shape)[tuple(corner)])
    offsets = from_start(index, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    return x.reshape(x.node.size).take((starts + offsets).broadcast_to(index.shape))


def added_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """A table of so many rows of zeros, with rows[j] added to its row index[j]."""
    builder, flat = rows.builder, index.reshape(index.node.size)
    place = builder.layers[builder.current].name
    return builder.move(
        "scatter_add", (builder.load(rows), flat), (count, rows.shape[1]), place=place
    )


def occurrences(index: Tensor, count: int) -> Tensor:
    """A column that says how often the index names each of so many rows."""
    return added_rows(indices(index, 1).broadcast_to((index.node.size, 1)), index, count)


def picked(parts: Sequence[Tensor], sources: Array) -> Tensor:
    """The values at these positions, which count through all the parts."""
    pool = concat([x.reshape(x.node.size) for x in parts], 0)
    return pool.take(indices(pool, sources))


def overwritten(x: Tensor, targets: Array, updates: Tensor, axis: int) -> Tensor:
    """x with updates[j] at targets[j] along the axis. A place's last update stands."""
    sources = positions(x.shape[axis])
    sources[targets] = len(sources) + positions(len(targets))
    return concat([x, updates], axis).take(indices(x, sources), axis)


def triangle(x: Tensor, shift: int, *, upper: bool) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonal = indices(x, positions(columns)) - indices(x, positions(rows, 1))
    return (diagonal < shift if upper else diagonal > shift).select(0, x)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape(*(n for length in x.shape for n in (1, length)))
    tiled = spread.broadcast_to(tuple(n for pair in pairs for n in pair))
    return tiled.reshape(*map(math.prod, pairs))


def pad(x: Tensor, pads: Pads, fill: Tensor | float = 0.0, *, first_axis: int = 0) -> Tensor:
    """Pads the axes from `first_axis` on. A negative amount crops."""
    if not isinstance(fill, Tensor):
        fill = x.builder.literal(fill, integer=x.integer)
    for axis, (before, after) in enumerate(pads, first_axis):
        head, tail = x.shape[:axis], x.shape[axis + 1 :]
        left = [fill.broadcast_to((*head, before, *tail))] if before > 0 else []
        right = [fill.broadcast_to((*head, after, *tail))] if after > 0 else []
        x = concat([*left, x, *right], axis)
        if min(before, after) < 0:
            x = x[*(slice(None),) * axis, slice(max(-before, 0), after if after < 0 else None)]
    return x


def pad_from_inside(x: Tensor, pads: Pads, mode: str, *, first_axis: int = 0) -> Tensor:
    """With x's own values, by NumPy's `reflect`, `edge` or `wrap`. Negative amounts are ignored."""
    for axis, pair in enumerate(pads, first_axis):
        added = [max(amount, 0) for amount in pair]
        if any(added):
            check_foldable(max(added))
            sources = np.pad(positions(x.shape[axis]), added, mode)  # type: ignore[call-overload]
            x = x.take(indices(x, sources), axis)
    return x


def cropped(x: Tensor, pads: Pads, *, first_axis: int = 0) -> Tensor:
    """By the negative amounts alone."""
    return pad(
        x, [(min(before, 0), min(after, 0)) for before, after in pads], first_axis=first_axis
    )


def with_length(x: Tensor, length: int, fill: float = 0.0) -> Tensor:
    """The last axis is cut, or filled at its end."""
    return pad(x, [(0, length - x.shape[-1])], fill, first_axis=x.ndim - 1)
