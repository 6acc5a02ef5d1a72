"""What a run of the deployed model gave, as plain data."""

from dataclasses import dataclass

from nnprec.numerics.arrays import Array


@dataclass(frozen=True)
class Recorded:
    name: str
    node: int
    maker: str  # the path of the module whose own code made it; "" for the whole model's
    output: bool
    values: Array  # (evaluations, *the node's shape)


@dataclass(frozen=True)
class Recording:
    arrays: list[Recorded]  # in the order in which the run gave them
    not_judged: list[str]  # names that both sides have, for tensors that cannot be compared
    unmatched: list[str]  # modules that ran on one side only
