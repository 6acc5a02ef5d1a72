"""Losses, each one number for a whole batch."""

from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import log_softmax


def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean over all elements."""
    errors = outputs - targets
    return (errors * errors).reshape(-1).mean()


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Classes lie along the last axis, and the mean is over all the others."""
    # A class that is ruled out by a logit of minus infinity adds nothing.
    terms = (probabilities > 0.0).select(probabilities * log_softmax(logits), 0.0)
    return -terms.sum().reshape(-1).mean()
