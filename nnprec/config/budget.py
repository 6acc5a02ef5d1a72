"""The `budget:` block. A key is a field of `Limits` and a row of `KEYS`, and nothing else.

Its row says which figure it limits. The verdict, the plans and the remedies all go by the row.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nnprec.config.section import Magnitude, Section, one_or_more
from nnprec.engine.model import OutputKind


def _split(value: Any) -> Any:
    """An option writes a list as 0.1,0.5 or as [0.1, 0.5]."""
    if isinstance(value, str) and re.search(r"\d,0\d", value):  # 0,05 is no list of 0 and 5
        raise ValueError("written with a decimal point")
    return value.strip("[]").split(",") if isinstance(value, str) else value


Digits = Annotated[float, Field(ge=0)]
Errors = Annotated[
    tuple[Magnitude, ...], Field(min_length=1), one_or_more(float), BeforeValidator(_split)
]


class Limits(Section):
    """What a layer's figures must meet."""

    shorthand = "min_digits"

    min_digits: Digits | None = Field(
        None, description="Least digits, held against the lower end of their interval."
    )
    min_worst_sample_digits: Digits | None = Field(
        None, description="Least digits in the worst sample."
    )
    max_lost_digits: Digits | None = Field(
        None, description="Most digits lost, of those that the storage format has."
    )
    min_agreement: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="Least fraction of vectors whose largest element stays the same one."
    )
    max_abs_error: Errors | None = Field(
        None, description="Largest error of any value: one number, or one for each feature."
    )
    max_proved_error: Errors | None = Field(
        None, description="The same, as proved for every input in `input.range`."
    )
    max_kl: Annotated[float, Field(ge=0)] | None = Field(
        None, description="Largest mean KL divergence of logits from the reference's, in nats."
    )
    max_perplexity_ratio: Annotated[float, Field(ge=1)] | None = Field(
        None, description="Largest perplexity, as a multiple of the reference's: 1.01 allows 1%."
    )
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = Field(
        None, description="Least cosine between any vector of an embedding and the reference's."
    )

    @property
    def given(self) -> dict[str, Any]:
        return {key: x for key in Limits.model_fields if (x := getattr(self, key)) is not None}

    @property
    def vector_keys(self) -> list[str]:
        """Those given that need an `output_kind`."""
        return [key for key in self.given if key in VECTOR_KEYS]

    @model_validator(mode="after")
    def _none_left_blank(self) -> Self:
        for key in Limits.model_fields:
            if key in self.model_fields_set and getattr(self, key) is None and self.place(key):
                raise self.mistake(key, f"`{key}` has no value")
        return self


class BudgetConfig(Limits):
    """What every output must meet for `nnprec check` to pass."""

    layers: dict[str, Limits] = Field({}, description="Limits for inner layers, by glob.")


@dataclass(frozen=True)
class BudgetKey:
    """What a key limits. Its name starts with `min_` or `max_`, which says on which side."""

    figure: str  # a field of `LayerResult` or of `OutputResult`
    wording: str  # of a miss, with a place for the figure
    # How the figure goes with the size e of the errors. A limit on an error or a variance says how
    # much an output may lose, and so takes the place of the floor of one digit.
    #   digits: as log e.  error: as e, in the output's units.  variance: its `loss` goes as e^2.
    #   decisions: its `loss` goes as e, but in steps.
    scale: Literal["digits", "error", "variance", "decisions"]
    loss: Callable[[float], float] = float  # of a figure or a limit; 0 in an exact run
    kind: OutputKind | None = None  # of the only outputs that have the figure
    by_feature: str = ""  # the field of `OutputResult` that a list of limits is held against


def _short_of_one(figure: float) -> float:
    return 1 - figure


def _log_of_ratio(figure: float) -> float:
    """That of a perplexity ratio is about the KL divergence."""
    return math.log(max(figure, 1.0))


_IN_WORST_SAMPLE = BudgetKey("worst_sample_digits", "keeps {} digits in its worst sample", "digits")

KEYS = {
    "min_digits": _IN_WORST_SAMPLE,  # where there are too few samples for an interval
    "min_worst_sample_digits": _IN_WORST_SAMPLE,
    "max_lost_digits": BudgetKey("lost_digits", "loses {} digits", "digits"),
    "min_agreement": BudgetKey("agreement", "has an agreement of {}", "decisions", _short_of_one),
    "max_abs_error": BudgetKey(
        "max_abs_error", "is off by up to {}", "error", by_feature="feature_max_abs_errors"
    ),
    "max_proved_error": BudgetKey(
        "proved_error", "has a proved error of {}", "error", by_feature="feature_proved_errors"
    ),
    "max_kl": BudgetKey("kl_divergence", "has a KL divergence of {}", "variance", kind="logits"),
    "max_perplexity_ratio": BudgetKey(
        "perplexity_ratio", "multiplies the perplexity by {}", "variance", _log_of_ratio, "logits"
    ),
    "min_cosine": BudgetKey(
        "cosine", "has a least cosine of {}", "variance", _short_of_one, "embedding"
    ),
}
VECTOR_KEYS: dict[str, OutputKind] = {key: row.kind for key, row in KEYS.items() if row.kind}
