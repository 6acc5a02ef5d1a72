"""What `verify` adds to a report, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nnprec.numerics.arrays import Array

ArrayOutcome = Literal[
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
    outcome: ArrayOutcome
    message: str
    digits: float | None = None  # of the runtime; integers have none
    expected_digits: float | None = None  # of the simulation
    min_digits: float | None = None  # the fewest that pass
    sample: int | None = None  # the one to look at, counted from 0

    @property
    def place(self) -> str:
        return self.layer if self.module is None else self.module


class Examined(NamedTuple):
    """A judgement, with what only a failed assertion tells."""

    judgement: Judgement
    reason: str  # what the array does wrong, or "" if its digits say it all
    worst_places: Array  # in each sample, of the value that is furthest from its usual error
