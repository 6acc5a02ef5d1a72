"""A program's constants in one reading, each computed from the stored tensors when it is needed.

They are kept while there is room, and shared between readings while in use.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from threading import Lock
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.graph.nodes import Node
from nnprec.numerics.arrays import Array

if TYPE_CHECKING:
    from nnprec.engine.program import Program

CACHE_BYTES = 2**29
_WEIGHT_BYTES = 12  # a reference's float64 and one simulation's float32
_TINY_BYTES = 2**16  # such as a bias, which is always kept


class Cache:
    """Nothing is evicted: batches read the weights in a cycle, where that would miss every time."""

    def __init__(self, weights: int) -> None:
        # A cache that held only a small part of the weights would cost memory and save little time.
        self.streams = _WEIGHT_BYTES * weights > CACHE_BYTES
        self._room = 0 if self.streams else CACHE_BYTES
        self._kept: dict[Hashable, Array] = {}
        self._in_use: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        self._numbers: dict[Hashable, int] = {}
        self._turns: dict[Hashable, Lock] = {}
        self._lock = Lock()

    def number(self, key: Hashable) -> int:
        """A short key that stands for a long one."""
        with self._lock:
            return self._numbers.setdefault(key, len(self._numbers))

    def turn(self, key: Hashable) -> AbstractContextManager[object]:
        """Held while a constant is computed, so that a thread close behind waits and shares it."""
        with self._lock:
            return self._turns.setdefault(key, Lock())

    def get(self, key: Hashable) -> Array | None:
        kept = self._kept.get(key)
        return self._in_use.get(key) if kept is None else kept

    def keep(self, key: Hashable, value: Array) -> None:
        with self._lock:
            if key not in self._kept and value.nbytes <= max(self._room, _TINY_BYTES):
                self._kept[key] = value
                self._room -= value.nbytes
            self._in_use[key] = value


class Constants:
    def __init__(
        self,
        program: "Program",
        step: Callable[[Node, list[Array]], Array],
        method: Callable[[Node], Hashable],
    ) -> None:
        """`method` says how `step` computes a node. Readings share what they compute alike."""
        self._nodes, self._cache, self._step = program.graph.nodes, program.cache, step
        self._keys: dict[int, int] = {}
        # The last one computed stays in use if several steps read it, as a head's tiles do in turn.
        self._reread, self._latest = program.reread, np.zeros(())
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
        self._latest = np.zeros(())
        stored = {i for i, node in steps.items() if node.is_parameter}
        values = evaluate([steps[i] for i in sorted(steps)], self._step, given, stored | {index})
        for i in {index, *stored}:
            self._cache.keep(self._keys[i], np.asarray(values[i]))
        if index in self._reread:
            self._latest = values[index]
        return values
