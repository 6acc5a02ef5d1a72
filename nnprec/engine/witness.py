"""The user's own model, really running: what can be asked of it, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nnprec.numerics.arrays import Array

if TYPE_CHECKING:
    from nnprec.engine.model import Model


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
    misshapen: list[str]  # modules whose output has another shape than in the graph

    @property
    def outputs(self) -> dict[int, Array]:
        """By node."""
        return {each.node: each.values for each in self.arrays if each.output}


@dataclass
class RunFailed(Exception):
    cause: str
    place: str  # the user's line
    module: str = ""
    anywhere: bool = False  # any device would raise it, and not only this one


class Witness(Protocol):
    @property
    def place(self) -> str: ...

    @property
    def modes(self) -> Sequence[str]:
        """Those in which it may confirm the graph, the best first."""
        ...

    def device_for(self, asked: str | None) -> str:
        """Where it runs, given the precision key `device`."""
        ...

    def record(
        self, model: "Model", evaluations: range, mode: str, device: str, inner: bool = False
    ) -> Recording:
        """The outputs or, if `inner`, all that the modules take and give.

        Raises `RunFailed`, or `UserError` if the outputs are not the graph's.
        """
        ...

    def failures(self, model: "Model", mode: str, device: str) -> Sequence[RunFailed]:
        """All that one sample meets, if each step that raises were run in float32."""
        ...

    def takes_batches(self, model: "Model") -> bool: ...

    def with_modules(self, model: "Model") -> "Model":
        """With a graph that has `module_outputs`."""
        ...
