"""How far apart two vectors are, as logits or as directions. Vectors lie along the last axis."""

import numpy as np

from nnprec.numerics.arrays import Array

_LEAST_LOG = -700.0  # of a probability whose reciprocal float64 can still hold
_SMALL_KL = 1e-3  # above this, the plain sum's rounding errors are of no account
_SERIES = 1e-4  # below this, three terms give e^x - 1 - x more exactly than expm1(x) - x does


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def kl_divergence(log_p: Array, log_q: Array, error: Array) -> Array:
    """KL(p, q) in nats, where q's logits are p's plus `error`. A NaN makes it infinite.

    The terms of sum p (log p - log q) cancel, which leaves nothing of float32's 1e-12. With
    c = error - sum p error, it equals log(1 + sum p (e^c - 1 - c)), whose terms are all positive.
    """
    live = ~(log_p <= _LEAST_LOG)
    p = np.where(live, np.exp(log_p), 0.0)
    plain = (p * np.where(live, log_p - log_q, 0.0)).sum(-1)
    if (plain >= _SMALL_KL).all():
        return np.asarray(plain)
    error = np.where(live, error, 0.0)
    c = np.where(live, error - (p * error).sum(-1, keepdims=True), 0.0)
    excess = np.where(np.abs(c) < _SERIES, c * c / 2 * (1 + c / 3 + c * c / 12), np.expm1(c) - c)
    gained = np.exp(log_q, out=np.zeros_like(log_q), where=~live & (log_q > _LEAST_LOG))
    found = np.where(plain < _SMALL_KL, np.log1p((p * excess + gained).sum(-1)), plain)
    return np.where(np.isnan(found), np.inf, found)


def information(log_p: Array) -> Array:
    """KL(p, uniform): what logits of all zeros would lose."""
    terms = np.exp(log_p) * np.maximum(log_p, _LEAST_LOG)
    return np.asarray(np.fmax(terms.sum(-1) + np.log(log_p.shape[-1]), 0.0))


def cosine_distance(a: Array, b: Array) -> Array:
    """1 - cos, as |a/|a| - b/|b||^2 / 2.

    It is 0 between two zero vectors, 1 between one and any other, and 2, the most, for a NaN.
    """
    distance = ((_direction(a) - _direction(b)) ** 2).sum(-1) / 2
    distance = np.where((a.any(-1) != b.any(-1)) & ~np.isnan(distance), 1.0, distance)
    return np.asarray(np.fmin(distance, 2.0))


def _direction(x: Array) -> Array:
    peak = np.abs(x).max(-1, keepdims=True)
    x = x / np.where(peak == 0, 1.0, peak)  # so that no square leaves float64's range
    return np.asarray(x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1.0))
