"""What an error is relative to.

A whole tensor's error is held against the reference's norm. A part of it, such as one sample or
one feature, may be small for no fault of the arithmetic, and is then held against more:

    by chance    Its terms happened to cancel. It is held against the typical part.
    by design    An activation switched it off. It is held against the size that it would have had.
    by its kind  Its terms are small too. Nothing excuses that, so it stands for itself.

Only at the outputs do `Sizes` tell these apart. Anywhere else, `held_against` takes it for chance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.numerics.norms import norms
from nnprec.reference.sizes import FEW_VALUES

_UPPER = 0.9  # the quantile that stands for the large samples, and that no few outliers move
_STEADY = 0.75  # the lower decile over the median, for the norm of 16 independent values
_RARE = 0.005  # a chance
_FEW_TO_AVERAGE = 8  # values of one feature
# Of n sums that scatter about zero, the least is under c / n of its terms with a chance near c.
_CHANCE_AMONG_MANY, _CHANCE_AMONG_FEW = 0.1, 0.002


def held_against(own: Array, typical: Array | float) -> Array:
    """The yardstick of parts whose norms are all that is known."""
    return np.asarray(np.maximum(own, typical))


class Yardstick:
    """For samples. Norms are (points, samples), and the last points are the outputs.

    `sizes` are (2, outputs, samples): the norms of both `Sizes`. `widths` are the outputs' values.
    """

    def __init__(self, references: Array, sizes: Array, widths: Sequence[float]) -> None:
        self._medians = np.median(references, axis=1, keepdims=True)
        self._outputs = slice(len(references) - sizes.shape[1], None)
        own = references[self._outputs]
        self._rms = norms(own, len(own))[:, None] / np.sqrt(own.shape[1])
        self._upper = _positive_quantile(own, _UPPER)
        with np.errstate(all="ignore"):
            self._part_of_terms = _positive_quantile(own / sizes[1], 0.5)
            lower = _positive_quantile(own / sizes[1], 1 - _UPPER)
        self._scattered = np.array([[_scatters_about_zero(terms)] for terms in sizes[1]])
        # Many values may still move as one, so the samples must show that they do not.
        wide = (np.array(widths)[:, None] > FEW_VALUES) & (own.shape[1] > FEW_VALUES)
        self._never_by_chance = wide & (lower > _STEADY * self._part_of_terms)

    def of_points(self, references: Array, sizes: Array) -> Array:
        found = held_against(references, self._medians)
        found[self._outputs] = self.of_outputs(references[self._outputs], sizes)
        return found

    def of_outputs(self, references: Array, sizes: Array) -> Array:
        """A sample that is near zero by chance is held against the median one.

        If its terms are a digit smaller or larger than the median sample's, they say what size
        to expect of it, unless the terms are so few that chance makes some that small.
        One that is switched off is held against the size that it would have had.
        Many independent values do not all cancel by chance, so such a sample stands for itself.
        """
        (unswitched, terms), median = sizes, self._medians[self._outputs]
        with np.errstate(all="ignore"):
            expected = terms * self._part_of_terms
        unusual = ((expected < SMALL * median) & ~self._scattered) | (SMALL * expected > median)
        usual = np.where(unusual, np.minimum(expected, self._upper), median)
        usual = np.where(self._never_by_chance & (references < SMALL * expected), 0.0, usual)
        return held_against(_unless_switched_off(references, unswitched, self._rms), usual)


class FeatureSizes(NamedTuple):
    """For features. Norms over all samples, axis after axis, and last of the dwarfed values.

    In each method, `axes` are the slices that hold each axis's features.
    """

    own: Array  # of the reference
    unswitched: Array  # and of its two `Sizes`
    terms: Array
    dwarfing: Array  # only of the dwarfed values: that of the limits which they are under
    dwarfed: Array  # likewise, the root of their number

    def joined(self, other: "FeatureSizes") -> "FeatureSizes":
        """With more samples, or more tiles."""
        return FeatureSizes(*map(np.hypot, self, other))

    def against(self, axes: Sequence[slice]) -> Array:
        """What each feature's error is held against, if none is excused as small by chance."""
        typical = [np.full(len(self.own[axis]), self._typical(axis)) for axis in axes]
        return _unless_switched_off(self.own, self.unswitched, np.concatenate([*typical, [np.inf]]))

    def against_allowing_for_chance(self, axes: Sequence[slice], values: float) -> Array:
        """`values` are the output's, over all samples."""
        against = self.against(axes)
        for axis in axes:
            own, terms = self.own[axis], self.terms[axis]
            raised = held_against(against[axis], np.minimum(terms, self._typical(axis)))
            by_chance = _small_by_chance(own, terms, values / len(own))
            against[axis] = np.where(by_chance, raised, against[axis])
        return against

    def _typical(self, axis: slice) -> float:
        return float(norms(self.own[axis])[0] / np.sqrt(len(self.own[axis])))


def _unless_switched_off(own: Array, unswitched: Array, typical: Array | float) -> Array:
    """A part's own norm or, if it is switched off, what it would have been, up to the typical."""
    return np.where(own < SMALL * unswitched, np.maximum(own, np.minimum(unswitched, typical)), own)


def _small_by_chance(own: Array, terms: Array, values: float) -> Array:
    """Features scatter about zero if each has few values, or hardly varies between samples."""
    with np.errstate(all="ignore"):
        parts = np.nan_to_num(own / terms, nan=1.0)
    if values < _FEW_TO_AVERAGE:
        return np.asarray(parts > _CHANCE_AMONG_FEW / len(own))
    low, median = np.quantile(parts, [0.1, 0.5])
    scattered = len(own) > FEW_VALUES and low < median / 2
    return np.asarray(scattered & (parts > _CHANCE_AMONG_MANY / len(own)))


def _scatters_about_zero(terms: Array) -> bool:
    """Whether the small sizes among these are what chance gives one or two values, as on a ramp.

    Of n such sizes, about m = n s / (2 median) are under s. The chance that r are is at most
    (e m / r)^r, which tells them from samples that are small by their kind.
    """
    sizes = np.sort(terms[(terms > 0) & (terms < np.inf)])
    if len(sizes) <= FEW_VALUES or np.quantile(sizes, 1 - _UPPER) >= np.median(sizes) / 2:
        return False
    parts = sizes / np.median(sizes)
    usual = len(sizes) * parts[parts < SMALL] / 2
    ranks = np.arange(1, len(usual) + 1)
    return bool((np.e * usual / ranks > _RARE ** (1 / ranks)).all())


def _positive_quantile(rows: Array, level: float) -> Array:
    chosen = (row[(row > 0) & (row < np.inf)] for row in rows)
    return np.array([[np.quantile(row, level) if len(row) else 0.0] for row in chosen])
