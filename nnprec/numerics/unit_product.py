"""Matrix products as a GPU's matrix unit adds them, bit for bit.

The unit takes a block of exact products and the running sum c. With 2^E the largest of their
encoded powers of two, it cuts each toward zero to a multiple of 2^(E - F), adds them exactly, and
rounds once. float64 holds all of these exactly, and passes infinities and NaNs on by itself.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nnprec.numerics.arrays import Array, aligned, contiguous, result_shape, stacked_pair
from nnprec.numerics.jit import VECTOR_BYTES, bits, from_bits, inline, kernel
from nnprec.numerics.rounding import EXPONENT_BITS
from nnprec.numerics.rules import MatrixUnit

_LANES = VECTOR_BYTES // 8
_VECTORS = 4  # of sums that advance together
_COLUMNS = _VECTORS * _LANES
_TERMS = 64  # in a panel, which stays in the first cache. Every unit's block divides it.
_ROWS = 256  # that share one packing of the panel
_REACH = 2.0**500  # a power of two is kept within this, so that products of two stay finite
_RECIPROCAL = 2046 << 52  # less a power of two's bits, gives its reciprocal's


class Factor(NamedTuple):
    """One operand of a product. Subnormal values count with the power of two `least`."""

    values: Array
    least: Array | float  # one for all, or one for each value


class _Numbers(NamedTuple):
    """A unit, as the kernel takes it."""

    floor: float  # the least 2^E
    step: float  # 2^-F
    least: float  # the result's smallest normal value
    epsilon: float  # the result's last place at 1
    largest: float
    nearest: float  # 1 if the result is rounded to nearest, and 0 if toward zero


class _Vectors:
    """Writes vector instructions on float64 lanes."""

    def __init__(self, code: Any) -> None:
        self.code, self.type = code, ir.VectorType(ir.DoubleType(), _LANES)
        self._integers = ir.VectorType(ir.IntType(64), _LANES)

    def constant(self, value: float) -> Any:
        return ir.Constant(self.type, [value] * _LANES)

    def spread(self, scalar: Any) -> Any:
        first = self.code.insert_element(self.constant(0.0), scalar, cgutils.int32_t(0))
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), _LANES), None)
        return self.code.shuffle_vector(first, first, lanes)

    def call(self, name: str, x: Any) -> Any:
        kind = ir.FunctionType(self.type, [self.type])
        name = f"llvm.{name}.v{_LANES}f64"
        return self.code.call(cgutils.get_or_insert_function(self.code.module, kind, name), [x])

    def where(self, a: Any, relation: str, b: Any, then: Any, otherwise: Any) -> Any:
        return self.code.select(self.code.fcmp_ordered(relation, a, b), then, otherwise)

    def larger(self, a: Any, b: Any) -> Any:
        return self.where(a, ">", b, a, b)

    def power(self, x: Any, least: Any) -> Any:
        mask = ir.Constant(self._integers, [EXPONENT_BITS] * _LANES)
        binade = self.code.and_(self.code.bitcast(x, self._integers), mask)
        power, reach = (
            self.larger(self.code.bitcast(binade, self.type), least),
            self.constant(_REACH),
        )
        return self.where(power, "<", reach, power, reach)

    def reciprocal(self, power: Any) -> Any:
        whole = ir.Constant(self._integers, [_RECIPROCAL] * _LANES)
        flipped = self.code.sub(whole, self.code.bitcast(power, self._integers))
        return self.code.bitcast(flipped, self.type)

    def rounded(self, x: Any, unit: Any) -> Any:
        """To the unit's result. A zero is +0."""
        code, zero = self.code, self.constant(0.0)
        ulp = code.fmul(self.power(x, unit.least), unit.epsilon)
        places = code.fmul(x, self.reciprocal(ulp))
        whole = (self.call(name, places) for name in ("rint", "trunc"))
        x = code.fadd(code.fmul(self.where(unit.nearest, ">", zero, *whole), ulp), zero)
        infinite = code.fmul(x, self.constant(np.inf))
        return self.where(self.call("fabs", x), ">", unit.largest, infinite, x)


def _block(typing: Any, sums: Any, row: Any, panel: Any, start: Any, stop: Any, unit: Any) -> Any:
    """Adds the terms from `start` to `stop` to the sums, as one instruction of the unit does.

    `row` is (2, terms) and `panel` (2, terms, columns): the values, and then their powers of two.
    """

    def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
        lanes, parts = _Vectors(code), range(_VECTORS)
        sums, row, panel = (
            context.make_array(kind)(context, code, value).data
            for kind, value in zip(signature.args[:3], args[:3], strict=True)
        )
        unit = _Numbers(*map(lanes.spread, cgutils.unpack_tuple(code, args[5])))

        def vector_at(data: Any, part: int) -> Any:
            return code.gep(code.bitcast(data, lanes.type.as_pointer()), [cgutils.intp_t(part)])

        def folded(plane: int, initial: list[Any], combine: Any) -> list[Any]:
            totals = [cgutils.alloca_once_value(code, x) for x in initial]
            with cgutils.for_range(code, args[4], start=args[3]) as loop:
                k = code.add(loop.index, cgutils.intp_t(plane * _TERMS))
                left = lanes.spread(code.load(code.gep(row, [k])))
                right = code.gep(panel, [code.mul(k, cgutils.intp_t(_COLUMNS))])
                for j, total in enumerate(totals):
                    term = code.fmul(left, code.load(vector_at(right, j), align=8))
                    code.store(combine(code.load(total), term, j), total)
            return [code.load(total) for total in totals]

        def cut(term: Any, j: int) -> Any:
            return lanes.call("trunc", code.fmul(term, inverses[j]))

        c, zero = [code.load(vector_at(sums, j), align=8) for j in parts], lanes.constant(0.0)
        own = [lanes.where(x, "==", zero, unit.floor, lanes.power(x, unit.least)) for x in c]
        tops = folded(1, own, lambda top, power, j: lanes.larger(top, power))
        steps = [code.fmul(top, unit.step) for top in tops]
        inverses = [lanes.reciprocal(step) for step in steps]
        totals = folded(0, [*map(cut, c, parts)], lambda total, x, j: code.fadd(total, cut(x, j)))
        for j in parts:
            result = lanes.rounded(code.fmul(totals[j], steps[j]), unit)
            code.store(result, vector_at(sums, j), align=8)

    return numba.void(sums, row, panel, numba.intp, numba.intp, unit), generate


_add_block = intrinsic(_block)


@inline
def _pack(
    values: Array, powers: Array, factor: tuple[Array, Array], at: tuple[int, int, int], count: int
) -> None:
    """A part of one row. A zero has no power of two."""
    (source, leasts), (stack, row, start) = factor, at
    part, least = source[stack % len(source), row][start:], leasts[0, 0, 0]
    for j in range(count):
        values[j], powers[j] = part[j], least
    for j in range(count if leasts.size > 1 else 0):
        powers[j] = leasts[stack % len(leasts), row, start + j]
    for j in range(count):
        power = min(max(from_bits(bits(values[j]) & EXPONENT_BITS), powers[j]), _REACH)
        powers[j] = power if values[j] else 0.0


@kernel
def _multiply_into(
    out: Array,
    a: tuple[Array, Array],
    b: tuple[Array, Array],
    room: tuple[Array, Array, Array],
    block: int,
    unit: _Numbers,
) -> None:
    (rows, columns), terms, (packed, panel, sums) = out.shape[1:], a[0].shape[2], room
    for stack in range(len(out)):
        for top in range(0, rows, _ROWS):
            for start in range(0, terms, _TERMS):
                height, count = min(_ROWS, rows - top), min(_TERMS, terms - start)
                for i in range(height):
                    _pack(packed[i, 0], packed[i, 1], a, (stack, top + i, start), count)
                for left in range(0, columns, _COLUMNS):
                    used = min(_COLUMNS, columns - left)
                    for k in range(count):
                        _pack(panel[0, k], panel[1, k], b, (stack, start + k, left), used)
                    for i in range(height):
                        totals = out[stack, top + i][left:]
                        for j in range(used):
                            sums[i, j] = totals[j]
                    for k in range(0, count, block):
                        for i in range(height):
                            _add_block(sums[i], packed[i], panel, k, min(k + block, count), unit)
                    for i in range(height):
                        totals = out[stack, top + i][left:]
                        for j in range(used):
                            totals[j] = sums[i, j]


def unit_product(a: Factor, b: Factor, unit: MatrixUnit, start: Array | float = 0.0) -> Array:
    """start + a @ b with NumPy's broadcasting, in ascending order and with no promotion."""
    stack = np.broadcast_shapes(a.values.shape[:-2], b.values.shape[:-2])
    shape = (*stack, a.values.shape[-2], b.values.shape[-1])
    values = stacked_pair(a.values, b.values)
    if np.ndim(a.least) or np.ndim(b.least):
        leasts = stacked_pair(*(np.broadcast_to(x.least, x.values.shape) for x in (a, b)))
    else:
        leasts = np.full((1, 1, 1), a.least), np.full((1, 1, 1), b.least)
    out = np.broadcast_to(start, shape).reshape(result_shape(*values))
    swapped = out.shape[2] < min(_COLUMNS, out.shape[1])  # vectors run across the columns
    if swapped:
        out, values, leasts = out.mT, (values[1].mT, values[0].mT), (leasts[1].mT, leasts[0].mT)
    out, height = np.array(out, np.float64, order="C"), min(_ROWS, out.shape[1])
    narrow = np.float32 if values[1].dtype == np.float32 else np.float64  # spares weights a copy
    left = contiguous(values[0]), contiguous(leasts[0])
    right = contiguous(values[1], narrow), contiguous(leasts[1])
    room = (
        aligned((height, 2, _TERMS)),
        aligned((2, _TERMS, _COLUMNS), np.zeros),
        aligned((height, _COLUMNS), np.zeros),
    )
    _multiply_into(out, left, right, room, unit.terms, _numbers(unit))
    return (out.mT if swapped else out).reshape(shape)


def _numbers(unit: MatrixUnit) -> _Numbers:
    result = unit.result.format
    return _Numbers(
        floor=2.0**unit.least_exponent,
        step=2.0**-unit.fraction_bits,
        least=max(result.smallest_normal, 2.0**unit.least_exponent),
        epsilon=2.0 ** (1 - result.precision),
        largest=result.largest,
        nearest=float(not unit.result.directed),
    )
