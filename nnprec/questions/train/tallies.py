"""The figures of one parameter in training, which add up over steps and over a layer."""

import math
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from nnprec.harm import is_broken
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits
from nnprec.numerics.norms import norms
from nnprec.reference.arithmetic import FLOAT64

# The share of zeros at which a gradient vanishes: if it keeps under a digit, and otherwise.
_FEW_ZEROS, _MANY_ZEROS = 0.05, 0.25


def norm(*arrays: Array) -> float:
    """Of all their values together."""
    return math.hypot(*(norms(array)[0] for array in arrays if array.size))


@dataclass(frozen=True)
class Share:
    part: float = 0.0
    whole: float = 0.0

    @classmethod
    def of(cls, part: Array, whole: Array) -> Self:
        return cls(_total(part), _total(whole))

    @classmethod
    def of_false(cls, flags: Array) -> Self:
        return cls(flags.size - _total(flags), flags.size)

    def __add__(self, other: Self) -> "Share":
        return Share(self.part + other.part, self.whole + other.whole)

    @property
    def value(self) -> float:
        return self.part / self.whole if self.whole else 0.0


def _total(values: Array) -> float:
    return float(np.count_nonzero(values) if values.dtype == bool else values.sum(dtype=float))


@dataclass(frozen=True)
class ErrorNorms:
    error: float = 0.0
    size: float = 0.0

    def __add__(self, other: Self) -> "ErrorNorms":
        return ErrorNorms(math.hypot(self.error, other.error), math.hypot(self.size, other.size))

    @property
    def digits(self) -> float:
        return digits(self.error, self.size, FLOAT64.digits)


@dataclass
class LayerStats:
    """Of one parameter. Those of a layer add up."""

    values: int = 0  # of the gradients, over all the sampled steps
    gradient: ErrorNorms = ErrorNorms()  # against float64's
    accumulated: ErrorNorms = ErrorNorms()  # against the exact sum of its terms
    underflow: Share = Share()
    lost: Share = Share()  # updates that leave a weight as it was
    lost_distance: Share = Share()  # the same, weighted by their size
    lost_later: Share = Share()  # of the distance, once Adam's steps have shortened
    lost_decay: Share = Share()  # weighted by the weights' size
    still: Share = Share()  # weights that no step changed
    vanished_squares: Share = Share()  # in Adam's second moment
    overlong: Share = Share()  # of the distance: steps that such a square makes too long
    lasting_squares: Share = Share()  # that their decay leaves as they are
    zero_denominators: int = 0  # in Adam's step
    state_overflows: int = 0
    still_average: Share = Share()
    stuck_average: Share = Share()  # with its weight a tenth away
    slow_average: Share = Share()  # and a hundredth

    def __add__(self, other: Self) -> "LayerStats":
        return LayerStats(*(getattr(self, x.name) + getattr(other, x.name) for x in fields(self)))

    def compare(self, gradient: Array, scale: float, reference: Array) -> None:
        self.values += reference.size
        error = FLOAT64.lift(gradient) / scale - reference
        self.gradient += ErrorNorms(norm(error), norm(reference))

    @property
    def rms(self) -> float:
        return self.gradient.size / math.sqrt(self.values)

    @property
    def digits(self) -> float:
        return self.gradient.digits

    @property
    def vanishes(self) -> bool:
        """A few zeros among gradients that keep their digits are harmless."""
        return self.underflow.value >= (_FEW_ZEROS if is_broken(self.digits) else _MANY_ZEROS)
