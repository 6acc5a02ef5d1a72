"""The two loops of variance summation: adding a rounding's error to the probes, and pricing it."""

import math

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, flat
from nnprec.numerics.draws import Stream, uniform_at
from nnprec.numerics.jit import kernel, statistic

_ENOUGH_DRAWS = 256


@kernel
def _disturb_into(out: Array, errors: Array, step: Array, key: int, start: int) -> None:
    for probe in range(len(out)):
        row, before = out[probe], errors[probe % len(errors)]
        for i in range(len(step)):
            known = 2 * abs(before[i]) < abs(step[i])
            flipped = uniform_at(key + probe * 0x9E3779B9, start + i) < 0.5
            row[i] = before[i] + (-step[i] if flipped and not known else step[i])


def disturb(errors: Array, step: Array, probes: int, stream: Stream) -> Array:
    """Adds a step's own error to each probe, with a random sign, so that the variances add.

    Where the error that arrives is too small to change which way the value rounds, as when tanh
    saturates, the step's error is no noise but known, and keeps its sign.
    """
    out = np.empty((probes, *step.shape))
    before = flat(errors).reshape(-1, step.size)
    _disturb_into(out.reshape(probes, -1), before, flat(step), *stream)
    return out


def with_random_signs(sizes: Array, probes: int, stream: Stream) -> Array:
    sizes = np.abs(sizes)
    return disturb(sizes, sizes, probes, stream) - sizes


@statistic
def _price(sensitivity: Array, step: Array, sums: Array, joined: bool) -> float:
    """Sums over positions before squaring, and over channels too if `joined`."""
    total = 0.0
    for draw in range(len(sensitivity)):
        slopes, errors = sensitivity[draw], step[draw % len(step)]
        for j in range(len(sums)):
            sums[j] = 0.0
        for position in range(len(errors)):
            for j in range(len(sums)):
                effect = slopes[position, j] * errors[position, j]
                sums[j] += effect if abs(effect) < math.inf else 0.0
        together = apart = 0.0
        for j in range(len(sums)):
            together += sums[j]
            apart += sums[j] * sums[j]
        total += together * together if joined else apart
    return total


def output_variance(node: Node, sensitivity: Array, step: Array, known: bool) -> float:
    """The variance at the outputs that an error arising at this node causes, over a batch.

    Noise adds value by value. A known error, such as a rounded weight's, is the same at every
    pixel or token, and is summed before it is squared. With few samples that estimate would be
    rough, so its channels are then taken as independent.
    """
    if node.size == 0:
        return 0.0
    probes, draws = len(sensitivity), sensitivity.size // node.size
    channels = node.shape[-1] if known and node.shape else node.size
    shape = (-1, node.size // channels, channels)
    joined = known and draws >= _ENOUGH_DRAWS
    slopes, errors = flat(sensitivity).reshape(shape), flat(step).reshape(shape)
    return _price(slopes, errors, np.empty(channels), joined) / probes
