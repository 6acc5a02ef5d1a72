"""The one evaluation loop. Each reading of a graph is this loop with another `step`.

A large graph is cut into stages, so that only one stage's values need be in memory.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from nnprec.graph.nodes import Node, Trait

_NARROW = 8  # a stage ends only where it passes on at most an eighth of what it computed

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Stage:
    """Whole layers, or whole tiles of a long context, in order."""

    nodes: Sequence[Node]
    kept: frozenset[int] = frozenset()  # all the values that later stages or the outputs need
    values: int = 0  # that it holds, with its weights and with what it was passed


def cut(
    nodes: Sequence[Node],
    ends: Collection[int],
    held: Callable[[Node], int],
    rows: int,
    most: int,
    anywhere: bool = False,
) -> list[Stage]:
    """Each goes on to the first narrow place after `most` values. `ends` are needed at the end.

    `held` is the values that a step adds, and `rows` the evaluations in the batch. A graph that
    has no narrow places may be cut `anywhere` between layers.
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
                freed = alive.pop(arg)
                if arg >= nodes[start].index:  # this stage computed it
                    passed_on -= freed
        last = position + 1 == len(nodes)
        narrow = total >= max(most, 0 if anywhere else _NARROW * passed_on, 1)
        if last or (narrow and _may_end(node, nodes[position + 1])):
            stages.append(Stage(nodes[start : position + 1], frozenset(alive), total + received))
            start, total, passed_on, received = position + 1, 0, 0, sum(alive.values())
    return stages


def _may_end(node: Node, following: Node) -> bool:
    return following.layer != node.layer or Trait.ENDS_TILE in node.traits


class Values(dict[int, Value]):
    """By node. One that is missing is asked of `stored`, and is not kept."""

    def __init__(self, given: Mapping[int, Value], stored: Callable[[int], Value] | None) -> None:
        super().__init__(given)
        self.stored = stored

    def __missing__(self, index: int) -> Value:
        if self.stored is None:
            raise KeyError(index)
        return self.stored(index)


def evaluate(
    nodes: Sequence[Node],
    step: Callable[[Node, list[Value]], Value],
    given: Mapping[int, Value],
    keep: Collection[int] | None = None,
    stored: Callable[[int], Value] | None = None,
) -> Values[Value]:
    """Computes the nodes that are not given, and frees all but `keep` after their last use."""
    values = Values(given, stored)
    todo = [node for node in nodes if node.index not in given]
    last_use = {arg: node.index for node in todo for arg in (node.index, *node.args)}
    with np.errstate(all="ignore"):  # overflows and NaNs are results here, not accidents
        for node in todo:
            values[node.index] = step(node, [values[arg] for arg in node.args])
            if keep is not None:
                for arg in (node.index, *node.args):
                    if last_use[arg] == node.index and arg not in keep:
                        values.pop(arg, None)
    return values


class Walk(Generic[Value]):
    """A reading of one batch that goes a stage at a time, so that several can keep in step."""

    def __init__(
        self,
        step: Callable[[Node, list[Value]], Value],
        given: Mapping[int, Value],
        stored: Callable[[int], Value] | None,
    ) -> None:
        self._step, self.values = step, Values(given, stored)

    def advance(
        self, stage: Stage, wanted: Iterable[int], see: Callable[[int, Value], None]
    ) -> None:
        """Shows each wanted value as soon as it exists. Earlier stages must have kept theirs."""
        unseen = set(wanted)

        def step(node: Node, args: list[Value]) -> Value:
            value = self._step(node, args)
            if node.index in unseen:
                unseen.remove(node.index)
                see(node.index, value)
            return value

        self.values = evaluate(stage.nodes, step, self.values, stage.kept, self.values.stored)
        for index in sorted(unseen):
            see(index, self.values[index])
