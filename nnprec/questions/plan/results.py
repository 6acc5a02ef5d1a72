"""What `plan` adds to the report."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Uniform:
    """The cheapest single dtype that passed."""

    dtype: str
    bytes: int
    digits: float


@dataclass(frozen=True, kw_only=True)
class WideLayer:
    layer: str
    dtype: str
    extra_bytes: int  # over the cheapest dtype
    out_of_range: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    layers: dict[str, str]
    simulations: int
    unseen_samples: int  # that confirmed the plan and took no part in pricing it
    uniform: Uniform | None
    wide: list[WideLayer]
