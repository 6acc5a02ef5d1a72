"""How much each value moves the outputs. One backward pass serves every format."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream, stream_key
from nnprec.numerics.norms import all_finite
from nnprec.predict.probes import with_random_signs
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.judged import JudgedValues


class Sensitivity:
    """Gradients of random-sign sums of the outputs, each over its typical norm in `scales`."""

    def __init__(
        self, program: Program, wanted: Collection[int], scales: Mapping[int, float], probes: int
    ) -> None:
        graph = program.graph
        self.scales = {i: s for i, s in scales.items() if not graph.nodes[i].constant}
        self._width = sum(graph.nodes[index].size for index in self.scales)
        self.probes = max(1, min(probes, self._width))
        builder = Builder.extending(graph)
        self._seeds = {i: builder.emit("input", (), graph.nodes[i].shape) for i in self.scales}
        gradients = backward(builder, self._seeds, wanted) if self._seeds else {}
        self._gradients = {index: tensor.node.index for index, tensor in gradients.items()}
        needed = builder.finish({}).ancestors(self._gradients.values())
        self._nodes = [node for node in needed if node.index >= len(graph.nodes)]

    def run(
        self,
        values: Mapping[int, Array],
        outputs: Mapping[int, JudgedValues],
        seed: int,
        first: int,
    ) -> dict[int, Array]:
        """Each is (probes, evaluations, *shape)."""
        given = {index: value.real for index, value in values.items()}
        offset = 0
        for index, scale in self.scales.items():
            gauge = outputs[index]
            signs = self._directions(gauge, offset, seed, first) / scale
            if gauge.hidden is not None:
                signs = np.where(gauge.hidden, 0.0, signs)
            given[self._seeds[index].node.index] = signs
            offset += gauge.node.size
        found = evaluate(self._nodes, _step, given, keep=set(self._gradients.values()))
        return {index: found[gradient] for index, gradient in self._gradients.items()}

    def _directions(self, gauge: JudgedValues, offset: int, seed: int, first: int) -> Array:
        node, shape = gauge.node, gauge.reference.shape
        if self.probes == self._width:  # narrow outputs get their exact Jacobian
            basis = np.eye(self._width)[:, offset : offset + node.size] * math.sqrt(self._width)
            return np.broadcast_to(basis.reshape(-1, 1, *node.shape), (self.probes, *shape))
        stream = Stream(stream_key(seed, node.index, 3), first * node.size)
        return with_random_signs(np.ones(shape), self.probes, stream)


def _step(node: Node, args: list[Array]) -> Array:
    value = FLOAT64.step(node, args)
    if node.op == "mul" and not all_finite(value):  # the slope of sqrt at 0, or of a masked value
        return np.where(np.isfinite(value), value, 0.0)
    return value
