"""Resizing, sampling at computed points, and Fourier transforms.

Kernels compute a resized axis's coordinates in floating point, and on a long axis their rounding
costs far more than the blending does. So they are steps of the layer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nnprec.frontends.onnx.operators.registry import VersionedCall, operator
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.ops.fourier import dft, real_inverse_dft
from nnprec.ops.indexing import on_axis, positions
from nnprec.ops.resampling import affine_grid, grid_sample, resample
from nnprec.ops.windows import slide

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    index: int
    length: int
    resized: int
    ratio: Fraction  # the scale, which the rounding of `resized` to a whole number does not change

    def scale(self, call: Call) -> Tensor:
        return _quotient(*self.ratio.as_integer_ratio(), call)

    def sources(self, mode: str, start: float, end: float, call: Call) -> Tensor:
        """Where each new position lies on the old axis."""
        at, scale = call.builder.literal(positions(self.resized)), self.scale(call)
        last, steps = self.length - 1, max(self.resized - 1, 1)
        centres = (at + 0.5) / scale - 0.5
        first = call.builder.literal(start)
        modes = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (self.length - self.resized / scale) / 2,
            "pytorch_half_pixel": centres if self.resized > 1 else at,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "align_corners": at * _quotient(last, steps, call),
            "asymmetric": at / scale,
            "tf_crop_and_resize": first * last
            + (at if self.resized > 1 else at + 0.5) * (end - first) * last / steps,
        }
        return modes[choose("coordinate_transformation_mode", mode, *modes)]


@operator()
def Resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    call: VersionedCall,
) -> Tensor:
    if call.opset < 11:
        raise ValueError("it is supported from opset 11")
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(axes)
    outside = []
    for axis, (start, end) in zip(
        _targets(x, axes, scales, sizes, keep_aspect_ratio_policy), regions, strict=True
    ):
        at = axis.sources(coordinate_transformation_mode, start, end, call)
        exact = call.known(at)
        if np.array_equal(exact, positions(axis.length)):
            continue
        if choose("mode", mode, "nearest", "linear", "cubic") == "nearest":
            # Runtimes place the points in float32, and that decides ties.
            rounded = _NEAREST[choose("nearest_mode", nearest_mode, *_NEAREST)]
            nearest = rounded(exact.astype(np.float32)).clip(0, axis.length - 1)
            x = x.take(call.indices(nearest), axis.index)
        else:
            shrink = (axis.ratio, axis.scale(call)) if antialias and axis.ratio < 1 else None
            cubic = cubic_coeff_a if mode == "cubic" else None
            x = resample(x, axis.index, at, cubic, shrink, inside=bool(exclude_outside))
        if crops:
            outside.append(
                on_axis(x, axis.index, call.indices((exact < 0) | (exact > axis.length - 1)))
            )
    for beyond in outside:
        x = beyond.select(extrapolation_value, x)
    return x


def _targets(
    x: Tensor, axes: Ints, scales: Array | None, sizes: Ints | None, policy: str
) -> list[_Axis]:
    lengths = [x.shape[axis] for axis in axes]
    if sizes:
        ratios = [Fraction(size, length) for size, length in zip(sizes, lengths, strict=True)]
        if choose("the policy", policy, "stretch", "not_larger", "not_smaller") != "stretch":
            ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
            sizes = [math.floor(length * ratios[0] + 0.5) for length in lengths]
    elif scales is not None and scales.size:
        ratios = [*map(Fraction, scales.tolist())]
        sizes = [*map(int, np.array(lengths, np.float32) * scales.astype(np.float32))]
    else:
        raise ValueError("it has neither scales nor sizes")
    if min(sizes) < 1:
        raise ValueError(f"cannot resize to {list(sizes)}")
    return [_Axis(*fields) for fields in zip(axes, lengths, sizes, ratios, strict=True)]


def _quotient(a: int, b: int, call: Call) -> Tensor:
    """a / b as a step of the graph, so that `verify` lets kernels round it in other ways."""
    return call.builder.literal(a) / call.builder.literal(b)


@operator()
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = choose("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    padding = choose("padding_mode", padding_mode, "zeros", "border", "reflection")
    return grid_sample(x, grid, mode, padding, corners=bool(align_corners))


@operator()
def AffineGrid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    return affine_grid(theta, [*size[2:]], corners=bool(align_corners))


# Fourier transforms. Windows and mel matrices are constants, which `support.fold` computes.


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
