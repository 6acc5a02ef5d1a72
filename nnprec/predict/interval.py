"""The range in which 95% of measurements should fall.

Each probe's squared error norm is one draw of what a measurement finds. A scaled chi-squared
variable with the draws' mean and variance stands for their distribution.
"""

import math

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.chi_squared import rms_quantile

_TAIL = 0.025
# In digits. The rules are averages over a binade, and a layer's values do not fill one evenly.
_MODEL_ERROR = 0.015


def digit_offsets(errors: Array, references: Array, samples: int) -> tuple[Array, Array]:
    """How far below and above the prediction the interval's ends lie, by point.

    `errors` are norms as (points, probes, predicted samples), and `references` lacks the probes.
    They stand for `samples` in all.
    """
    probes, count = errors.shape[1:]
    with np.errstate(all="ignore"):
        squares, sizes = _parts(errors) * probes, _parts(references)
        # The measurement's own draw, and the prediction's doubt about its mean.
        draw = squares.var(1, ddof=1).sum(1)
        variance = draw * (count / samples + 1 / probes)
        # The samples that were left out may differ from these.
        unequal = ((squares.mean(1) - sizes) ** 2).sum(1) * count / max(count - 1, 1)
        variance += unequal * (1 - count / samples) * (1 + 3 / count)
        degrees = np.clip(2 / np.nan_to_num(variance), 1, 1e12)
    below, above = (abs(np.log10(rms_quantile(degrees, x))) for x in (1 - _TAIL, _TAIL))
    return np.hypot(below, _MODEL_ERROR), np.hypot(above, _MODEL_ERROR)


def _parts(norms: Array) -> Array:
    """Each squared norm's part of its point's total."""
    axes = tuple(range(1, norms.ndim))
    squares = (norms / norms.max(axes, keepdims=True, initial=math.ulp(0))) ** 2
    return np.asarray(squares / squares.sum(axes, keepdims=True))
