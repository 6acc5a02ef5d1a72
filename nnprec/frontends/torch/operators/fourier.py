"""Fourier transforms and their windows. PyTorch splits all of `torch.fft` into three kernels."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.operators.movement import padded
from nnprec.frontends.torch.operators.registry import complex_operator, operator
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.complex import Complex, multilinear
from nnprec.ops.elementwise import PI, square_root
from nnprec.ops.fourier import fft, real_fft, real_inverse_fft
from nnprec.ops.indexing import pad, positions, with_length
from nnprec.ops.windows import halves, overlapped

_Either = Complex | Tensor
_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)  # PyTorch's normalisations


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
    return pad(window, [halves(n - window.shape[0])])


operator("hann_window")(partial(_cosine_window, (0.5, 0.5)))
operator("hamming_window")(partial(_cosine_window, (0.54, 0.46)))
operator("blackman_window")(partial(_cosine_window, (0.42, 0.5, 0.08)))
