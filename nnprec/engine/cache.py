"""Constants that were computed before: kept while there is room, and shared while in use."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from threading import Lock
from weakref import WeakValueDictionary

from nnprec.numerics.arrays import Array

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
