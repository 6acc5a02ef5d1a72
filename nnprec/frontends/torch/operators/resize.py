"""Interpolation, one axis after another. Kernels place the points in floating point, as here."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import CHANNELS_LAST
from nnprec.frontends.torch.operators.devices import stored_on
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.positions import positions
from nnprec.ops.resampling import resample
from nnprec.precision.modes import CPU

_SMALL_IMAGE = 128  # its height plus its width


def _nearest(kernel: str, x: Tensor, _: Any, *scales: Any, shape: Shape, call: Call) -> Tensor:
    """PyTorch's kernel says which position each new one copies."""
    for axis, scale in _by_axis(x, scales):
        line = torch.arange(x.shape[axis], dtype=torch.float32).reshape(1, 1, -1)
        sources = getattr(torch.ops.aten, kernel)(line, [shape[axis]], scale)
        x = x.take(call.indices(sources.numpy().ravel()), axis)
    return x


def _blended(
    cubic: float | None,
    antialias: bool,
    x: Tensor,
    _: Any,
    align_corners: bool,
    *scales: Any,
    shape: Shape,
    layout: str,
    call: Call,
) -> Tensor:
    if x.integer:
        raise ValueError("it is supported only on floating-point values")
    # A CPU has a table of weights in the tensor's type, unless it works on all channels at once.
    small = x.ndim == 4 and sum(shape[2:]) <= _SMALL_IMAGE
    at_once = cubic is None and (small or (layout == CHANNELS_LAST and x.shape[1] > 3))
    store = stored_on() if at_once else stored_on(CPU)
    for axis, scale in _by_axis(x, scales):
        old, new = x.shape[axis], shape[axis]
        if old == new and (cubic is None or not scale or antialias):
            continue
        if align_corners:
            step = Fraction(old - 1, new - 1) if new > 1 else Fraction(0)
        else:
            step = 1 / Fraction(scale) if scale else Fraction(old, new)
        at, stride = call.builder.literal(positions(new)), call.builder.scalar(step)
        at = at * stride if align_corners and not antialias else (at + 0.5) * stride - 0.5
        shrink = (1 / step, 1.0 / stride) if antialias and step > 1 else None
        x = resample(x, axis, at, cubic, shrink, inside=antialias, store=store)
    return x


def _by_axis(x: Tensor, scales: Sequence[Any]) -> list[tuple[int, float | None]]:
    """The scales come as one list, or as an argument each."""
    if isinstance(scales[0], tuple):
        scales = scales[0]
    return [*enumerate(scales if any(scales) else [None] * (x.ndim - 2), 2)]


for _stem in ("upsample_nearest", "_upsample_nearest_exact"):
    operator(f"{_stem}1d", f"{_stem}2d", f"{_stem}3d")(partial(_nearest, f"{_stem}1d"))
operator("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    partial(_blended, None, False)
)
operator("upsample_bicubic2d")(partial(_blended, -0.75, False))
operator("_upsample_bilinear2d_aa")(partial(_blended, None, True))
operator("_upsample_bicubic2d_aa")(partial(_blended, -0.5, True))
