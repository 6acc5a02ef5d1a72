"""Operators on complex tensors, which arrive and leave as `Complex`, and Fourier transforms."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators import linear, reductions
from nnprec.frontends.torch.operators.movement import padded
from nnprec.frontends.torch.operators.registry import BOTH, complex_operator, kernel_has, operator
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.numerics.rules import KernelArithmetic
from nnprec.ops.complex import Complex, Number, multilinear, parts
from nnprec.ops.elementwise import PI, is_nonzero, square_root
from nnprec.ops.fourier import fft, real_fft, real_inverse_fft
from nnprec.ops.indexing import pad, positions, with_length
from nnprec.ops.linear import einsum
from nnprec.ops.windows import overlapped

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
    empty_permuted new_empty_strided
    """.split()  # noqa: SIM905
)
# Their arguments that hold values, and not positions or sizes.
VALUES = frozenset(
    {"self", "a", "input", "other", "tensors", "src", "source", "values", "weight"}
    | {"value", "fill_value", "s"}
)

_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)  # PyTorch's normalisations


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


# Fourier transforms and their windows. PyTorch splits all of `torch.fft` into three kernels.


@complex_operator("_fft_c2c")
def complex_transform(x: Complex, axes: Sequence[int], scaling: int, forward: bool) -> Complex:
    for axis in axes:
        x = _along(x, axis, partial(fft, inverse=not forward))
    return x.each(_scale(scaling, math.prod(x.shape[axis] for axis in axes)))


@complex_operator("_fft_r2c")
def real_transform(x: Tensor, axes: Sequence[int], scaling: int, *_: Any, shape: Shape) -> Complex:
    *others, last = axes
    y = real_fft(x.moveaxis(last, -1), shape[last]).each(lambda part: part.moveaxis(-1, last))
    y = complex_transform(y, others, _UNSCALED, True)
    return y.each(_scale(scaling, math.prod(x.shape[axis] for axis in axes)))


@complex_operator("_fft_c2r")
def real_inverse(x: Complex, axes: Sequence[int], scaling: int, length: int) -> Tensor:
    *others, last = axes
    x = complex_transform(x, others, _UNSCALED, False).each(lambda part: part.moveaxis(last, -1))
    y = real_inverse_fft(x, length).moveaxis(-1, last)
    return _scale(scaling, math.prod(y.shape[axis] for axis in axes))(y)


@complex_operator("stft.center")
def centred_stft(x: _Either, n: int, *arguments: Any, shape: Shape) -> _Either:
    hop, length, window, center, mode, *rest = arguments
    if center:
        extend = partial(padded, amounts=(n // 2, n // 2), mode=mode, value=0)
        x = x.each(extend) if isinstance(x, Complex) else extend(x)
    return stft(x, n, hop, length, window, *rest, shape=shape)


@complex_operator("stft.default")
def stft(
    x: _Either,
    n: int,
    hop: int | None,
    length: int | None,
    window: _Either | None,
    normalized: bool,
    _: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
    *,
    shape: Shape,
) -> _Either:
    """The result is (batch, bins, frames). Its shape says whether it has only half the bins."""
    if align_to_window:
        raise ValueError("align_to_window is not supported")
    if return_complex is None:
        return_complex = isinstance(x, Complex) or isinstance(window, Complex)

    def windowed(signal: Tensor, weights: Tensor | None = None) -> Tensor:
        frames = signal.reshape(-1, signal.shape[-1], 1).windows((n,), (hop or n // 4,), (1,))
        frames = frames.reshape(*frames.shape[:2], n)
        return frames * _centred(signal, weights, length, n)

    spectra = fft(multilinear(windowed, [x] if window is None else [x, window]))
    bins = shape[-2 if return_complex else -3]
    y = spectra.each(lambda part: with_length(part, bins).mT)
    y = y.each(_scale(_BY_ROOT if normalized else _UNSCALED, n))
    return y if return_complex else y.pairs()


@complex_operator()
def istft(
    x: Complex,
    n: int,
    hop: int | None,
    length: int | None,
    window: _Either | None,
    center: bool,
    normalized: bool,
    _: bool | None,
    __: int | None,
    return_complex: bool,
    *,
    shape: Shape,
) -> _Either:
    """The windowed frames are added up, and divided by the sum of the window's squares."""
    if isinstance(window, Complex):
        raise ValueError("a complex window is not supported")
    spectra = x.each(lambda part: part.with_rank(3).mT)
    weights, start = _centred(x.real, window, length, n), n // 2 if center else 0

    def added(frames: Tensor) -> Tensor:
        total = overlapped(frames.reshape(*frames.shape[:2], 1, n), [hop or n // 4], [(0, 0)], [1])
        return total.reshape(*total.shape[:2])[:, start : start + shape[-1]]

    def signal(frames: Tensor) -> Tensor:
        frames = _scale(_BY_ROOT if normalized else _BY_LENGTH, n)(frames)
        envelope = added((weights * weights).broadcast_to((1, *frames.shape[1:])))
        return with_length(added(frames * weights) / envelope, shape[-1])

    if return_complex:
        return fft(spectra, inverse=True).each(signal)
    return signal(real_inverse_fft(spectra, n))


@operator()
def fft_fftfreq(n: int, spacing: float, *, call: Call) -> Tensor:
    return call.indices((positions(n) + n // 2) % n - n // 2) * (1 / (n * Fraction(spacing)))


@operator()
def fft_rfftfreq(n: int, spacing: float, *, call: Call) -> Tensor:
    return call.indices(positions(n // 2 + 1)) * (1 / (n * Fraction(spacing)))


def _cosine_window(
    weights: Sequence[float], length: int, periodic: bool = True, *own: float, call: Call
) -> Tensor:
    """a - b cos(t) + c cos(2 t), over one turn of t. The caller may give its `own` weights."""
    if length == 1:
        return call.builder.literal(1.0)
    first, *others = *own, *weights[len(own) :]
    angles = call.indices(positions(length)) * (2 * PI / (length if periodic else length - 1))
    terms: list[Tensor] = [
        (angles * k).apply("cos") * (x * (-1) ** k) for k, x in enumerate(others, 1)
    ]
    return reduce(Tensor.__add__, terms) + first


@operator()
def bartlett_window(length: int, periodic: bool = True, *, call: Call) -> Tensor:
    if length == 1:
        return call.builder.literal(1.0)
    span = length if periodic else length - 1
    return call.indices(span - abs(2 * positions(length) - span)) / span


def _along(x: Complex, axis: int, transform: Callable[[Complex], Complex]) -> Complex:
    y = transform(x.each(lambda part: part.moveaxis(axis, -1)))
    return y.each(lambda part: part.moveaxis(-1, axis))


def _scale(scaling: int, n: int) -> Callable[[Tensor], Tensor]:
    factor = square_root(Fraction(1, n)) if scaling == _BY_ROOT else Fraction(1, n)
    return lambda x: x if scaling == _UNSCALED else x * factor


def _centred(beside: Tensor, window: Tensor | None, length: int | None, n: int) -> Tensor:
    """A window, by default of ones, in the middle of a frame."""
    if window is None:
        window = beside.builder.literal(1.0).broadcast_to((length or n,))
    spare = n - window.shape[0]
    return pad(window, [(spare // 2, spare - spare // 2)])


operator("hann_window")(partial(_cosine_window, (0.5, 0.5)))
operator("hamming_window")(partial(_cosine_window, (0.54, 0.46)))
operator("blackman_window")(partial(_cosine_window, (0.42, 0.5, 0.08)))
