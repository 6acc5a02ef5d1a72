"""The one definition of significant digits."""

import numpy as np

from nnprec.numerics.arrays import Array


def relative_error(error_norm: Array | float, reference_norm: Array | float) -> Array:
    """0 where there is no error; infinite where there is one against an all-zero reference."""
    with np.errstate(all="ignore"):
        ratio = np.divide(error_norm, reference_norm)
    return np.where(np.equal(error_norm, 0), 0.0, np.where(np.isnan(ratio), np.inf, ratio))


def digits_of(error_norm: Array | float, reference_norm: Array | float, cap: float) -> Array:
    """-log10(|error| / |reference|), kept between 0 and the reference's own digits."""
    with np.errstate(divide="ignore"):
        kept: Array = np.clip(-np.log10(relative_error(error_norm, reference_norm)), 0, cap)
    return kept + 0.0  # never -0.0


def digits(error_norm: float, reference_norm: float, cap: float) -> float:
    return float(digits_of(error_norm, reference_norm, cap))
