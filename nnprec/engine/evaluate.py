"""The one evaluation loop. Each reading of a graph is this loop with another `step`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from nnprec.engine.stages import Stage
from nnprec.graph.nodes import Node

Value = TypeVar("Value")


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
