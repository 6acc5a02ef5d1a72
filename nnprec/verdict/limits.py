"""Each limit beside its figure: whether it is met, and by how many digits.

Digits are the common measure in which plans and remedies weigh limits of any kind.
"""

import math
from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import NamedTuple

from nnprec.config.budget import KEYS, VECTOR_KEYS, Limits
from nnprec.errors import UserError
from nnprec.results import LayerResult, OutputResult, Violation

_PEAK_TO_RMS = 4  # of a few thousand errors
_MOST_DIGITS = 20.0  # that a limit of 0 is taken to ask for, or that one is missed by
_FINEST_DISAGREEMENT = 1e-4  # that stands for none, which has no logarithm


class HeldFigure(NamedTuple):
    key: str
    limit: float
    figure: float | None
    wording: str  # with a place for the figure


def held_figures(limits: Limits, layer: LayerResult) -> Iterator[HeldFigure]:
    """A limit for logits or for embeddings applies only to such an output."""
    for key, limit in limits.given.items():
        figure, wording = _figure(key, layer), KEYS[key].wording
        if key == "min_digits" and layer.digits_interval:
            wording = "keeps {} digits at the low end of its interval"
            yield HeldFigure(key, limit, layer.digits_interval[0], wording)
        elif layer.backward and KEYS[key].figure == "worst_sample_digits":
            yield HeldFigure(key, _least(limit), figure, "keeps {} digits in its worst batch")
        elif key == "max_proved_error" and figure == math.inf:
            yield HeldFigure(key, _least(limit), figure, "has no proved error")
        elif isinstance(limit, tuple) and len(limit) > 1:
            errors = getattr(layer, KEYS[key].by_feature, None)
            for feature, (own, error) in enumerate(zip_longest(limit, errors or ())):
                yield HeldFigure(key, own, error, f"{wording} in feature {feature}")
        elif figure is not None or key not in VECTOR_KEYS:
            yield HeldFigure(key, _least(limit), figure, wording)


def meets(key: str, figure: float, limit: float) -> bool:
    """A NaN meets nothing."""
    return figure <= limit if key.startswith("max") else figure >= limit


def shown(limit: float | tuple[float, ...]) -> str:
    """As the user would write it."""
    if isinstance(limit, tuple) and len(limit) > 1:
        return f"[{', '.join(map(shown, limit))}]"
    return f"{_least(limit):.12g}"


def has_limit_of_its_kind(limits: Limits, output: OutputResult) -> bool:
    """Whether the user has said, in the figures of logits or embeddings, how much it may lose."""
    return any(_figure(key, output) is not None for key in limits.vector_keys)


def has_limit_in_its_units(limits: Limits) -> bool:
    return any(KEYS[key].scale == "error" for key in limits.given)


def require_figures(limits: Limits, layers: Collection[LayerResult]) -> None:
    """Only a run shows that a language model is a masked one, or that no token follows another."""
    for key in limits.vector_keys:
        if all(_figure(key, layer) is None for layer in layers):
            if key == "max_perplexity_ratio":
                raise no_perplexity(limits)
            raise limits.mistake(key, f"`{key}` cannot be judged: no output has such a figure")


def no_perplexity(limits: Limits) -> UserError:
    hint = (
        "a perplexity needs a causal language model, whose logits have a position and a class for "
        "each token and do not depend on later tokens; max_kl suits any logits"
    )
    return limits.mistake("max_perplexity_ratio", "this model has no perplexity", hint)


def spare_digits(limits: Limits, layer: LayerResult) -> Iterator[float]:
    """For each limit that shows it, how many digits the layer could lose; negative for a miss."""
    for key, limit, figure, _ in held_figures(limits, layer):
        if figure is None or (KEYS[key].scale == "decisions" and meets(key, figure, limit)):
            continue  # where no decision has changed, nothing says how near one is
        loss, most = KEYS[key].loss(figure), KEYS[key].loss(limit)
        if key == "max_perplexity_ratio":  # it may fall by luck, so KL says how much room there is
            loss = max(loss, min(_figure("max_kl", layer) or 0.0, most))
        yield _spare(key, loss, most)


def variance_that_may_stay(miss: Violation) -> float:
    """The part of the error's variance, as far as the figure and its limit tell."""
    value, limit = miss.value or 0.0, miss.limit or 0.0
    key = "min_agreement" if miss.criterion == "labels" else miss.criterion
    if key not in KEYS:  # the verdict's own rules go by digits
        return math.pow(100, -abs(value - limit))
    return math.pow(100, _spare(key, KEYS[key].loss(value), KEYS[key].loss(limit)))


def wanted_digits(
    key: str, limit: float | tuple[float, ...], start: float, typical: float, samples: int
) -> float:
    """Roughly those that meet the limit, before any run.

    Losses count from `start` digits, and `typical` is the size of one of the layer's values.
    """
    row = KEYS[key]
    loss = row.loss(_least(limit))
    match row.scale:
        case "digits":
            return start - loss if key.startswith("max") else loss
        case "decisions":  # they change about as often as the error is large, and none under 1 / n
            return digits_between(loss, 1, max(1 / samples, _FINEST_DISAGREEMENT))
        case "error":
            error, size = loss / _PEAK_TO_RMS, typical
        case "variance":  # KL = (the logits' error)^2 / 2, and 1 - cos = (relative error)^2 / 2
            error, size = math.sqrt(2 * loss), 1.0 if row.kind == "embedding" else typical
    return digits_between(error, size, size * 10**-_MOST_DIGITS)


def digits_between(small: float, large: float, finest: float) -> float:
    """log10(large / small), where either may be 0."""
    return max(math.log10(large + finest) - math.log10(small + finest), -_MOST_DIGITS)


def _spare(key: str, loss: float, limit: float) -> float:
    match KEYS[key].scale:
        case "digits":
            return limit - loss if key.startswith("max") else loss - limit
        case "decisions":
            return digits_between(loss, limit, _FINEST_DISAGREEMENT)
        case "error":
            return digits_between(loss, limit, math.ulp(0))
        case "variance":
            return digits_between(loss, limit, 10 ** (-2 * _MOST_DIGITS)) / 2


def _figure(key: str, layer: LayerResult) -> float | None:
    return getattr(layer, KEYS[key].figure, None)


def _least(limit: float | tuple[float, ...]) -> float:
    return min(limit) if isinstance(limit, tuple) else limit
