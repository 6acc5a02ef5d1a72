"""Fourier transforms. Windows and mel matrices are constants, which `support.fold` computes."""

from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import VersionedCall, operator
from nnprec.frontends.shared.registry import Ints
from nnprec.graph.tensor import Tensor
from nnprec.ops.fourier import dft, real_inverse_dft
from nnprec.ops.windows import slide


@operator()
def DFT(
    x: Tensor,
    dft_length: Ints | None = None,
    axis: Ints | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: VersionedCall,
) -> Tensor:
    (along,) = [axis] if isinstance(axis, int) else axis or [1 if call.opset < 20 else -2]
    along = normalize_axis_index(along, x.ndim)
    if along == x.ndim - 1:
        raise ValueError("the last axis holds the real and imaginary parts, and is no signal")
    x, length = x.moveaxis(along, -2), x.shape[along]
    if inverse and onesided:
        (period,) = dft_length or [2 * (length - 1)]
        return real_inverse_dft(x, period).moveaxis(-2, along)
    (period,) = dft_length or [length]
    return dft(x, period, _bins(period, onesided), inverse=bool(inverse)).moveaxis(-2, along)


@operator()
def STFT(
    x: Tensor,
    frame_step: Ints,
    window: Tensor | None = None,
    frame_length: Ints | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.reshape(*x.shape, 1) if x.ndim == 2 else x  # as PyTorch writes a real signal
    (length,) = frame_length or (x.shape[1:2] if window is None else window.shape)
    frames = slide(x, [length], frame_step, [(0, 0)], [1]).mT
    if window is not None:
        frames = frames * window.reshape(length, 1)
    return dft(frames, length, _bins(length, onesided))


def _bins(period: int, onesided: int) -> int:
    return period // 2 + 1 if onesided else period
