"""Tables of positions, which are computed when a model is read."""

import math

import numpy as np

from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array

MAX_FOLDED = 2**27  # values in a tensor that is computed at import


def check_foldable(*lengths: int) -> None:
    if math.prod(lengths) > MAX_FOLDED:
        raise ValueError(
            f"it needs a table of {math.prod(lengths):,} values, and the limit is {MAX_FOLDED:,}"
        )


def positions(*shape: int) -> Array:
    """0, 1, 2... in the given shape."""
    check_foldable(*shape)
    return np.arange(math.prod(shape)).reshape(shape)


def indices(beside: Tensor, values: Array | int) -> Tensor:
    """An integer constant in another tensor's graph."""
    return beside.builder.literal(values, integer=True)
