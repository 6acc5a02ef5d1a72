"""Rounding to formats whose values share a scale: fp8, int8, the MX formats, nvfp4 and int4."""

import math
from dataclasses import replace

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream
from nnprec.numerics.formats import FLOAT32, ScaledFormat
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding

_FLOAT32 = Rounding(FLOAT32)
_MX_EXPONENT = 127  # an MX scale is a power of two with an 8-bit exponent


def outer_scale(format: ScaledFormat, peak: Array) -> Array:
    """The float32 scale that maps a tensor's or a channel's largest magnitude to the format's."""
    reach = format.element.largest * (format.block_scale.largest if format.block_scale else 1)
    scale = round_array(np.asarray(peak / reach), replace(_FLOAT32, saturate=True))
    return np.where(scale > 0, scale, 1.0)


def block_scales(values: Array, format: ScaledFormat, axis: int, outer: Array) -> Array:
    """Each value's scale: its block's, times the outer one. The last block may be short."""
    if not format.block:
        return outer
    length = values.shape[axis]
    starts = np.arange(0, length, format.block)
    peaks = np.maximum.reduceat(np.abs(values), starts, axis)
    if format.block_scale:
        wanted = peaks / format.element.largest / outer
        scales = round_array(wanted, Rounding(format.block_scale, saturate=True)) * outer
    else:
        exponents = np.frexp(peaks)[1] - math.frexp(format.element.largest)[1]
        scales = np.ldexp(1.0, np.clip(exponents, -_MX_EXPONENT, _MX_EXPONENT))
    scales = np.where(np.isfinite(peaks), scales, np.nan)
    return np.repeat(scales, np.diff(starts, append=length), axis)


def quantize(values: Array, element: Rounding, scales: Array, stream: Stream | None) -> Array:
    """Each value's rounded element times its scale, as the float32 that a kernel would see."""
    elements = round_array(values / np.where(scales == 0, 1.0, scales), element, stream)
    return round_array(elements * scales, _FLOAT32)
