"""The positions of the largest values along the last axis. Of equal ones, the first wins."""

from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.arithmetic import at_least
from nnprec.ops.integers import argmax
from nnprec.ops.positions import check_foldable, indices, positions

MAX_WINNERS = 1000


def top_positions(keys: Tensor, count: int) -> Tensor:
    """Picks one winner after another."""
    length = keys.shape[-1]
    if not 0 < count <= min(length, MAX_WINNERS):
        raise ValueError(f"k must be from 1 to {min(length, MAX_WINNERS):,}, not {count}")
    places, floor = indices(keys, positions(length)), -(-keys).max()
    left, winners = indices(keys, 1), []
    for _ in range(count):
        best = left.select(keys, floor).max()
        winners.append(argmax(keys.apply("equal", best) * left, -1))
        left = left * (1 - places.apply("equal", winners[-1]))
    return concat(winners, -1)


def descending_positions(keys: Tensor) -> Tensor:
    """All of them, in a few steps: a value's rank is the number of those that come before it."""
    *lead, length = keys.shape
    check_foldable(*keys.shape, length)
    own, other = keys.reshape(*lead, length, 1), keys.reshape(*lead, 1, length)
    rows, columns = indices(keys, positions(length, 1)), indices(keys, positions(length))
    ranks = (columns < rows).select(at_least(other, own), other > own).sum()
    return (ranks.mT.apply("equal", rows) * columns).max(keepdims=False)
