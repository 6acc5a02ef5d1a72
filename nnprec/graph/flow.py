"""How values travel through the steps, for analyses that follow marks on them and compute nothing.

All of it goes by each primitive's record, above all by its `Reach`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import assert_never

import numpy as np

from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import PRIMITIVES, Fact, Kind, Reach
from nnprec.numerics.arrays import Array, Shape


def values_of(node: Node) -> tuple[int, ...]:
    """The operands that a result is made of, without conditions and indices."""
    places = node.primitive.values
    return node.args if places is None else tuple(node.args[place] for place in places)


def origin(graph: Graph, index: int) -> Node:
    """The step that made a value, looking through data movement and padding."""
    node = graph.nodes[index]
    while node.kind is Kind.MOVEMENT:
        parts = [graph.nodes[arg] for arg in values_of(node)]
        node = max(parts, key=lambda part: (not part.constant, part.size))
    return node


def since_products(graph: Graph, index: int) -> Iterator[Node]:
    """The steps that a value is made from, as far back as products."""
    seen, todo = {index}, [index]
    while todo:
        yield (node := graph.nodes[todo.pop()])
        if node.op != "dot":
            todo += {*node.args} - seen
            seen.update(node.args)


def downstream(
    nodes: Iterable[Node],
    starts: Iterable[int],
    passes: Callable[[Node], bool] = lambda node: not node.integer,
) -> set[int]:
    """The starts, and each node that one of them reaches through steps that pass it on.

    By default, those are the steps that a gradient goes through.
    """
    reached = set(starts)
    for node in nodes:
        if not reached.isdisjoint(node.args) and passes(node):
            reached.add(node.index)
    return reached


def readers_of(nodes: Iterable[Node]) -> dict[int, list[Node]]:
    """By node, those among these that take it as an operand. Any other has an empty list."""
    readers = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)
    return readers


def moved(node: Node, marks: Sequence[Array], indices: Array | None) -> Array:
    """Moves each operand's marks as a movement does its values. A lookup needs its `indices`."""
    move = node.primitive.move
    assert move
    return move(node, marks[0], indices) if node.primitive.indexed else move(node, *marks)


def pushed(
    node: Node, marks: Sequence[Array], join: np.ufunc, indices: Array | None = None
) -> Array:
    """For each value of the result, the join of the marks on all that it is made from."""
    match reach := node.primitive.reach:
        case Reach.PLACE:
            return np.asarray(reduce(join, marks))
        case Reach.ROW:
            return np.asarray(join.reduce(marks[0], -1, keepdims=True))
        case Reach.PREFIX:
            return join.accumulate(marks[0], -1)
        case Reach.MATRIX:
            rows = join.reduce(marks[0], -1, keepdims=True)
            columns = join.reduce(marks[1], -2, keepdims=True)
            return np.asarray(reduce(join, (rows, columns, *marks[2:])))
        case Reach.MOVED if node.primitive.has(Fact.OVERLAPS):
            assert node.primitive.move
            if not node.primitive.indexed:
                return node.primitive.move(node, marks[0], join)
            return node.primitive.move(node, join(marks[0], marks[1][..., None]), indices, join)
        case Reach.MOVED:
            values = moved(node, marks, indices)
            return join(values, marks[1][..., None]) if node.primitive.indexed else values
        case _:
            assert_never(reach)


def pulled(
    graph: Graph, node: Node, arg: int, shape: Shape, marks: Array, indices: Array | None
) -> Array:
    """For each value of an operand, the highest mark on the results that it is passed on to.

    The marks are small whole numbers, from 0. The operand, which has this shape, must be one whose
    values the step takes one by one.
    """
    spreads = node.primitive.has(Fact.OVERLAPS) or node.op == "unslice"
    if spreads:  # each value goes to one place, and the adjoint fetches the mark from there
        fetch = PRIMITIVES[node.primitive.adjoint].move
        assert fetch
        marks = np.broadcast_to(marks, np.broadcast_shapes(marks.shape, node.shape))
        marks = fetch(node, marks, indices) if node.primitive.indexed else fetch(node, marks)
    if spreads or node.primitive.reach is not Reach.MOVED:
        marks = np.broadcast_to(marks, np.broadcast_shapes(marks.shape, shape))
        padded = (1,) * (marks.ndim - len(shape)) + shape
        shared = tuple(axis for axis, length in enumerate(padded) if length == 1)
        return np.asarray(marks.max(shared, initial=0)).reshape(shape)
    # Its positions are moved forward, to see where each value went. `count` is no position.
    count = math.prod(shape)
    positions = [
        np.arange(count).reshape(shape) if i == arg else np.full(graph.nodes[i].shape, count)
        for i in values_of(node)
    ]
    sources, marks = np.broadcast_arrays(moved(node, positions, indices), marks)
    found = np.zeros(count + 1, marks.dtype)
    for level in range(1, int(marks.max(initial=0)) + 1):
        found[sources[marks == level]] = level
    return found[:count].reshape(shape)


def axis_after(node: Node, place: int, axis: int) -> int | None:
    """Where an operand's axis lies in the result, from the right. None if the step uses it up."""
    if node.primitive.reach is Reach.MATRIX:
        return None if (place, axis) in ((0, -1), (1, -2)) else axis
    match node.op, place, axis:
        case "transpose", _, _:
            rank = len(node.shape)
            return int(node.attrs["axes"].index(axis + rank)) - rank
        case "take", 1, _:
            return -2
        case ("take", 0, -2) | ("windows", _, _):
            return None
        case "slice", _, _ if (node.attrs["slices"][axis].step or 1) < 0:
            return None
    return axis
