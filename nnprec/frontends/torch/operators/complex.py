"""Operators on complex tensors, which arrive and leave as `Complex`."""

from collections.abc import Sequence
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators import linear, reductions
from nnprec.frontends.torch.operators.registry import BOTH, complex_operator, kernel_has
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops.complex import Complex, Number, multilinear, parts
from nnprec.ops.elementwise import is_nonzero
from nnprec.ops.linear import einsum

_Either = Complex | Tensor

# The operators that only move or add values, and so treat the two parts alike.
PART_BY_PART = frozenset(
    """
    view view_as reshape reshape_as unsafe_view flatten unflatten squeeze unsqueeze view_of
    split_dim collapse_view expand expand_as broadcast_to broadcast_in_dim permute transpose
    swapaxes swapdims mT t numpy_T slice select flip rev split split_with_sizes unsafe_split chunk
    unsafe_chunk tensor_split unbind cat concat concatenate stack repeat slice_scatter
    select_scatter constant_pad_nd pad as_strided as_strided_scatter diagonal diagonal_scatter
    unfold roll pixel_shuffle pixel_unshuffle copy embedding take index_select gather index
    unsafe_index index_put unsafe_index_put masked_put masked_scatter masked_fill index_copy
    index_add scatter_add tril triu where neg sum mean cumsum full full_like new_full fill
    scalar_tensor zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided
    empty_permuted new_empty_strided efficientzerotensor slice_backward select_backward put
    masked_scatter_backward
    """.split()  # noqa: SIM905
)
# Their arguments that hold values, and not positions or sizes.
VALUES = frozenset(
    {"self", "a", "input", "other", "tensors", "src", "source", "values", "weight"}
    | {"value", "fill_value", "s", "grad_output"}
)


def part_of(x: Any, imaginary: bool) -> Any:
    """Of one of those arguments."""
    if isinstance(x, tuple):
        return tuple(part_of(each, imaginary) for each in x)
    x = Complex.of(x) if isinstance(x, Tensor | Complex) else complex(x or 0)
    return x.imag if imaginary else x.real


@complex_operator("complex")
def joined(real: Tensor, imag: Tensor, *, shape: Shape) -> Complex:
    return Complex(real, imag).each(lambda x: x.broadcast_to(shape))


@complex_operator()
def to(x: _Either, *, is_complex: bool, call: Call) -> _Either:
    """A real type takes the real part."""
    if call.dtype == bool:
        return is_nonzero(abs(x))
    return Complex.of(x) if is_complex else real(x)


@complex_operator("ones", "ones_like", "new_ones")
def ones(*_: Any, shape: Shape, is_complex: bool, call: Call) -> _Either:
    return to(call.builder.literal(1.0).broadcast_to(shape), is_complex=is_complex, call=call)


@complex_operator()
def real(x: _Either) -> Tensor:
    return x.real if isinstance(x, Complex) else x


@complex_operator()
def imag(x: Complex) -> Tensor:
    return x.imag


@complex_operator("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(x: _Either) -> _Either:
    return x.conjugate() if isinstance(x, Complex) else x


@complex_operator("resolve_conj", "resolve_neg")
def resolved(x: _Either) -> _Either:
    return x


@complex_operator("_neg_view")
def negated(x: _Either) -> _Either:
    return x.each(Tensor.__neg__) if isinstance(x, Complex) else -x


@complex_operator("abs")
def magnitude(x: Complex) -> Tensor:
    """Kernels call hypot, in which no square overflows or vanishes."""
    kernel_has(x.real, KernelArithmetic(steps="float64"), *BOTH)
    return abs(x)


@complex_operator()
def angle(x: _Either) -> Tensor:
    return Complex.of(x).angle()


@complex_operator()
def sgn(x: Complex) -> Complex:
    size = magnitude(x)
    return x.each(lambda part: size.apply("equal", 0).select(0.0, part / size))


@complex_operator("linalg_vector_norm", "norm")
def vector_norm(x: Complex, order: float | None, axes: Any = None, *_: Any) -> Tensor:
    return reductions.vector_norm(abs(x), order, axes)


@complex_operator("add", "prims::add")
def add(a: Number, b: Number, alpha: complex = 1, *, shape: Shape, call: Call) -> Complex:
    a, b = _as_complex(a, call), _as_complex(b, call)
    b = b if alpha == 1 else mul(b, alpha)
    return joined(a.real + b.real, a.imag + b.imag, shape=shape)


@complex_operator("sub", "prims::sub")
def sub(a: Number, b: Number, alpha: complex = 1, *, shape: Shape, call: Call) -> Complex:
    return add(a, b, -alpha, shape=shape, call=call)


@complex_operator()
def rsub(a: Number, b: Number, alpha: complex = 1, *, shape: Shape, call: Call) -> Complex:
    return sub(b, a, alpha, shape=shape, call=call)


@complex_operator("mul", "prims::mul")
def mul(a: Number, b: Number) -> Complex:
    return multilinear(lambda x, y: x * y, [a, b])


@complex_operator()
def div(a: Number, b: Number, *, call: Call) -> Complex:
    a, (divisor, imaginary) = _as_complex(a, call), parts(b)
    if divisor is not None and imaginary is None:
        return a.each(lambda part: part / divisor)
    return a / _as_complex(b, call)


@complex_operator()
def reciprocal(x: Complex, *, call: Call) -> Complex:
    return div(1.0, x, call=call)


@complex_operator()
def square(x: Complex) -> Complex:
    return x * x


@complex_operator()
def sqrt(x: Complex) -> Complex:
    return x.power(0.5)


@complex_operator("pow")
def power(x: Number, exponent: Number, *, call: Call) -> Complex:
    x = _as_complex(x, call)
    if not isinstance(exponent, int | float):
        return mul(x.log(), exponent).exp()
    return x * x if exponent == 2 else x.power(exponent)


@complex_operator("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Complex, b: Complex) -> Complex:
    return multilinear(linear.matmul, [a, b])


@complex_operator()
def vdot(a: Complex, b: Complex) -> Complex:
    return matmul(a.conjugate(), b)


@complex_operator("linear")
def dense(x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    y = multilinear(lambda a, b: linear.dense(a, b, None), [x, weight])
    return y if bias is None else Complex(y.real + bias.real, y.imag + bias.imag)


@complex_operator("einsum")
def contraction(equation: str, operands: Sequence[_Either]) -> Complex:
    return multilinear(lambda *factors: einsum(equation, factors), operands)


def _as_complex(x: Number, call: Call) -> Complex:
    if isinstance(x, Complex | Tensor):
        return Complex.of(x)
    return Complex(call.builder.scalar(float(x.real)), call.builder.scalar(float(x.imag)))


complex_operator("view_as_complex")(Complex.from_pairs)
complex_operator("view_as_real")(Complex.pairs)
complex_operator("polar")(Complex.polar)
complex_operator("exp")(Complex.exp)
complex_operator("log")(Complex.log)
