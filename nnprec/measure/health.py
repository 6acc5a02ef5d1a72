"""Whether logits or an embedding still do their job. Digits cannot tell.

An error that all of a vector's logits share costs digits and changes no probability, and logits
of 100 +- 1 can keep two digits and mean nothing. So their loss, the KL divergence or 1 - cos, is
held against that of a vector of zeros, which says nothing at all.
"""

import numpy as np

from nnprec.harm import SMALL
from nnprec.measure.vectors import Figure, VectorStats
from nnprec.numerics.arrays import Array
from nnprec.results import Health, LayerResult

_WIPED_OUT = 0.5
# exp(KL) is the factor by which the perplexity of the model's own text grows. Over a large
# vocabulary, a tenth of the loss of zeros would let it double. This allows 5%.
_MOST_KL = 0.05
# How many times larger than the good ones' an error must be, so that chance cannot explain it.
# A position may have a single token, which scatters more than a sample does.
_SAMPLE_APART, _POSITION_APART = 3, 10
_UPPER = 0.9  # the quantile that stands for the good ones


def health_of(stats: VectorStats, output: LayerResult) -> Health:
    if output.nonfinite_samples:
        return "ruined"
    if stats.kind == "embedding":
        loss, of_zeros, most = float(stats.peaks.max()), 1.0, SMALL
        apart = loss > _WIPED_OUT and bool((stats.peaks <= most).mean() >= 0.5)
    else:
        loss, of_zeros = stats.mean(Figure.LOSS), stats.mean(Figure.INFORMATION)
        most = min(SMALL * of_zeros, _MOST_KL)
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
