"""Tells a tensor that was rounded from one that was converted wrongly, by two rules.

Rounding has no pattern. So if one simple change of the file's tensor, such as a transposition,
removes most of its squared error, that change undoes a mistake. This holds for a type of any width.

Rounding moves a weight by at most half a step of its grid, which is 0.29 of a step in root mean
square. GPTQ and an importance matrix move it further on purpose, but not by a whole step,
unless they give a group an odd scale.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnprec.engine.checkpoint import StoredTensor
from nnprec.frontends.original.ports import SAME_CONSTANT
from nnprec.numerics.arrays import Array
from nnprec.results import TensorFault

_MOST = 0.5  # of a squared error
_SKETCH = 4096  # values
_SUSPECTS = 32  # rows that are sought among the others


class _Explanation(NamedTuple):
    left: float  # the part of the squared error
    fault: TensorFault


def sketch(values: Array) -> Array:
    """Tensors of one shape give their values at the same places."""
    places = np.random.default_rng(0).choice(values.size, min(values.size, _SKETCH), replace=False)
    return np.asarray(values.flat[places], np.float64)


@np.errstate(all="ignore")
def judged(
    own: Array, original: Array, stored: StoredTensor, others: Mapping[str, Array]
) -> tuple[float, TensorFault | None]:
    """Its relative error, and any fault. `others` sketches the original's tensors of its shape."""
    error, size = _squares(own - original), _squares(original)
    if not np.isfinite(own).all() and np.isfinite(original).all():
        return math.inf, TensorFault(kind="not_finite")
    relative = math.sqrt(error / size) if size else math.inf if error else 0.0
    if not relative > SAME_CONSTANT:  # any converter may have passed it through bfloat16
        return relative, None
    explanations = [*_swaps(own, original, others), *_repairs(own, original, error, size)]
    if not stored.grid:  # then no rounding accounts for what an explanation leaves
        most = SAME_CONSTANT**2 * max(size, _squares(own))
        explanations = [x for x in explanations if x.left * error <= most]
    if explanations:
        return relative, min(explanations, key=lambda x: x.left).fault
    if fault := _reordered(own, original, stored):
        return relative, fault
    ordinary = relative < 1 and _is_within_a_step(own, original, stored)
    return relative, None if ordinary else TensorFault(kind="differs")


def _squares(values: Array) -> float:
    return float(_row_squares(values.reshape(1, -1))[0])


def _row_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _explains(left: float, error: float, size: float) -> bool:
    """What is left must also resemble its target, which mere shrinking to zero would not."""
    return left < _MOST * min(error, size)


def _swaps(own: Array, original: Array, others: Mapping[str, Array]) -> Iterator[_Explanation]:
    values = sketch(own)
    error = _squares(values - sketch(original))
    for name, other in others.items():
        if _explains(left := _squares(values - other), error, _squares(other)):
            yield _Explanation(left / error, TensorFault(kind="swapped", other=name))


def _repairs(own: Array, original: Array, error: float, size: float) -> Iterator[_Explanation]:
    """The factor is fitted to the file's values. The other way, a coarse type would seem scaled,
    since the best rounding of noisy values shrinks them.
    """
    offset = float((own - original).mean(dtype=np.float64))
    product = np.einsum("i,i", own.ravel(), original.ravel(), dtype=np.float64)
    undoing = product / np.float64(_squares(own))
    found = [
        (error - own.size * offset**2, TensorFault(kind="shifted", by=offset)),
        (size - undoing * product, TensorFault(kind="scaled", by=float(1 / undoing))),
    ]
    if own.ndim == 2:
        for turned in (own.T.reshape(own.shape), own.reshape(own.shape[::-1]).T):
            found.append((_squares(turned - original), TensorFault(kind="transposed")))
    yield from (_Explanation(x / error, fault) for x, fault in found if _explains(x, error, size))


def _reordered(own: Array, original: Array, stored: StoredTensor) -> TensorFault | None:
    if own.ndim != 2:
        left = _squares(np.sort(own, None) - np.sort(original, None))
        same = left <= SAME_CONSTANT**2 * _squares(original) and not stored.grid
        return TensorFault(kind="permuted") if same else None
    rows, theirs = (own.T, original.T) if stored.transposed else (own, original)
    if _has_moved_rows(rows, theirs):
        return TensorFault(kind="permuted", axis="rows")
    return (
        TensorFault(kind="permuted", axis="columns") if _has_moved_rows(rows.T, theirs.T) else None
    )


def _has_moved_rows(own: Array, original: Array) -> bool:
    """Whether a row fits another place better than its own, and better than the row that is there.

    Both are needed, since a table's rows for unused tokens are nearly equal.
    """
    errors, sizes = _row_squares(own - original), _row_squares(original)
    suspects = np.argsort(-np.nan_to_num(errors / (sizes + _row_squares(own))))[:_SUSPECTS]
    nearest = (sizes - 2 * (own[suspects] @ original.T)).argmin(1)
    left = _row_squares(own[suspects] - original[nearest])
    least = np.minimum(errors[suspects], errors[nearest])
    return any(map(_explains, left, least, sizes[nearest]))


def _is_within_a_step(own: Array, original: Array, stored: StoredTensor) -> bool:
    """In each row. None is held to less than the usual step, as small scales are rounded too."""
    if not (grid := stored.grid):
        return False
    own, original = (x.T if stored.transposed else x.reshape(len(x), -1) for x in (own, original))
    sizes, width = np.abs(original), original.shape[1]
    if grid.group:
        peaks = np.maximum.reduceat(sizes, np.arange(0, width, grid.group), 1)
    else:
        peaks = sizes.max(keepdims=True)
    steps = _row_squares(2 * peaks / grid.levels) / peaks.shape[1]
    most = width * np.maximum(steps, steps.mean())
    far = np.flatnonzero(~(_row_squares(own - original) <= most))
    if not grid.group or grid.group >= width or len(far) > _MOST * len(own):
        return not len(far)
    return all(_has_one_odd_scale(own[i], original[i], grid.group, most[i]) for i in far)


def _has_one_odd_scale(own: Array, original: Array, group: int, most: float) -> bool:
    """Whether a row is within `most` once its worst group gets another scale and offset.

    If one weight has nearly all the importance, llama.cpp fits them to that weight alone.
    """
    starts = np.arange(0, len(own), group)
    errors = np.add.reduceat(np.square(own - original, dtype=np.float64), starts)
    worst = slice(start := starts[errors.argmax()], start + group)
    terms = np.vander(np.asarray(own[worst], np.float64), 2)
    left = _squares(terms @ np.linalg.lstsq(terms, original[worst])[0] - original[worst])
    return bool(errors.sum() < _squares(original) and errors.sum() - errors.max() + left <= most)
