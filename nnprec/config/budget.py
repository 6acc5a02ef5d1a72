"""The `budget:` block."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from nnprec.config.section import Section
from nnprec.config.values import Magnitude, one_or_more
from nnprec.engine.model import OutputKind


def _split(value: Any) -> Any:
    """An option writes a list as 0.1,0.5 or as [0.1, 0.5]."""
    return value.strip("[]").split(",") if isinstance(value, str) else value


# The keys that need an `output_kind`.
VECTOR_KEYS: dict[str, OutputKind] = {
    "max_kl": "logits",
    "max_perplexity_ratio": "logits",
    "min_cosine": "embedding",
}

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
    def vector_keys(self) -> list[str]:
        return [key for key in VECTOR_KEYS if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _none_left_blank(self) -> Self:
        for key in Limits.model_fields:
            if key in self.model_fields_set and getattr(self, key) is None and self.place(key):
                raise self.mistake(key, f"`{key}` has no value")
        return self


class BudgetConfig(Limits):
    """What every output must meet for `nnprec check` to pass."""

    layers: dict[str, Limits] = Field({}, description="Limits for inner layers, by glob.")
