"""Matrix products that accumulate in the CPU's own float32 or float64, in a fixed order.

BLAS chooses its order by machine, thread count and shape. Here every element is the same fused
sum of runs everywhere; only the tile of elements that is computed at once depends on the CPU.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nnprec.numerics.arrays import Array
from nnprec.numerics.jit import VECTOR_BYTES, VECTOR_REGISTERS, kernel
from nnprec.numerics.stacks import stacked_product

# A tile's sums fill three quarters of the vector registers.
_TILE_VECTORS = 2
_TILE_ROWS = VECTOR_REGISTERS * 3 // 4 // _TILE_VECTORS
_CACHED_ROWS = 32 * _TILE_ROWS


def _tile(typing: Any, out: Any, a: Any, panel: Any, count: Any) -> Any:
    """out[:rows, :width] += a[:rows, :count] @ panel[:count], as explicit vector instructions."""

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
        sums = {(i, j): cgutils.alloca_once_value(code, zero) for i in rows for j in parts}
        with cgutils.for_range(code, args[3]) as loop:
            right = [code.load(vector_at(2, loop.index, j), align=1) for j in parts]
            for i in rows:
                value = code.load(address(1, i, loop.index))
                left = code.insert_element(zero, value, cgutils.int32_t(0))
                left = code.shuffle_vector(left, zero, first_lane)
                for j in parts:
                    code.store(code.call(fma, [left, right[j], code.load(sums[i, j])]), sums[i, j])
        for (i, j), total in sums.items():
            target = vector_at(0, i, j)
            code.store(code.fadd(code.load(target, align=1), code.load(total)), target, align=1)

    return numba.void(out, a, panel, numba.intp), generate


_add_tile = intrinsic(_tile)


@kernel
def _multiply_into(out: Array, a: Array, b: Array, panel: Array) -> None:
    (run, width), (terms, columns) = panel.shape, b.shape[1:]
    for stack in range(len(out)):
        for top in range(0, out.shape[1], _CACHED_ROWS):
            for start in range(0, terms, run):
                count = min(run, terms - start)
                for left in range(0, columns, width):
                    for k in range(count):
                        source = b[stack, start + k][left:]
                        for j in range(min(width, columns - left)):
                            panel[k, j] = source[j]
                    for row in range(top, min(top + _CACHED_ROWS, out.shape[1]), _TILE_ROWS):
                        _add_tile(out[stack, row:, left:], a[stack, row:, start:], panel, count)


def native_product(a: Array, b: Array, run: int, dtype: type[np.floating[Any]]) -> Array:
    """Fused sums of `run` terms each, added in sequence. `dtype` must hold both operands."""
    width = _TILE_VECTORS * VECTOR_BYTES // np.dtype(dtype).itemsize

    def product(a: Array, b: Array, swapped: bool) -> Array:
        (count, rows, terms), columns = a.shape, b.shape[-1]
        padded = np.empty((count, rows + -rows % _TILE_ROWS, terms), dtype)
        padded[:, :rows], padded[:, rows:] = a, 0
        out = np.zeros((*padded.shape[:2], columns + -columns % width), dtype)
        panel = np.zeros((max(1, min(run, terms)), width), dtype)
        _multiply_into(out, padded, np.require(b, dtype, "CW"), panel)
        return out[:, :rows, :columns]

    return stacked_product(product, a, b)
