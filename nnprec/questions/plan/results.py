"""What `plan` adds to the report."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Uniform:
    """The cheapest single dtype that passed or, under `max_bits`, the most accurate."""

    dtype: str
    bytes: int
    weight_bytes: int = 0
    digits: float


@dataclass(frozen=True, kw_only=True)
class WideLayer:
    layer: str
    dtype: str
    extra_bytes: int  # over the cheapest dtype
    out_of_range: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class AccumulatorWidth:
    """It holds a layer's sums exactly, for any input that the formats can hold."""

    bits: int
    fraction_bits: int


@dataclass(frozen=True, kw_only=True)
class Margin:
    """From the tail of the errors, at the place with the least room under `max_abs_error`."""

    samples: int  # fresh ones, on all of which the limit should hold
    confidence: float
    measured: float  # the largest error in the samples given
    bound: float  # and in the fresh ones
    limit: float  # the bound passes it only if no plan leaves a margin


@dataclass(frozen=True, kw_only=True)
class Plan:
    layers: dict[str, str | dict[str, str]]  # a dtype or, in a fixed-point plan, keys
    parameters: dict[str, int] = field(default_factory=dict)  # how many each layer has
    bits_per_weight: float | None = None  # on average, with scales and zero points
    simulations: int
    unseen_samples: int  # that confirmed the plan and took no part in pricing it
    uniform: Uniform | None
    wide: list[WideLayer]
    accumulators: dict[str, AccumulatorWidth] = field(default_factory=dict)
    margin: Margin | None = None
