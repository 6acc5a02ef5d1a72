"""Sums and matrix products that accumulate in the CPU's own float32 or float64, in a fixed order.

BLAS chooses its order by machine, thread count and shape. Here every element is the same fused
sum of runs everywhere; only the tile of elements that is computed at once depends on the CPU.
"""

from typing import Any

import numpy as np

from nnprec.numerics.arrays import (
    Array,
    aligned,
    contiguous,
    is_large,
    is_large_float32,
    result_shape,
    stacked_product,
)
from nnprec.numerics.jit import VECTOR_BYTES, inline, kernel
from nnprec.numerics.vectors import (
    TILE_ROWS,
    TILE_VECTORS,
    copy_row,
    multiply_tile,
    transpose_square,
)

Native = type[np.floating[Any]]

_CACHED_ROWS = 48 * TILE_ROWS
_PACKED_BYTES = 2**18  # of b at a time, which the second-level cache holds


@inline
def _pack_rows(panels: Array, block: Array) -> None:
    """Along the block's own rows, as memory is quickest so."""
    (count, used), width = block.shape, panels.shape[2]
    for k in range(count):
        for panel in range(used // width):
            copy_row(panels[panel, k:], block[k:, panel * width :])
        for j in range(used % width):
            panels[used // width, k, j] = block[k, used - used % width + j]


@inline
def _pack_columns(panels: Array, block: Array) -> None:
    """The block has a row for each of the panels' columns."""
    (used, count), width = block.shape, panels.shape[2]
    side = width // TILE_VECTORS
    for j in range(0, used, side):
        target, source = panels[j // width, :, j % width :], block[j : j + side]
        squared = count - count % side if len(source) == side else 0
        for k in range(0, squared, side):
            transpose_square(target[k:], source[:, k:])
        for i in range(len(source)):
            for k in range(squared, count):
                target[k, i] = source[i, k]


@inline
def _multiply_block(out: Array, a: Array, panels: Array, tile: Array, adds: bool) -> None:
    """A tile that juts out of `out` is computed in `tile`."""
    width = panels.shape[2]
    for row in range(0, len(out), TILE_ROWS):
        for panel in range(-(-out.shape[1] // width)):
            sums = out[row : row + TILE_ROWS, panel * width : (panel + 1) * width]
            fits = sums.size == tile.size
            multiply_tile(sums if fits else tile, a[row:], panels[panel], a.shape[1], adds & fits)
            for i in range(0 if fits else len(sums)):
                for j in range(sums.shape[1]):
                    sums[i, j] = sums[i, j] + tile[i, j] if adds else tile[i, j]


@kernel
def _multiply_into(
    out: Array, a: Array, b: Array, transposed: bool | None, panels: Array, tile: Array
) -> None:
    """If `transposed`, b has a row for each of the result's columns. None compiles without that."""
    run, span = panels.shape[1], len(panels) * panels.shape[2]
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for top in range(0, out.shape[1], _CACHED_ROWS):
            for left in range(0, out.shape[2], span):
                for start in range(0, a.shape[2], run):
                    rows, columns = slice(top, top + _CACHED_ROWS), slice(left, left + span)
                    terms = slice(start, start + run)
                    if transposed is None:
                        _pack_rows(panels, right_matrix[terms, columns])
                    else:
                        _pack_columns(panels, right_matrix[columns, terms])
                    block = out[stack, rows, columns]
                    _multiply_block(block, left_matrix[rows, terms], panels, tile, start > 0)


def native_product(a: Array, b: Array, run: int, dtype: Native) -> Array:
    """Fused sums of `run` terms each, added in sequence. `dtype` must hold both operands.

    Large float32 weights are read where they lie, in either order, and widened block by block.
    """
    width = TILE_VECTORS * VECTOR_BYTES // np.dtype(dtype).itemsize

    def product(a: Array, b: Array, swapped: bool) -> Array:
        terms, columns = b.shape[1:]
        out = (np.empty if terms else np.zeros)(result_shape(a, b), dtype)
        length = max(1, min(run, terms))
        count = max(
            1, min(_PACKED_BYTES // (length * TILE_VECTORS * VECTOR_BYTES), -(-columns // width))
        )
        panels = aligned((count, length, width), np.zeros, dtype)
        tile = aligned((TILE_ROWS, width), np.empty, dtype)
        transposed = is_large(b) and b.mT.flags.c_contiguous and not b.flags.c_contiguous
        b = contiguous(b.mT if transposed else b, np.float32 if is_large_float32(b) else dtype)
        _multiply_into(out, contiguous(a, dtype), b, transposed or None, panels, tile)
        return out

    return stacked_product(product, a, b, columns_wanted=0)  # idle lanes cost less than a transpose


def pairwise_sum(terms: Array, dtype: Native) -> Array:
    """Over the last axis, which stays with length 1. `dtype` must hold the terms."""
    level = terms.astype(dtype)
    while (count := level.shape[-1]) > 1:
        sums = level[..., : count - 1 : 2] + level[..., 1::2]
        level = np.concatenate((sums, level[..., -1:]), axis=-1) if count % 2 else sums
    return np.asarray(level.sum(-1, keepdims=True, initial=0.0))  # from +0, as accumulators start
