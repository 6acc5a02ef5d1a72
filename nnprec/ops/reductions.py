"""Reductions and running totals that are no primitives. They work on the last axis."""

import math
from collections.abc import Sequence
from functools import reduce

from numpy.lib.array_utils import normalize_axis_tuple

from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.windows import pad


def joined_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with these axes as one, after the others."""
    axes = sorted(normalize_axis_tuple(axes, x.ndim))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    return x.transpose(*others, *axes).reshape(*(x.shape[axis] for axis in others), count)


def padded(x: Tensor, identity: float) -> Tensor:
    """An empty last axis gets the one value that the reduction should give."""
    return x if x.shape[-1] else pad(x, [(0, 1)], identity, first_axis=x.ndim - 1)


def product(x: Tensor, run: int = 2) -> Tensor:
    """Runs of factors are multiplied in sequence, and then runs of those products."""
    x = padded(x, 1).moveaxis(-1, 0)
    while x.shape[0] > 1:
        run = min(run, x.shape[0])
        x = pad(x, [(0, -x.shape[0] % run)], 1)
        x = reduce(Tensor.__mul__, (x[i::run] for i in range(run)))
    return x.moveaxis(0, -1)


def running_products(x: Tensor) -> Tensor:
    """A scan in log2(n) steps. A product of k factors has k - 1 roundings in any order."""
    x, stride = x.moveaxis(-1, 0), 1
    while stride < x.shape[0]:
        x = concat([x[:stride], x[stride:] * x[:-stride]], 0)
        stride *= 2
    return x.moveaxis(0, -1)
