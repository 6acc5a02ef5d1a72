"""A program's constants in one reading, each computed from the stored tensors when it is needed."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array


class Constants:
    def __init__(
        self,
        program: Program,
        step: Callable[[Node, list[Array]], Array],
        method: Callable[[Node], Hashable],
    ) -> None:
        """`method` says how `step` computes a node. Readings share what they compute alike."""
        self._nodes, self._cache, self._step = program.graph.nodes, program.cache, step
        self._keys: dict[int, int] = {}
        for node in program.constants:
            how = None if node.is_parameter else method(node)
            self._keys[node.index] = self._cache.number(
                (node.index, how, *map(self._keys.get, node.args))
            )

    def __call__(self, index: int) -> Array:
        value = self._cache.get(self._keys[index])
        return self._compute(index)[index] if value is None else value

    def holding(self, indices: Iterable[int]) -> dict[int, Array]:
        """With the tensors that were read for them, so that other readings need not read again."""
        return {i: x for index in indices for i, x in self._compute(index).items()}

    def _compute(self, index: int) -> dict[int, Array]:
        with self._cache.turn(self._keys[index]):
            return self._from_cached(index)

    def _from_cached(self, index: int) -> dict[int, Array]:
        steps, given, todo = {}, {}, [index]
        while todo:
            node = self._nodes[todo.pop()]
            if (value := self._cache.get(self._keys[node.index])) is not None:
                given[node.index] = value
            elif node.index not in steps:
                steps[node.index] = node
                todo += node.args
        if not steps:
            return given
        stored = {i for i, node in steps.items() if node.is_parameter}
        values = evaluate([steps[i] for i in sorted(steps)], self._step, given, stored | {index})
        for i in {index, *stored}:
            self._cache.keep(self._keys[i], np.asarray(values[i]))
        return values
