"""The least loss along a line, from its values alone. On a parabola the result is exact."""

import math
from collections.abc import Callable
from functools import cache

_GROWTH = 4.0
_MOST_TRIES = 24  # to widen or narrow the bracket
_MOST_PARABOLAS = 4
_CLOSE_ENOUGH = 0.01  # of the length


def line_search(loss_at: Callable[[float], float], guess: float) -> float:
    """A length at which the loss is no higher than at 0. It is 0 only if none is found."""

    @cache
    def loss(length: float) -> float:
        value = loss_at(length)
        return math.inf if math.isnan(value) else value

    low, best = 0.0, guess
    for _ in range(_MOST_TRIES):
        if loss(best) <= loss(0.0):
            break
        best /= _GROWTH
    else:
        return 0.0
    # A tie counts as no rise: in a narrow format a short step may change no weight at all.
    for _ in range(_MOST_TRIES):
        if not loss(best * _GROWTH) <= loss(best) < math.inf:
            break
        low, best = best, best * _GROWTH
    else:
        return best if loss(best) < loss(0.0) else guess
    high = best * _GROWTH
    for fit in range(_MOST_PARABOLAS):
        left = (best - low) * (loss(high) - loss(best))
        right = (high - best) * (loss(low) - loss(best))
        if not 0 < left + right < math.inf:
            break
        vertex = best + ((high - best) * right - (best - low) * left) / (2 * (left + right))
        if fit and abs(vertex - best) < _CLOSE_ENOUGH * best:
            break
        if loss(vertex) < loss(best):
            best, vertex = vertex, best
        low, high = (vertex, high) if vertex < best else (low, vertex)
    return best
