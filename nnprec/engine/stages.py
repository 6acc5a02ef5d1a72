"""Cuts a graph's steps into stages, so that only one stage's values need be in memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from nnprec.graph.nodes import Node

_NARROW = 8  # a stage ends only where it passes on at most an eighth of what it computed


@dataclass(frozen=True, eq=False)
class Stage:
    """Whole layers, in order."""

    nodes: Sequence[Node]
    kept: frozenset[int] = frozenset()  # all the values that later stages or the outputs need
    values: int = 0  # that it holds, with its weights and with what it was passed


def cut(
    nodes: Sequence[Node], ends: Collection[int], held: Callable[[Node], int], rows: int, most: int
) -> list[Stage]:
    """Each goes on to the first narrow place after `most` values. `ends` are needed at the end.

    `held` is the values that a step adds, and `rows` the evaluations in the batch.
    """
    last_use = {arg: node.index for node in nodes for arg in (node.index, *node.args)}
    stages: list[Stage] = []
    alive = {node.index: node.size * rows for node in nodes if node.op == "input"}
    start = total = passed_on = 0
    received = sum(alive.values())
    for position, node in enumerate(nodes):
        total += held(node)
        alive[node.index] = node.size * (1 if node.constant else rows)
        passed_on += alive[node.index]
        for arg in (node.index, *node.args):
            if last_use[arg] == node.index and arg in alive and arg not in ends:
                passed_on -= alive.pop(arg) * (arg >= nodes[start].index)
        last = position + 1 == len(nodes)
        narrow = total >= max(most, _NARROW * passed_on, 1)
        if last or (narrow and nodes[position + 1].layer != node.layer):
            stages.append(Stage(nodes[start : position + 1], frozenset(alive), total + received))
            start, total, passed_on, received = position + 1, 0, 0, sum(alive.values())
    return stages
