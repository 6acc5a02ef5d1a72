"""Finds the `Sizes` of a model's outputs, in step with one batch of the reference."""

from collections.abc import Sequence

import numpy as np

from nnprec.engine.evaluate import Stage
from nnprec.engine.model import evaluations_in
from nnprec.graph.nodes import Graph, Role
from nnprec.numerics.arrays import Array
from nnprec.reference.judged import JudgedValues
from nnprec.reference.original import as_twin
from nnprec.reference.sizes import Sizes
from nnprec.reference.trace import Trace


def sizes_of(graph: Graph, output: int) -> Sizes:
    """A twin has the original's: codes and their zero points would look like terms that cancel."""
    node = graph.nodes[output]
    if graph.original and node.role == Role.TWIN:
        return Sizes(graph.original, node.attrs["original"])
    return Sizes(graph, output)


class SizeWalks:
    """An output whose sizes are the original's is walked at the end, through that model's trace."""

    def __init__(self, graph: Graph, sizes: Sequence[Sizes], trace: Trace) -> None:
        self._sizes, self._trace = sizes, trace
        self._originals = [trace.original if x.graph is not graph else None for x in sizes]
        pairs = zip(sizes, self._originals, strict=True)
        self._walks = [each.walks(original or trace) for each, original in pairs]

    def advance(self, stage: Stage) -> None:
        for sizes, walks, original in zip(self._sizes, self._walks, self._originals, strict=True):
            if not original:
                sizes.advance(walks, stage)

    def finish(self, position: int, judged: JudgedValues) -> list[Array]:
        """Both sizes of one output's values, and 0 for those that are not judged."""
        sizes, walks = self._sizes[position], self._walks[position]
        original = self._originals[position]
        for stage in original.stages if original else ():
            sizes.advance(walks, stage)
        found = [np.abs(walk.values[sizes.output]) for walk in walks]
        if original:
            shape, count = original(sizes.output).shape, evaluations_in(self._trace.feed)
            found = [as_twin(judged.node, np.broadcast_to(x, shape), count) for x in found]
        return [judged.live(np.broadcast_to(x, judged.reference.shape)) for x in found]
