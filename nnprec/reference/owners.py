"""Follows a batch through the primitives, to tell which of its samples each value depends on."""

from collections.abc import Collection

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model, Samples
from nnprec.graph.flow import pushed
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.reference.arithmetic import FLOAT64

NOBODY, SEVERAL = -1, -2


def owners(graph: Graph, samples: Samples, nodes: Collection[int]) -> dict[int, Array]:
    """The row of the batch that each value comes from, or NOBODY, or SEVERAL.

    They keep the length 1 on axes along which they do not change.
    """
    indices, width = _indices(graph, samples), graph.rows.bit_length()
    # A mark is a row's number beside its complement, so those of two rows share a bit when joined.
    ones = 2**width - 1
    numbers = np.arange(graph.rows, dtype=np.min_scalar_type(4**width - 1))
    first_marks = numbers | (ones - numbers) << width

    def step(node: Node, args: list[Array]) -> Array:
        if node.constant:
            return np.zeros((1,) * len(node.shape), numbers.dtype)
        if node.op == "input":
            return np.reshape(first_marks, (-1, *(1,) * len(node.shape[1:])))
        if node.kind is not Kind.MOVEMENT:
            return pushed(node, args, np.bitwise_or)
        if node.primitive.indexed and graph.nodes[node.args[0]].constant:
            return args[1][:, None]  # its table belongs to nobody
        shapes = (graph.nodes[arg].shape for arg in node.args)
        whole = [np.broadcast_to(x, shape) for x, shape in zip(args, shapes, strict=True)]
        rows = indices[node.args[1]].reshape(-1) if node.primitive.indexed else None
        return _squeezed(pushed(node, whole, np.bitwise_or, rows))

    marks = evaluate(graph.ancestors(nodes), step, {}, keep=nodes)
    return {
        index: np.select(
            [mark == 0, mark & (mark >> width) != 0], [NOBODY, SEVERAL], (mark & ones).astype(int)
        )
        for index, mark in marks.items()
    }


def sample_orders(model: Model, nodes: Collection[int]) -> dict[int, Array | slice]:
    """What puts each node's flat values in the order of their samples, where that can be done.

    With a fixed batch size, the batch need not be a value's first axis.
    """
    graph, as_it_is = model.graph, slice(None)
    if graph.rows == 1:
        return dict.fromkeys(nodes, as_it_is)
    orders: dict[int, Array | slice] = {}
    for index, found in owners(graph, model.samples, nodes).items():
        node = graph.nodes[index]
        if node.size % graph.rows:
            continue
        rows = np.broadcast_to(found, node.shape).ravel()
        order = np.argsort(rows, kind="stable")
        if (np.arange(graph.rows) == rows[order].reshape(graph.rows, -1).T).all():
            orders[index] = as_it_is if (np.diff(rows) >= 0).all() else order
        elif model.samples.count % graph.rows == 0:  # no padding, so a rough split loses nothing
            orders[index] = as_it_is
    return orders


def _squeezed(marks: Array) -> Array:
    marks = marks[tuple(slice(None if stride else 1) for stride in marks.strides)]
    for axis in np.argsort(marks.strides)[::-1]:  # the outer axes are the quickest to compare
        first = marks[*(slice(None),) * axis, :1]
        if (marks == first).all():
            marks = first
    return marks


def _indices(graph: Graph, samples: Samples) -> dict[int, Array]:
    """The real indices of every lookup among the samples' own values."""
    takes = (node for node in graph.nodes if node.primitive.indexed)
    wanted = {node.args[1] for node in takes if not graph.nodes[node.args[0]].constant}
    inputs = Model("", graph, samples).feed(range(1))
    given = {index: FLOAT64.lift(values) for index, values in inputs.items()}
    return evaluate(graph.ancestors(wanted), FLOAT64.step, given, keep=wanted)
