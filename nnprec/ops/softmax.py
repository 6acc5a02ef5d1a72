"""The softmax family. The stable forms first subtract the largest value; the naive ones do not."""

from nnprec.graph.tensor import Axes, Tensor


def softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    powers = (x if naive else x - x.max(axes)).apply("exp")
    return powers / powers.sum(axes)


def log_softmax(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    if naive:
        return softmax(x, axes, naive=True).apply("log")
    shifted = x - x.max(axes)
    return shifted - logsumexp(shifted, axes, naive=True)


def logsumexp(x: Tensor, axes: Axes = -1, *, naive: bool = False) -> Tensor:
    """The reduced axes stay, with length 1."""
    if naive:
        return x.apply("exp").sum(axes).apply("log")
    largest = x.max(axes)
    return largest + logsumexp(x - largest, axes, naive=True)
