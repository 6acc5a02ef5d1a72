"""Probes: errors with random signs, whose squares add up to the variances on average."""

import math
from typing import NamedTuple

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array, flat, spread
from nnprec.numerics.draws import Stream, gaussian, stream_key, word_at
from nnprec.numerics.float64 import erf
from nnprec.numerics.jit import kernel, statistic
from nnprec.numerics.native_product import Native
from nnprec.numerics.norms import rms_quantile
from nnprec.predict.roundings import LocalError

MOST_PROBES = 64  # each takes one bit of a random word
_ENOUGH_DRAWS = 256  # which give the square of a sum to sqrt(2 / 256) = 9%

TAIL = 0.025  # on each side of a 95% interval
# In digits. The rules are averages over a binade, and a layer's values do not fill one evenly.
_MODEL_ERROR = 0.015


class Probes(NamedTuple):
    """Some of a batch's probes. A sign depends on the seed, the step, the place and the probe."""

    numbers: range
    seed: int
    first: int  # the batch's first evaluation
    dtype: Native

    def disturbed(self, node: Node, errors: Array | None, own: LocalError) -> Array:
        """errors + mean +- std, as (probes, evaluations, *shape)."""
        shape = np.broadcast_shapes(own.mean.shape, own.std.shape)
        mean, std = (flat(spread(x, shape)) for x in own)
        out = np.empty((len(self.numbers), *shape), self.dtype)
        before = flat(np.empty(0) if errors is None else spread(errors, out.shape), self.dtype)
        draws = stream_key(self.seed, node.index, 2), self.first * node.size, self.numbers.start
        rows = out.reshape(len(out), -1)
        _disturb_into(
            rows,
            before.reshape(len(before) // max(len(mean), 1), len(mean)),
            mean,
            std,
            draws,
            np.empty(len(mean), np.int64),
        )
        return out

    def spread_out(self, node: Node, own: LocalError, normal: bool) -> Array:
        """mean + std z, for z normal or else uniform. Mere signs would give an error that has few
        values the same norm in every probe, and so an interval with no width.
        """
        streams = (
            Stream(stream_key(self.seed, node.index, 3, probe), self.first * node.size)
            for probe in self.numbers
        )
        z = np.array([gaussian(stream, own.std.shape) for stream in streams])
        z = z if normal else math.sqrt(3) * erf(z / math.sqrt(2))
        return np.asarray(own.mean + own.std * z, self.dtype)

    def orthogonal(self, node: Node, sizes: Array, offset: int, purpose: int) -> Array:
        """+-sizes, with signs from the columns of a Hadamard matrix, from `offset` on.

        If a sample has no more values than there are probes, the mean square is exact.
        """
        single = self._replace(numbers=range(purpose, purpose + 1), seed=~self.seed)
        signed = single.disturbed(node, None, LocalError(np.zeros(()), sizes))
        columns = (np.arange(node.size) + offset) % MOST_PROBES
        shared = np.bitwise_and.outer(np.array(self.numbers, "u1"), columns.astype("u1"))
        signs = np.where(np.bitwise_count(shared) % 2, -1, 1).astype(self.dtype)
        return np.asarray(signed * signs.reshape(-1, 1, *node.shape))


def needed_probes(values: int, affordable: int) -> int:
    """Orthogonal probes give the exact Jacobian once there are as many as values."""
    return min(affordable, 1 << max(values - 1, 0).bit_length())


@kernel
def _disturb_into(
    out: Array, errors: Array, mean: Array, std: Array, draws: tuple[int, int, int], words: Array
) -> None:
    key, start, first_probe = draws
    for i in range(len(words)):
        words[i] = word_at(key, start + i)
    for probe in range(len(out)):
        row, bit = out[probe], 63 - first_probe - probe
        for i in range(len(row)):
            row[i] = mean[i] + (std[i] if (words[i] >> bit) & 1 else -std[i])
        if len(errors):
            before = errors[probe]
            for i in range(len(row)):
                row[i] += before[i]


@statistic
def _squares(slopes: Array, errors: Array, sums: Array, joined: bool) -> float:
    """Sums over positions before squaring, and over channels too if `joined`."""
    total = 0.0
    for draw in range(len(slopes)):
        own_slopes, own_errors = slopes[draw], errors[draw % len(errors)]
        for j in range(len(sums)):
            sums[j] = 0.0
        for position in range(len(own_errors)):
            for j in range(len(sums)):
                effect = own_slopes[position, j] * own_errors[position, j]
                sums[j] += effect if abs(effect) < math.inf else 0.0
        together = apart = 0.0
        for j in range(len(sums)):
            together += sums[j]
            apart += sums[j] * sums[j]
        total += together * together if joined else apart
    return total


def output_variance(node: Node, slopes: Array, error: Array, draws: int = 0) -> float:
    """What an error at this node causes at the outputs, summed over probes and evaluations.

    Noise adds value by value: the sum of (slope x std)^2. A known error, such as a rounded
    weight's, is the same at every pixel or token, and is summed before it is squared. For that,
    give the `draws`: the probes times all samples. If they are few, the estimate would be rough,
    so the channels are then taken as independent.
    """
    if node.size == 0 or not (error.ndim or error):
        return 0.0
    channels = node.shape[-1] if draws and node.shape else node.size
    shape = (-1, node.size // channels, channels)
    joined = draws >= _ENOUGH_DRAWS
    error = spread(error, np.broadcast_shapes(error.shape, node.shape))
    return _squares(
        flat(slopes, slopes.dtype).reshape(shape),
        flat(error).reshape(shape),
        np.empty(channels),
        joined,
    )


def digit_offsets(errors: Array, references: Array, samples: int) -> tuple[Array, Array]:
    """How far below and above the prediction 95% of measurements should fall, by point.

    Each probe's squared error norm is one draw of what a measurement finds. A scaled chi-squared
    variable with the draws' mean and variance stands for their distribution.

    `errors` are norms as (points, probes, predicted samples), and `references` lacks the probes.
    They stand for `samples` in all.
    """
    probes, count = errors.shape[1:]
    with np.errstate(all="ignore"):
        squares, sizes = _parts(errors) * probes, _parts(references)
        # The measurement's own draw, and the prediction's doubt about its mean.
        draw = squares.var(1, ddof=1).sum(1)
        variance = draw * (count / samples + 1 / probes) * _student((probes - 1) * count) ** 2
        # The samples that were left out may differ from these.
        unequal = ((squares.mean(1) - sizes) ** 2).sum(1) * count / max(count - 1, 1)
        variance += unequal * (1 - count / samples) * (1 + 3 / count)
        degrees = np.clip(2 / np.nan_to_num(variance), 1, 1e12)
    below, above = (abs(np.log10(rms_quantile(degrees, x))) for x in (1 - TAIL, TAIL))
    return np.hypot(below, _MODEL_ERROR), np.hypot(above, _MODEL_ERROR)


def _student(degrees: int) -> float:
    """Student's quantile for `TAIL` over the normal one: few draws leave their spread in doubt."""
    return 1 + 1.21 / degrees + 1.44 / degrees**2 + 1.30 / degrees**3


def _parts(norms: Array) -> Array:
    """Each squared norm's part of its point's total."""
    axes = tuple(range(1, norms.ndim))
    squares = (norms / norms.max(axes, keepdims=True, initial=math.ulp(0))) ** 2
    return np.asarray(squares / squares.sum(axes, keepdims=True))
