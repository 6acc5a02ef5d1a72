"""Passes the erring input through the reference, in step with the other readings of a batch."""

from collections.abc import Callable, Iterable, Mapping

from nnprec.engine.evaluate import Stage
from nnprec.engine.simulation import Simulation
from nnprec.graph.nodes import Role
from nnprec.numerics.arrays import Array
from nnprec.reference.model import ReferenceModel


class InputWalk:
    """In place of the `Walk` of a simulation that rounds nothing but the input."""

    def __init__(
        self,
        reference: ReferenceModel,
        simulation: Simulation,
        feed: Mapping[int, Array],
        first: int,
    ) -> None:
        stored = [node.index for node in reference.program.live if node.role == Role.INPUT]
        values = simulation.run_until(stored, feed, first)
        erring = {reference.graph.ancestors([i])[0].index: values[i] for i in stored}
        inputs = {index: feed[index] for index in reference.graph.inputs.values()}
        self._stages = iter(reference.trace(inputs | erring, erring=True))

    def advance(
        self, stage: Stage, wanted: Iterable[int], see: Callable[[int, Array], None]
    ) -> None:
        if stage.nodes:
            self._values = next(self._stages).values
        for index in wanted:
            see(index, self._values[index])
