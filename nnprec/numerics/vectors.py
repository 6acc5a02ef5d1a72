"""Explicit vector instructions for matrix products, where the compiler's own would be slower.

Each works at the top left corner of the matrices that it is given, whose rows are contiguous.
"""

from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nnprec.numerics.jit import VECTOR_BYTES, VECTOR_REGISTERS

# A tile's sums fill three quarters of the vector registers.
TILE_VECTORS = 2
TILE_ROWS = VECTOR_REGISTERS * 3 // 4 // TILE_VECTORS
_ROWS_AHEAD = 4  # of a copy, which memory then has time to deliver


class _Matrix:
    """An argument, as the generated code addresses it. A row may be a number or a register."""

    def __init__(self, context: Any, code: Any, kind: Any, value: Any, lanes: int) -> None:
        self._code, self._array = code, context.make_array(kind)(context, code, value)
        self.vector = ir.VectorType(context.get_value_type(kind.dtype), lanes)
        self.rows = code.extract_value(self._array.shape, 0)

    def address(self, row: Any, column: Any) -> Any:
        code = self._code
        row, column = (cgutils.intp_t(i) if isinstance(i, int) else i for i in (row, column))
        offset = code.mul(row, code.extract_value(self._array.strides, 0))
        return code.gep(cgutils.pointer_add(code, self._array.data, offset), [column])

    def load(self, row: Any, part: int, vector: Any) -> Any:
        """Widened to this type of vector."""
        value = self._code.load(self._vector_at(row, part), align=1)
        return value if vector == self.vector else self._code.fpext(value, vector)

    def store(self, value: Any, row: Any, part: int) -> None:
        self._code.store(value, self._vector_at(row, part), align=1)

    def prefetch(self, row: Any, part: int) -> None:
        """It is harmless beyond the matrix's end."""
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(self._code.module, kind, "llvm.prefetch.p0")
        address = self._code.bitcast(self._vector_at(row, part), cgutils.voidptr_t)
        for_reading, into_second_level, as_data = map(cgutils.int32_t, (0, 2, 1))
        self._code.call(function, [address, for_reading, into_second_level, as_data])

    def _vector_at(self, row: Any, part: int) -> Any:
        address = self.address(row, part * self.vector.count)
        return self._code.bitcast(address, self.vector.as_pointer())


def _matrices(context: Any, code: Any, signature: Any, args: Sequence[Any]) -> list[_Matrix]:
    """The arguments that are arrays, in vectors of as many lanes as the first one's."""
    lanes = VECTOR_BYTES * 8 // signature.args[0].dtype.bitwidth
    arrays = (x for x in zip(signature.args, args, strict=True) if hasattr(x[0], "ndim"))
    return [_Matrix(context, code, kind, value, lanes) for kind, value in arrays]


def _shuffled(code: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    chosen = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), [*lanes])
    return code.shuffle_vector(a, b, chosen)


def _multiply_tile(typing: Any, out: Any, a: Any, panel: Any, count: Any, adds: Any) -> Any:
    """out = a[:, :count] @ panel[:count], or += if it `adds`. A short `a` repeats its last row."""

    def generate(context: Any, code: Any, signature: Any, args: Any) -> None:
        result, left, right = _matrices(context, code, signature, args)
        vector, parts, rows = result.vector, range(TILE_VECTORS), range(TILE_ROWS)
        name = f"llvm.fma.v{vector.count}f{out.dtype.bitwidth}"
        kind, zero = ir.FunctionType(vector, [vector] * 3), ir.Constant(vector, None)
        fma = cgutils.get_or_insert_function(code.module, kind, name)
        last = code.sub(left.rows, cgutils.intp_t(1))
        clamped = [
            code.select(code.icmp_signed("<", last.type(i), last), last.type(i), last) for i in rows
        ]
        sums = {(i, j): cgutils.alloca_once_value(code, zero) for i in rows for j in parts}
        for i, j in sums:
            result.prefetch(i, j)
        with cgutils.for_range(code, args[3]) as loop:
            terms = [right.load(loop.index, j, vector) for j in parts]
            for i in rows:
                value = code.load(left.address(clamped[i], loop.index))
                factor = code.insert_element(zero, value, cgutils.int32_t(0))
                factor = _shuffled(code, factor, zero, [0] * vector.count)
                for j in parts:
                    total = code.call(fma, [factor, terms[j], code.load(sums[i, j])])
                    code.store(total, sums[i, j])
        with code.if_then(args[4]):
            for (i, j), total in sums.items():
                code.store(code.fadd(result.load(i, j, vector), code.load(total)), total)
        for (i, j), total in sums.items():
            result.store(code.load(total), i, j)

    return numba.void(out, a, panel, numba.intp, numba.boolean), generate


def _copy_row(typing: Any, target: Any, source: Any) -> Any:
    """As wide as a tile."""

    def generate(context: Any, code: Any, signature: Any, args: Any) -> None:
        to, of = _matrices(context, code, signature, args)
        for part in range(TILE_VECTORS):
            of.prefetch(_ROWS_AHEAD, part)
            to.store(of.load(0, part, to.vector), 0, part)

    return numba.void(target, source), generate


def _transpose_square(typing: Any, target: Any, source: Any) -> Any:
    """As wide as a vector. Interleaving row i with row i + n / 2, log2(n) times, transposes."""

    def generate(context: Any, code: Any, signature: Any, args: Any) -> None:
        to, of = _matrices(context, code, signature, args)
        lanes, half = to.vector.count, to.vector.count // 2
        order = [lane + side for lane in range(lanes) for side in (0, lanes)]
        rows = [of.load(i, 0, to.vector) for i in range(lanes)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [_shuffled(code, *x, at) for x in pairs for at in (order[:lanes], order[lanes:])]
        for i, row in enumerate(rows):
            of.prefetch(lanes + i, 0)
            to.store(row, i, 0)

    return numba.void(target, source), generate


multiply_tile = intrinsic(_multiply_tile)
copy_row = intrinsic(_copy_row)
transpose_square = intrinsic(_transpose_square)
