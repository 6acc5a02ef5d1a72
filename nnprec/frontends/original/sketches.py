"""A few values of each layer's result, and how alike two results are by them."""

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.nodes import Graph, Node
from nnprec.numerics.arrays import Array
from nnprec.numerics.jit import statistic
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner

_VALUES = 1024
_LARGEST = 1e300  # stands for an infinity


def sketches(
    program: Program, feed: Mapping[int, Array], nodes: Collection[int], samples: int
) -> dict[int, Array]:
    """With nothing rounded. Results of one size give their values at the same places."""
    found: dict[int, Array] = {}

    def step(node: Node, args: list[Array]) -> Array:
        value = FLOAT64.step(node, args)
        if node.index in nodes:
            some = value.flat[_places(node.size * samples // program.graph.rows)]
            found[node.index] = np.clip(np.nan_to_num(some), -_LARGEST, _LARGEST)
        return value

    given = {index: FLOAT64.lift(x) for index, x in feed.items()}
    evaluate(program.live, step, given, (), ReferenceRunner(program, FLOAT64).constants)
    return found


def constant_values(graph: Graph, index: int) -> Array:
    return evaluate(graph.ancestors([index]), FLOAT64.step, {}, {index})[index].ravel()


@cache
def _places(size: int) -> Array:
    return np.random.default_rng(size).choice(size, min(size, _VALUES), replace=False)


def distances(rows: Array, others: Array) -> Array:
    """Between each row and each other: the mean of |a - b| / (|a| + |b|).

    Each value counts alike, so neither a mask nor a few large values hide the rest.
    """
    found = np.empty((len(rows), len(others)))
    _distances_into(found, rows, others)
    return np.asarray(found / rows.shape[1])


def is_alike(sketch: Array, other: Array) -> bool:
    """At most half as far apart as they are by chance, with the values in another order."""
    own, by_chance = distances(sketch[None], np.array([other, np.roll(other, 1)]))[0]
    return bool(own <= by_chance / 2 and (by_chance > 0 or sketch.any()))


@statistic
def _distances_into(out: Array, rows: Array, others: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(others)):
            total = 0.0
            for k in range(rows.shape[1]):
                a, b = rows[i, k], others[j, k]
                total += abs(a - b) / (abs(a) + abs(b) + 5e-324)
            out[i, j] = total
