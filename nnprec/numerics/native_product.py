"""Sums and matrix products that accumulate in the CPU's own float32 or float64, in a fixed order.

BLAS chooses its order by machine, thread count and shape. Here every element is the same fused
sum of runs everywhere; only the tile of elements that is computed at once depends on the CPU.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nnprec.numerics.arrays import (
    Array,
    aligned,
    contiguous,
    is_large,
    is_large_float32,
    result_shape,
    stacked_product,
)
from nnprec.numerics.jit import VECTOR_BYTES, VECTOR_REGISTERS, kernel

Native = type[np.floating[Any]]

# A tile's sums fill three quarters of the vector registers.
_TILE_VECTORS = 2
_TILE_ROWS = VECTOR_REGISTERS * 3 // 4 // _TILE_VECTORS
_CACHED_ROWS = 32 * _TILE_ROWS
_PACKED_BYTES = 2**18  # of b at a time, which the second-level cache holds


def _tile(typing: Any, out: Any, a: Any, panel: Any, count: Any) -> Any:
    """out = a[:rows, :count] @ panel[:count, :width], as explicit vector instructions.

    Where `a` has too few rows, its last one repeats.
    """

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        bits = out.dtype.bitwidth
        lanes = VECTOR_BYTES * 8 // bits
        vector = ir.VectorType(context.get_value_type(out.dtype), lanes)
        fma = cgutils.get_or_insert_function(
            code.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fma.v{lanes}f{bits}"
        )
        arrays = [
            context.make_array(kind)(context, code, value)
            for kind, value in zip(signature.args[:3], args[:3], strict=True)
        ]
        zero = ir.Constant(vector, None)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

        def address(which: int, row: Any, column: Any) -> Any:
            index = [cgutils.intp_t(i) if isinstance(i, int) else i for i in (row, column)]
            stride = code.extract_value(arrays[which].strides, 0)
            start = cgutils.pointer_add(code, arrays[which].data, code.mul(index[0], stride))
            return code.gep(start, index[1:])

        def vector_at(which: int, row: Any, part: int) -> Any:
            return code.bitcast(address(which, row, part * lanes), vector.as_pointer())

        parts, rows = range(_TILE_VECTORS), range(_TILE_ROWS)
        last = code.sub(code.extract_value(arrays[1].shape, 0), cgutils.intp_t(1))
        clamped = [
            code.select(code.icmp_signed("<", last.type(i), last), last.type(i), last) for i in rows
        ]
        sums = {(i, j): cgutils.alloca_once_value(code, zero) for i in rows for j in parts}
        with cgutils.for_range(code, args[3]) as loop:
            right = [code.load(vector_at(2, loop.index, j), align=1) for j in parts]
            for i in rows:
                value = code.load(address(1, clamped[i], loop.index))
                left = code.insert_element(zero, value, cgutils.int32_t(0))
                left = code.shuffle_vector(left, zero, first_lane)
                for j in parts:
                    code.store(code.call(fma, [left, right[j], code.load(sums[i, j])]), sums[i, j])
        for (i, j), total in sums.items():
            code.store(code.load(total), vector_at(0, i, j), align=1)

    return numba.void(out, a, panel, numba.intp), generate


_fill_tile = intrinsic(_tile)


@kernel
def _multiply_into(
    out: Array, a: Array, b: Array, transposed: bool | None, panels: Array, tile: Array
) -> None:
    """If `transposed`, b has a row for each of the result's columns. None compiles without that.

    A block of b is copied into the panels along b's own rows, as memory is quickest so.
    """
    (run, width), (rows, columns), terms = panels.shape[1:], out.shape[1:], a.shape[2]
    for stack in range(len(out)):
        left_matrix, right_matrix = a[stack % len(a)], b[stack % len(b)]
        for top in range(0, rows, _CACHED_ROWS):
            for left in range(0, columns, len(panels) * width):
                used = min(len(panels) * width, columns - left)
                for start in range(0, terms, run):
                    count = min(run, terms - start)
                    if transposed is None:
                        for k in range(count):
                            for first in range(0, used, width):
                                source = right_matrix[start + k, left + first :]
                                target = panels[first // width, k]
                                for j in range(min(width, used - first)):
                                    target[j] = source[j]
                    else:
                        for j in range(used):
                            source, panel = right_matrix[left + j, start:], panels[j // width]
                            for k in range(count):
                                panel[k, j % width] = source[k]
                    for row in range(top, min(top + _CACHED_ROWS, rows), _TILE_ROWS):
                        for first in range(0, used, width):
                            block = left_matrix[row:, start:]
                            _fill_tile(tile, block, panels[first // width], count)
                            for i in range(min(_TILE_ROWS, rows - row)):
                                sums = out[stack, row + i, left + first :]
                                for j in range(min(width, used - first)):
                                    sums[j] = sums[j] + tile[i, j] if start else tile[i, j]


def native_product(a: Array, b: Array, run: int, dtype: Native) -> Array:
    """Fused sums of `run` terms each, added in sequence. `dtype` must hold both operands.

    Large float32 weights are read where they lie, in either order, and widened block by block.
    """
    width = _TILE_VECTORS * VECTOR_BYTES // np.dtype(dtype).itemsize

    def product(a: Array, b: Array, swapped: bool) -> Array:
        terms, columns = b.shape[1:]
        out = (np.empty if terms else np.zeros)(result_shape(a, b), dtype)
        length = max(1, min(run, terms))
        count = max(
            1, min(_PACKED_BYTES // (length * _TILE_VECTORS * VECTOR_BYTES), -(-columns // width))
        )
        panels = aligned((count, length, width), np.zeros, dtype)
        tile = aligned((_TILE_ROWS, width), np.empty, dtype)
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
