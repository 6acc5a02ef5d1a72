"""Scaled dot-product attention, on (batch, heads, length, width)."""

import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnprec.graph.tensor import Tensor
from nnprec.ops.activations import softmax
from nnprec.ops.elementwise import square_root
from nnprec.ops.indexing import indices
from nnprec.ops.linear import matmul


def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    """Keys and values may have fewer heads than the queries, which then share them in groups."""
    scores = attention_scores(q, k)
    return weighted_values(softmax(without_future(scores) if causal else scores), v)


def fused_attention(scores: Tensor, v: Tensor) -> Tensor:
    return attention_and_logsumexp(scores, v)[0]


def attention_and_logsumexp(scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """As flash kernels do, it multiplies by exp(score - largest), and divides by their sum last.

    A query that may see no key gets zeros.
    """
    largest = scores.max()
    blind = largest.apply("equal", scores.builder.literal(-math.inf))
    shift = blind.select(0.0, largest)
    powers = (scores - shift).apply("exp")
    weighted, total = weighted_values(powers, v), blind.select(1.0, powers.sum())
    return weighted / total, shift + total.apply("log")


def attention_scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    return head_products(q, k) * score_factor(q, scale)


def head_products(q: Tensor, k: Tensor) -> Tensor:
    """Of each row of q with each of k, whose heads may be shared."""
    return matmul(q, _share_heads(k, q.shape[-3]).mT)


def score_factor(q: Tensor, scale: float | None) -> Tensor:
    factor = square_root(Fraction(1, q.shape[-1])) if scale is None else scale
    return q.builder.scalar(factor, "scale")


def capped(scores: Tensor, limit: float) -> Tensor:
    """limit tanh(scores / limit). A limit of 0 stands for none."""
    return (scores / limit).apply("tanh") * limit if limit > 0 else scores


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A boolean mask keeps the scores where it is true; any other is added to them."""
    return mask.select(scores, scores.builder.literal(-math.inf)) if mask.integer else scores + mask


def without_future(scores: Tensor) -> Tensor:
    """Query i sees the keys up to i."""
    *_, queries, keys = scores.shape
    line = (np.arange(queries + keys - 1) < queries).astype(float)
    triangle = sliding_window_view(line, keys)[::-1]  # as numpy.tri, but a view of that one line
    return masked(scores, indices(scores, triangle))


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return matmul(weights, _share_heads(v, weights.shape[-3]))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, length, heads x width) to (batch, heads, length, width)."""
    batch, length, features = x.shape
    if heads < 1 or features % heads:
        raise ValueError(f"{features} features do not split into {heads} heads")
    return x.reshape(batch, length, heads, features // heads).moveaxis(2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.moveaxis(1, 2).reshape(batch, length, heads * width)


def _share_heads(x: Tensor, heads: int) -> Tensor:
    batch, (own, *rest) = x.shape[:-3], x.shape[-3:]
    if own == heads or heads == 1:
        return x
    if heads % own:
        raise ValueError(f"{heads} query heads cannot share {own} key and value heads")
    repeated = x.reshape(*batch, own, 1, *rest).broadcast_to((*batch, own, heads // own, *rest))
    return repeated.reshape(*batch, heads, *rest)
