"""What `verify` adds to a report, as plain data."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal[
    "ok",
    "nonfinite",
    "too_large",
    "bad_sample",
    "bad_feature",
    "wrong_bits",
    "too_coarse",
    "wrong_integers",
    "too_accurate",
    "no_digits",
]


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """One of the runtime's arrays, beside what a correct implementation gives."""

    name: str  # as the runtime's file has it
    layer: str
    module: str | None = None  # whose own code made it, where that is known; "" is the whole model
    output: bool
    outcome: Outcome
    message: str
    digits: float | None = None  # of the runtime; integers have none
    expected_digits: float | None = None  # of the simulation
    min_digits: float | None = None  # the fewest that pass
    sample: int | None = None  # the one to look at, counted from 0

    @property
    def place(self) -> str:
        return self.layer if self.module is None else self.module
