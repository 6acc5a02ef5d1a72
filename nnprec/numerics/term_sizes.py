"""How large a dot product would be if its terms did not cancel."""

import numpy as np

from nnprec.numerics.arrays import Array, is_large_float32
from nnprec.numerics.float64 import product
from nnprec.numerics.norms import peak

_SLAB = 2**19  # of weights, whose squares the CPU's cache then holds
_MODERATE = 1e6


def term_sizes(a: Array, b: Array) -> Array:
    """sqrt(sum of (a b)^2), to a few digits."""
    sizes = (peak(a), peak(b)) if is_large_float32(b) else (0.0,)
    dtype = np.float32 if all(1 / _MODERATE < x < _MODERATE for x in sizes) else np.float64
    squares = np.square(a, dtype=dtype)
    slabs = np.array_split(b, min(b.size // _SLAB + 1, max(b.shape[-1], 1)), -1)
    parts = [product(squares, np.square(slab, dtype=dtype), dtype) for slab in slabs]
    return np.asarray(np.sqrt(np.concatenate(parts, -1), dtype=np.float64))
