"""Outputs that are used as whole vectors, logits and embeddings, and whether they still work.

Digits cannot tell. An error that all of a vector's logits share costs digits and changes no
probability, and logits of 100 +- 1 can keep two digits and mean nothing. So their loss, the KL
divergence or 1 - cos, is held against that of a vector of zeros, which says nothing at all.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np

from nnprec.engine.model import OutputKind
from nnprec.harm import MOST_KL, SMALL
from nnprec.measure.errors import Estimate, Groups
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.norms import cosine_distance, information, kl_divergence, softmax
from nnprec.reference.judged import JudgedValues
from nnprec.reference.masks import VANISHING
from nnprec.results import Band, Health, LayerResult

_CHUNK = 2**16  # values at a time, to stay in the CPU's cache whatever the vocabulary
_WIPED_OUT = 0.5  # of the loss of zeros
# How many times larger than the good ones' an error must be, so that chance cannot explain it.
# A position may have a single token, which scatters more than a sample does.
_SAMPLE_APART, _POSITION_APART = 3, 10
_UPPER = 0.9  # the quantile that stands for the good ones
_FIRST_BAND = 8  # positions. Each later band doubles the context


class Figure(IntEnum):
    """Of one vector, or their sum over several. All are 0 for padding."""

    SCORED = 0
    LOSS = 1  # the KL divergence, or 1 - cos
    INFORMATION = 2  # the loss of a vector of zeros
    ERROR = 3  # the standard deviation of the logits' errors
    TARGETS = 4  # 1 where a next token is scored
    SURPRISE = 5  # -log q(next token)
    REFERENCE_SURPRISE = 6
    LOGPROB_ERROR = 7  # |log q - log p| of the next token


def measure_vectors(
    kind: OutputKind, truth: JudgedValues, value: Array, samples: int, tokens: Array | None
) -> Array:
    """As (figures, samples, positions). `tokens` are those of a causal language model.

    Its figures are complete only after `joined_vectors`.
    """
    width = truth.node.shape[-1]

    def vectors(x: Array) -> Array:
        return truth.by_sample(x).reshape(truth.samples, -1, width)[:samples]

    true, found, padding = vectors(truth.reference), vectors(value), truth.left_out.get("padding")
    scored = np.ones(true.shape[:2], bool)
    if padding is not None:
        scored &= ~vectors(padding).all(-1)
    figures, targets = np.zeros((len(Figure), *scored.shape)), np.zeros(scored.shape, np.intp)
    figures[Figure.SCORED] = scored
    if tokens is not None:
        following = np.roll(tokens.real.reshape(truth.samples, -1)[:samples], -1, 1)
        following = following[:, truth.tile.rows] if truth.tile else following
        counted = scored & (-width <= following) & (following < width)
        figures[Figure.TARGETS], targets = counted, np.where(counted, following, 0).astype(np.intp)
    places, step = np.argwhere(scored), max(_CHUNK // width, 1)
    for start in range(0, len(places), step):
        at = tuple(places[start : start + step].T)
        if kind == "logits":
            own = _of_logits(true[at], found[at], targets[at])
        else:
            own = _of_embeddings(true[at].real.astype(float), found[at].real.astype(float))
        for figure, values in own.items():
            figures[figure][at] = values
    return figures


def joined_vectors(tiles: Sequence[Array]) -> Array:
    """A whole output's. Padding neither predicts nor is predicted, on either side."""
    figures = np.concatenate(tiles, -1)
    followed = np.pad(figures[Figure.SCORED, :, 1:], [(0, 0), (0, 1)])
    figures[Figure.TARGETS :, figures[Figure.TARGETS] * followed == 0] = 0.0
    return figures


@np.errstate(all="ignore")
def kl_norms(truth: JudgedValues, value: Array) -> Array:
    """By sample, the norm of independent errors that would give these logits' KL divergence.

    Errors of the variance v give each vector KL = v / 2, less a part that softmax ignores.
    """
    divergences = measure_vectors("logits", truth, value, truth.samples, None)[Figure.LOSS]
    return np.asarray(np.sqrt(2 * truth.node.shape[-1] * divergences.sum(1)))


def _of_logits(true: Array, found: Array, targets: Array) -> dict[Figure, Array]:
    (chances, log_p), (_, log_q) = softmax(true.real), softmax(found.real)
    error, at = deviation(found, true), (np.arange(len(targets)), targets)
    p, q, possible = log_p[at], log_q[at], error
    if not log_p.min() >= -VANISHING:
        possible = np.where(np.maximum(log_p, log_q) < -VANISHING, 0.0, error)
    return {
        # A row that is all -inf in both runs has no probabilities, and no error either.
        Figure.LOSS: np.where(
            (error != 0).any(-1), kl_divergence(chances, log_p, log_q, error), 0.0
        ),
        Figure.INFORMATION: information(chances, log_p),
        Figure.ERROR: _or_infinity(possible.std(-1)),
        Figure.SURPRISE: _or_infinity(-q),
        Figure.REFERENCE_SURPRISE: _or_infinity(-p),
        Figure.LOGPROB_ERROR: np.where(p == q, 0.0, _or_infinity(np.abs(q - p))),
    }


def _of_embeddings(true: Array, found: Array) -> dict[Figure, Array]:
    matched = np.isinf(true) & (true == found)
    return {Figure.LOSS: cosine_distance(*np.where(matched, 0.0, [true, found]))}


def _or_infinity(x: Array) -> Array:
    return np.where(np.isnan(x), np.inf, x)


class VectorStats:
    """Arrays are by figure, and then by group of samples or by position."""

    def __init__(self, kind: OutputKind, groups: Groups) -> None:
        self.kind, self._groups = kind, groups
        self._sums = np.zeros((len(Figure), groups.count))
        self.worst_samples = np.zeros_like(self._sums)  # each group's, as means over its vectors
        self.peaks = np.zeros(groups.count)  # the largest loss of one vector
        self._positions = np.zeros((len(Figure), 1))

    def add(self, first: int, figures: Array) -> None:
        self._positions = self._positions + figures.sum(1)
        for part, samples in self._groups.chunks(first, figures.shape[1]):
            slots, sums = samples % self._groups.count, figures[:, part].sum(2)
            self._sums[:, slots] += sums
            self.peaks[slots] = np.maximum(self.peaks[slots], figures[Figure.LOSS, part].max(1))
            means, kept = _means(sums), self.worst_samples[:, slots]
            worse = (means[Figure.LOSS] > kept[Figure.LOSS]) | (kept[Figure.SCORED] == 0)
            self.worst_samples[:, slots] = np.where(worse, means, kept)

    @property
    def positions(self) -> Array:
        """As means over the samples."""
        return _means(self._positions)

    def mean(self, figure: Figure) -> float:
        return float(_means(self._sums.sum(1))[figure])

    def loss(self) -> Estimate:
        """The mean over all vectors. An infinite one has no interval."""
        value = self.mean(Figure.LOSS)
        sums = self._groups.resample(self._sums[: Figure.LOSS + 1]) if value < np.inf else None
        return Estimate.of(value, None if sums is None else _means(sums)[Figure.LOSS])

    @np.errstate(all="ignore")
    def perplexities(self) -> tuple[float, float, float] | None:
        """The simulated one, the reference's and their ratio, if any next token was scored."""
        targets, found, true = self._sums[Figure.TARGETS : Figure.LOGPROB_ERROR].sum(1)
        if not targets:
            return None
        found, true, ratio = _or_infinity(np.exp(np.array([found, true, found - true]) / targets))
        return float(found), float(true), float(ratio)

    def logprob_error(self) -> float | None:
        """The mean over the next tokens, if any was scored."""
        targets, total = self._sums[[Figure.TARGETS, Figure.LOGPROB_ERROR]].sum(1)
        return float(total / targets) if targets else None

    def bands(self) -> list[Band]:
        """Their edges do not depend on the context's length, so two reports can be compared."""
        scored, losses = self._positions[: Figure.LOSS + 1]
        edges = [0, *(_FIRST_BAND << i for i in range(len(scored).bit_length()))]
        return [
            Band(
                first=start,
                last=min(stop, len(scored)) - 1,
                tokens=round(tokens),
                kl_divergence=float(losses[start:stop].sum() / tokens),
            )
            for start, stop in pairwise(edges)
            if (tokens := scored[start:stop].sum())
        ]


def _means(sums: Array) -> Array:
    return np.asarray(sums / np.maximum(sums[Figure.SCORED], 1))


def health_of(stats: VectorStats, output: LayerResult) -> Health:
    if output.nonfinite_samples:
        return "ruined"
    if stats.kind == "embedding":
        loss, of_zeros, most = float(stats.peaks.max()), 1.0, SMALL
        apart = loss > _WIPED_OUT and bool((stats.peaks <= most).mean() >= 0.5)
    else:
        loss, of_zeros = stats.mean(Figure.LOSS), stats.mean(Figure.INFORMATION)
        most = min(SMALL * of_zeros, MOST_KL)
        apart = _some_stand_apart(stats.worst_samples, _SAMPLE_APART)
        apart = apart or _some_stand_apart(stats.positions, _POSITION_APART)
    if apart or (output.digits == 0 and loss > _WIPED_OUT * of_zeros):
        return "ruined"
    return "works" if loss <= most else "degraded"


def _some_stand_apart(parts: Array, factor: float) -> bool:
    """Most parts are good, and some other has far larger errors than they do.

    The loss alone would not do: under equal errors, that of a close call is many times the usual.
    """
    parts = parts[:, parts[Figure.SCORED] > 0]
    of_zeros, errors = parts[Figure.INFORMATION], parts[Figure.ERROR]
    good = parts[Figure.LOSS] <= SMALL * np.maximum(of_zeros, np.median(of_zeros))
    if good.all() or good.mean() < 0.5:
        return False
    return bool(errors[~good].max() > factor * np.quantile(errors[good], _UPPER))
