"""The softmax family. The stable forms first subtract the largest value; the naive ones do not."""

import math

from nnprec.graph.nodes import Trait
from nnprec.graph.tensor import Axes, Tensor


def softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    powers = (x if naive else x - x.max(axes)).apply("exp")
    traits = Trait.PROBABILITY | (Trait.NAIVE if naive else Trait.NONE)
    return x.builder.mark(powers / powers.sum(axes), traits)


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """A query that may see no key gets zeros."""
    blind = scores.max().apply("equal", scores.builder.literal(-math.inf))
    return blind.select(0.0, softmax(blind.select(0.0, scores)))


def log_softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    if naive:
        return softmax(x, axes, naive=True).apply("log")
    shifted = x - x.max(axes)
    return shifted - _log_of_sum(shifted, axes)


def logsumexp(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    """The reduced axes stay, with length 1."""
    if naive:
        return x.builder.mark(_log_of_sum(x, axes), Trait.NAIVE)
    largest = x.max(axes)
    return largest + _log_of_sum(x - largest, axes)


def _log_of_sum(x: Tensor, axes: Axes) -> Tensor:
    return x.apply("exp").sum(axes).apply("log")
