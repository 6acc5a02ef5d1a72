"""Seeded random values, which depend only on the seed and on what they are for."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnprec.config.input import Distribution, Features
from nnprec.graph.nodes import LazyArray
from nnprec.numerics.arrays import Array, Shape, pair

_CHUNK_VALUES = 16_384
_EXPONENT_BITS = 0x7FF0_0000_0000_0000


def generator(seed: int, name: str, chunk: int = 0) -> np.random.Generator:
    digest = hashlib.sha256(f"{seed}/{chunk}/{name}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


@dataclass(frozen=True)
class Fill:
    """How values are drawn: normal(mean, std), uniform(low, high), a choice, or one constant."""

    kind: Literal["normal", "uniform", "choice", "constant"]
    numbers: tuple[Array | float, ...]

    @classmethod
    def of(cls, distribution: Distribution, features: Features) -> "Fill":
        keys = ("low", "high") if distribution.type == "uniform" else ("mean", "std")
        first, second = (features.numbers(distribution, key) for key in keys)
        if distribution.type == "uniform" and np.any(first > second):
            which, (low, high) = features.first_of(first > second, first, second)
            raise distribution.mistake("low", f"`low` ({low:g}) is above `high` ({high:g}){which}")
        return cls(distribution.type, (first, second))

    def draw(self, random: np.random.Generator, shape: Shape) -> Array:
        if self.kind == "constant":
            return np.full(shape, self.numbers[0])
        if self.kind == "choice":
            return random.choice(np.array(self.numbers), shape)
        first, second = self.numbers
        return (random.uniform if self.kind == "uniform" else random.normal)(first, second, shape)


class DrawnParameter(LazyArray):
    dtype = np.dtype(np.float64)

    def __init__(self, seed: int, name: str, shape: Shape, fill: Fill) -> None:
        self.seed, self.name, self.shape, self.fill = seed, name, shape, fill

    def read(self) -> Array:
        return self.fill.draw(generator(self.seed, self.name), self.shape)


@dataclass(frozen=True)
class DrawnInput:
    """Drawn in fixed chunks, so that a sample is the same in whatever range it is read."""

    seed: int
    name: str
    shape: Shape
    values: Fill | range

    @property
    def identity(self) -> str:
        """All that determines the values."""
        source = self.values if isinstance(self.values, range) else _written(self.values)
        return f"{self.seed}/{self.name}/{math.prod(self.shape)}/{source}"

    def read(self, rows: slice) -> Array:
        length = max(1, _CHUNK_VALUES // math.prod(self.shape))
        chunks = range(rows.start // length, -(-rows.stop // length))
        drawn = [self._chunk(chunk, (length, *self.shape)) for chunk in chunks]
        skipped = chunks.start * length
        return np.concatenate(drawn)[rows.start - skipped : rows.stop - skipped]

    def _chunk(self, chunk: int, shape: Shape) -> Array:
        random, values = generator(self.seed, self.name, chunk), self.values
        if isinstance(values, range):
            return random.integers(values.start, values.stop, shape)
        high, (first, second) = values.draw(random, shape), values.numbers
        varies = first != second if values.kind == "uniform" else second != 0
        # Digits past float64's, so that rounding an input to float64 is an error like any other.
        binade = (high.view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return pair(high, random.uniform(-(2.0**-53), 2.0**-53, shape) * binade * varies)


def _written(fill: Fill) -> dict[str, object]:
    """As the YAML's keys, without those at their defaults. Baselines hold a digest of this."""
    keys = ("low", "high") if fill.kind == "uniform" else ("mean", "std")
    written: dict[str, object] = {"type": fill.kind}
    for key, value, default in zip(keys, fill.numbers, (0, 1), strict=True):
        if np.any(value != default):
            written[key] = np.ravel(value).tolist() if np.ndim(value) else value
    return written
