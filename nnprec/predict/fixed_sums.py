"""The error of a dot product in a fixed-point accumulator.

Sums of values on its grid are exact, so only each nonzero product is rounded. Their errors add.
"""

import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import product
from nnprec.numerics.rules import Accumulator
from nnprec.predict.roundings import LocalError, grid_moments, rounding_error


def fixed_dot_error(a: Array, b: Array, y: Array, rule: Accumulator, step: float) -> LocalError:
    """`step` is that of the exact products, or 0 if it is not known."""
    format = rule.rounding.format
    ulp, count = format.smallest, product(np.abs(np.sign(a)), np.abs(np.sign(b)))
    upward, outward, variance = grid_moments(rule.rounding.mode, step / ulp)
    # A fused step rounds the running total, whose sign stands for each one's.
    signs = count * np.sign(y) if rule.fused else product(np.sign(a), np.sign(b)) * bool(outward)
    variances = count * variance
    if not rule.rounding.directed:  # a product under half a last place is lost, and no more
        variances = np.minimum(variances, product(a * a, b * b) / ulp**2)
    mean = (upward * count + outward * signs) * ulp
    beyond = (y > format.largest) | (y < format.lowest)
    if beyond.any():
        mean = np.where(beyond, rounding_error(y, rule.rounding).mean, mean)
    return LocalError(mean, np.sqrt(variances) * ulp)
