"""How large a dot product would be if its terms did not cancel."""

import numpy as np

from nnprec.numerics.arrays import Array, is_large_float32
from nnprec.numerics.float64 import product

_SLAB = 2**19  # of weights, whose squares the CPU's cache then holds
_MODERATE = 1e6


def _is_moderate(rows: Array) -> bool:
    """Whether float32 holds the squares of each row's larger values, and their products."""
    sizes = np.maximum(rows.max(-1, initial=0), -rows.min(-1, initial=0))
    return bool(((sizes == 0) | ((sizes > 1 / _MODERATE) & (sizes < _MODERATE))).all())


def term_sizes(a: Array, b: Array) -> Array:
    """sqrt(sum of (a b)^2), to a few digits."""
    quick = is_large_float32(b) and _is_moderate(a) and _is_moderate(b.mT)
    dtype = np.float32 if quick else np.float64
    squares = np.square(a, dtype=dtype)
    slabs = np.array_split(b, min(b.size // _SLAB + 1, max(b.shape[-1], 1)), -1)
    parts = [product(squares, np.square(slab, dtype=dtype), dtype) for slab in slabs]
    return np.asarray(np.sqrt(np.concatenate(parts, -1), dtype=np.float64))
