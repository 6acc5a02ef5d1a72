"""Integer outputs: how many labels or indices change, and how many digits a quantity keeps."""

import math
from dataclasses import dataclass

import numpy as np

from nnprec.harm import SMALL
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.norms import norms
from nnprec.reference.judged import JudgedValues


@dataclass(frozen=True)
class LabelStats:
    values: float = 0.0
    changed: float = 0.0
    error: float = 0.0  # the norm of the differences, each less the one level that a cast may tip
    reference: float = 0.0
    largest: float = 0.0  # of those differences

    @classmethod
    def of(cls, truth: JudgedValues, value: Array, samples: int) -> "LabelStats":
        error = truth.error(value)
        beyond = np.maximum(np.abs(error) - 1, 0)
        return cls(
            truth.count(truth.live(np.ones(error.shape)), samples),
            truth.count(error != 0, samples),
            float(norms(truth.sample_norms(beyond)[:samples])[0]),
            float(norms(truth.norms[:samples])[0]),
            float(np.nan_to_num(beyond, nan=np.inf).max()),
        )

    def __add__(self, other: "LabelStats") -> "LabelStats":
        return LabelStats(
            self.values + other.values,
            self.changed + other.changed,
            math.hypot(self.error, other.error),
            math.hypot(self.reference, other.reference),
            max(self.largest, other.largest),
        )

    @property
    def has_digits(self) -> bool:
        """Whether one level is small beside the values. Those of a 0/1 mask are labels."""
        return SMALL * self.reference > math.sqrt(self.values)

    def harm(self, quantity: bool) -> float:
        """A quantity's relative error, or the part of the labels that changed."""
        if quantity and self.has_digits:
            return float(relative_error(self.error, self.reference))
        return self.changed / max(self.values, 1)
