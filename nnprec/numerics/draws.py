"""Random numbers by position, so that neither batch size nor thread count changes one."""

from typing import Any, NamedTuple

import numpy as np

from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.jit import inline, kernel


class Stream(NamedTuple):
    """A sequence of draws, and the place in it of an array's first element."""

    key: int = 0
    start: int = 0


def stream_key(*parts: int) -> int:
    key = 0
    for part in parts:
        key = (key ^ (key >> 29) ^ part) * 0x5851F42D4C957F2D + 0x14057B7EF767814F & (2**64 - 1)
    return key >> 2


@inline
def _mixed(key: int, position: int) -> Any:
    """The SplitMix64 generator, before its last shift."""
    state: Any = np.uint64(key) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


@inline
def word_at(key: int, position: int) -> Any:
    """64 random bits."""
    state = _mixed(key, position)
    return np.int64(state ^ (state >> np.uint64(31)))


@inline
def uniform_at(key: int, position: int) -> float:
    """In [0, 1)."""
    return float(np.int64(_mixed(key, position) >> np.uint64(11))) * 2.0**-53


@kernel
def _uniform_into(out: Array, key: int, start: int) -> None:
    for i in range(len(out)):
        out[i] = uniform_at(key, start + i)


def uniform(stream: Stream, shape: Shape) -> Array:
    out = np.empty(shape)
    _uniform_into(out.reshape(-1), *stream)
    return out


def gaussian(stream: Stream, shape: Shape) -> Array:
    radius = np.sqrt(-2 * np.log1p(-uniform(stream, shape)))
    angle = 2 * np.pi * uniform(Stream(stream_key(stream.key, 1), stream.start), shape)
    normal: Array = radius * np.cos(angle)
    return normal
