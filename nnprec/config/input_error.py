"""`input.noise` and `input.quantize`: how the samples were measured."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from nnprec.config.features import ByFeature, Features, Ranges
from nnprec.config.section import Section
from nnprec.config.values import Magnitude, Positive
from nnprec.numerics.quantizers import Levels, Quantizer, SignificantDigits

_KINDS = ("bits", "step", "significant_digits")


class NoiseConfig(Section):
    """Gaussian measurement noise on the input."""

    shorthand = "std"

    std: ByFeature[Magnitude] = Field(0.0, description="Its standard deviation.")
    relative: ByFeature[Magnitude] = Field(
        0.0, description="Its standard deviation as a part of each value."
    )


class QuantizeConfig(Section):
    """The levels that the input is rounded to, after any noise."""

    # The upper limits keep a step well above float64's last place.
    bits: ByFeature[Annotated[int, Field(ge=1, le=48)]] | None = Field(
        None, description="2^bits levels, from the low end of `range` to its high end."
    )
    range: Ranges | None = Field(None, description="[low, high]. Values outside it are clipped.")
    step: ByFeature[Positive] | None = Field(None, description="The levels are its multiples.")
    significant_digits: ByFeature[Annotated[int, Field(ge=1, le=15)]] | None = Field(
        None, description="Decimal digits, as in a typed table."
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = [key for key in _KINDS if getattr(self, key) is not None]
        if len(given) > 1:
            raise self.mistake(given[1], f"give `{given[0]}` or `{given[1]}`, not both")
        if self.bits and not self.range:
            raise self.mistake("bits", "`bits` needs a `range`", "as in `range: [0, 5]`")
        if self.range and not self.bits:
            raise self.mistake("range", "`range` goes only with `bits`")
        if not given:
            cause = "`quantize` needs `bits` and `range`, or `step`, or `significant_digits`"
            raise self.mistake(None, cause)
        return self

    def quantizer(self, features: Features) -> Quantizer:
        if self.significant_digits:
            return SignificantDigits(features.numbers(self, "significant_digits"))
        if self.step:
            return Levels(features.numbers(self, "step"))
        low, high = features.pairs(self, "range")
        step = (high - low) / (2 ** features.numbers(self, "bits") - 1)
        if np.any(step <= 0):
            which, ends = features.first_of(step <= 0, low, high)
            cause = f"`range`{which} must rise from low to high, not [{ends[0]:g}, {ends[1]:g}]"
            raise self.mistake("range", cause)
        return Levels(step, low, high)
