"""The two loops of variance summation: adding a rounding's error to the probes, and pricing it."""

import math
from typing import NamedTuple

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, flat
from nnprec.numerics.draws import Stream, stream_key, uniform, uniform_at
from nnprec.numerics.formats import Format
from nnprec.numerics.jit import bits, from_bits, kernel, statistic
from nnprec.numerics.rounding import EXPONENT_BITS

_ENOUGH_DRAWS = 256
_NEARLY_EXACT = 1 / 32  # ulps
_GENERIC_ERROR = math.sqrt(1 / 12 * 16 / 15)  # ulps, with the nearly exact sixteenth set aside
_SLIGHT = 1 / 4  # ulps


class Trial(NamedTuple):
    """One rounding, tried on stand-ins."""

    error: Array
    rounded: Array
    offset: Array  # of the rounded value from the reference


@kernel
def _disturb_into(
    out: Array, sizes: Array, errors: Array, trial: Trial, ulps: tuple[float, float], draws: Stream
) -> None:
    (step, rounded, offset), (epsilon, smallest) = trial, ulps
    for probe in range(len(out)):
        row, before, key = out[probe], errors[probe % len(errors)], draws.key + probe * 0x9E3779B9
        for i in range(len(step)):
            ulp = max(from_bits(bits(rounded[i]) & EXPONENT_BITS) * epsilon, smallest)
            own, arriving = abs(step[i]), before[i]
            generic = (own > ulp * _NEARLY_EXACT) & (own < ulp / 2) & (own != ulp / 4)
            slight = abs(arriving) < ulp * _SLIGHT
            sizes[i] = size = ulp * _GENERIC_ERROR if generic & (not slight) else own
            noise = math.copysign(size, uniform_at(key, draws.start + i) - 0.5)
            snapped = offset[i] + np.rint((arriving - offset[i]) / ulp) * ulp
            added = arriving + (step[i] if 2 * abs(arriving) < own else noise)
            row[i] = snapped if generic & slight else added


def disturb(
    errors: Array, trial: Trial, nearest: Format | None, probes: int, stream: Stream
) -> tuple[Array, Array]:
    """Adds a step's own error to each probe, with a random sign, so that the variances add.

    Rounding to the `nearest` value of a format has the size ulp / sqrt(12), unless the trial shows
    few digits to lose: it was nearly exact, or half or a quarter of an ulp off, as sums of stored
    values are. Other steps have the size of their trial. Where the arriving error is too slight to
    change which way the value rounds, as when tanh saturates, the result is known, and no noise.
    Returns the probes and the sizes.
    """
    shape = trial.error.shape
    out, sizes = np.empty((probes, *shape)), np.empty(shape)
    before = flat(errors).reshape(-1, sizes.size)
    ulps = (2.0 ** (1 - nearest.precision), nearest.smallest) if nearest else (0.0, math.inf)
    flats = Trial(*map(flat, trial))
    _disturb_into(out.reshape(probes, -1), sizes.reshape(-1), before, flats, ulps, stream)
    return out, sizes


def with_random_signs(sizes: Array, probes: int, stream: Stream) -> Array:
    streams = (Stream(stream_key(stream.key, probe), stream.start) for probe in range(probes))
    return np.array([np.copysign(sizes, uniform(each, sizes.shape) - 0.5) for each in streams])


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
