"""Resize, one axis after another. Its weights are constants of the layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nnprec.graph.tensor import Tensor
from nnprec.io.onnx.operators.registry import (
    Call,
    Ints,
    check_foldable,
    choose,
    operator,
    positions,
)
from nnprec.numerics.arrays import Array

_MAX_TAPS = 4096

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
    scale: float

    def sources(self, mode: str, start: float, end: float) -> Array:
        """Where each new position lies on the old axis."""
        at, last = positions(self.resized), self.length - 1
        centres = (at + 0.5) / self.scale - 0.5
        steps = max(self.resized - 1, 1)
        modes: dict[str, Array] = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (self.length - self.resized / self.scale) / 2,
            "pytorch_half_pixel": centres * (self.resized > 1),
            "tf_half_pixel_for_nn": centres + 0.5,
            "align_corners": at * last / steps,
            "asymmetric": at / self.scale,
            "tf_crop_and_resize": start * last
            + (at if self.resized > 1 else at + 0.5) * (end - start) * last / steps,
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
    call: Call,
) -> Tensor:
    if call.opset < 11:
        raise ValueError("it is supported from opset 11")
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(axes)
    outside = []
    for axis, region in zip(
        _targets(x, axes, scales, sizes, keep_aspect_ratio_policy), regions, strict=True
    ):
        at = axis.sources(coordinate_transformation_mode, *region)
        if np.array_equal(at, positions(axis.length)):
            continue
        if choose("mode", mode, "nearest", "linear", "cubic") == "nearest":
            # Runtimes place the points in float32, and that decides ties.
            nearest = _NEAREST[choose("nearest_mode", nearest_mode, *_NEAREST)](
                at.astype(np.float32)
            )
            x = x.take(call.indices(nearest.clip(0, axis.length - 1)), axis.index)
        else:
            kernel, reach = (_tent, 1) if mode == "linear" else (partial(_cubic, cubic_coeff_a), 2)
            squeeze = min(axis.scale, 1) if antialias else 1
            taps = _taps(at, math.ceil(reach / squeeze))
            weights = kernel(abs(taps - at) * squeeze)
            if exclude_outside:
                weights *= (taps >= 0) & (taps < axis.length)
            x = _blend(x, axis, taps, weights / weights.sum(0))
        if crops:
            outside.append(_along(x, axis, (at < 0) | (at > axis.length - 1)))
    for beyond in outside:
        x = call.indices(beyond).select(extrapolation_value, x)
    return x


def _targets(
    x: Tensor, axes: Ints, scales: Array | None, sizes: Ints | None, policy: str
) -> list[_Axis]:
    lengths = [x.shape[axis] for axis in axes]
    if sizes:
        ratios = [size / length for size, length in zip(sizes, lengths, strict=True)]
        if choose("the policy", policy, "stretch", "not_larger", "not_smaller") != "stretch":
            ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
            sizes = [math.floor(length * ratios[0] + 0.5) for length in lengths]
    elif scales is not None and scales.size:
        ratios = scales.tolist()
        sizes = [*map(int, np.array(lengths, np.float32) * scales.astype(np.float32))]
    else:
        raise ValueError("it has neither scales nor sizes")
    if min(sizes) < 1:
        raise ValueError(f"cannot resize to {list(sizes)}")
    return [_Axis(*fields) for fields in zip(axes, lengths, sizes, ratios, strict=True)]


def _tent(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    weights: Array = np.select([distance <= 1, distance < 2], [near, far])
    return weights


def _taps(at: Array, reach: int) -> Array:
    if 2 * reach > _MAX_TAPS:
        raise ValueError(f"its filter has {2 * reach:,} taps, and the limit is {_MAX_TAPS:,}")
    check_foldable(2 * reach, len(at))
    taps: Array = np.floor(at) + np.arange(1 - reach, 1 + reach)[:, None]
    return taps


def _along(x: Tensor, axis: _Axis, values: Array) -> Array:
    return np.expand_dims(values, tuple(range(1, x.ndim - axis.index)))


def _blend(x: Tensor, axis: _Axis, taps: Array, weights: Array) -> Tensor:
    builder = x.builder
    terms = (
        x.take(builder.literal(tap.clip(0, axis.length - 1), integer=True), axis.index)
        * builder.cast(builder.literal(_along(x, axis, weight)), "constant")
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(Tensor.__add__, terms)
