"""Tells whether a sample's result depends on the batch that it is in.

No list of operators covers every way to mix samples. So this follows a small batch through the
primitives, marking each value with one bit for every sample that it depends on.
"""

from collections.abc import Iterator, Mapping
from functools import partial, reduce

import numpy as np

from nnprec.engine.arithmetic import FLOAT64
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model, Samples
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Graph, Node
from nnprec.io.onnx.lowering import Lowering
from nnprec.io.onnx.network import Network
from nnprec.io.onnx.operators import OPERATORS
from nnprec.numerics.arrays import Array

TRIAL_ROWS = 3

_any_sample = partial(np.bitwise_or.reduce, keepdims=True)


def mixes_samples(single: Lowering, trial: Lowering, samples: Samples) -> bool:
    """From one network, lowered for a batch of one and for a batch of `TRIAL_ROWS`."""
    for name in _operands_from_shapes(single.network):  # such as 1 / batch, or table[:batch]
        one, several = single.float_constant(name), trial.float_constant(name)
        if not np.array_equal(np.unique(one), np.unique(several), equal_nan=True):
            return True
    marks = _marks(trial.graph, samples)
    for name, index in trial.graph.outputs.items():
        node, alone = trial.graph.nodes[index], single.graph.nodes[single.graph.outputs[name]]
        if node.constant:
            continue
        if node.size != TRIAL_ROWS * alone.size or (np.bitwise_count(marks[index]) > 1).any():
            return True
    return False


def _operands_from_shapes(network: Network) -> Iterator[str]:
    """The constants that are computed from shapes and then meet the samples."""
    varying, from_shapes = network.varying(), set[str]()
    for step in network.steps:
        if not varying.isdisjoint(step.outputs):
            static = OPERATORS[step.operator].static
            yield from (
                x for i, x in enumerate(step.inputs) if x in from_shapes and i not in static
            )
        elif step.operator in ("Shape", "Size") or not from_shapes.isdisjoint(step.inputs):
            from_shapes.update(filter(None, step.outputs))


def _marks(graph: Graph, samples: Samples) -> dict[int, Array]:
    """Marks keep the length 1 on axes along which they do not change."""
    indices = _indices(graph, samples)

    def step(node: Node, args: list[Array]) -> Array:
        if node.constant:
            return np.zeros((1,) * len(node.shape), np.uint8)
        if node.op == "input":
            return (1 << np.arange(graph.rows, dtype=np.uint8)).reshape(
                -1, *(1,) * len(node.shape[1:])
            )
        if node.op in ("sum", "max", "dot"):
            args = [
                _any_sample(x, axis) if axis else x
                for x, axis in zip(args, (-1, -2, 0), strict=False)
            ]
        elif node.op in MOVEMENT:
            return _moved(node, args, graph, indices)
        return reduce(np.bitwise_or, args)

    return evaluate(graph.nodes, step, {}, keep=set(graph.outputs.values()))


def _moved(node: Node, args: list[Array], graph: Graph, indices: Mapping[int, Array]) -> Array:
    whole = [np.broadcast_to(x, graph.nodes[i].shape) for x, i in zip(args, node.args, strict=True)]
    if node.op != "take":
        return _squeezed(MOVEMENT[node.op](node, *whole))
    if graph.nodes[node.args[0]].constant:
        return args[1][:, None]
    rows = MOVEMENT["take"](node, whole[0], indices[node.args[1]].reshape(-1))
    return _squeezed(rows | args[1][:, None])


def _squeezed(marks: Array) -> Array:
    marks = marks[tuple(slice(None if stride else 1) for stride in marks.strides)]
    for axis in np.argsort(marks.strides)[::-1]:  # the outer axes are the quickest to compare
        first = marks[*(slice(None),) * axis, :1]
        if (marks == first).all():
            marks = first
    return marks


def _indices(graph: Graph, samples: Samples) -> dict[int, Array]:
    """The real indices of every lookup among the samples' own values."""
    takes = (node for node in graph.nodes if node.op == "take")
    wanted = {node.args[1] for node in takes if not graph.nodes[node.args[0]].constant}
    inputs = Model("", graph, samples).feed(range(1))
    given = {index: FLOAT64.lift(values) for index, values in inputs.items()}
    return evaluate(graph.ancestors(wanted), FLOAT64.step, given, keep=wanted)
