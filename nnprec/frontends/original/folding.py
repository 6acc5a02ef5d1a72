"""Gives the original the scales that AWQ or SmoothQuant has folded into a checkpoint.

They multiply each channel of one layer's result by a factor, and divide the next matrices' columns
by it. That changes no output, but each of those tensors would seem far from the original's. With
the same factors in both models, what still differs is what the file has lost.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.checkpoint import StoredTensor
from nnprec.engine.model import Model
from nnprec.frontends.original.matching import output_sketch
from nnprec.frontends.original.parameters import Pair
from nnprec.graph.nodes import Graph, LazyArray, Node
from nnprec.numerics.arrays import Array

_SAME = 1e-9  # relative, for outputs that only float64's rounding parts
_MOST = 0.5  # of a variance
_SURE = 4  # standard deviations
_ROUNDS = 4  # of fitting a matrix's rows and columns in turn
_ROWS = 512  # of a matrix, from which its columns' factors are fitted


class _Folded(LazyArray):
    """(values + offset) x factors - offset. Gemma's norms multiply by 1 + their weights."""

    def __init__(self, node: Node, factors: Array, offset: float) -> None:
        self.shape, self.dtype = node.shape, np.dtype(np.float64)
        self._node, self._factors, self._offset = node, factors, offset

    def read(self) -> Array:
        values = np.asarray(self._node.value, np.float64)
        return np.asarray((values + self._offset) * self._factors - self._offset)


@dataclass(frozen=True)
class _Fold:
    factors: Array  # by channel of the first layer's result
    columns: Array  # the same, by column of the next matrices
    offset: float = 0.0


@np.errstate(all="ignore")
def with_folds(
    original: Model, pairs: Sequence[Pair], tensors: Mapping[str, StoredTensor]
) -> tuple[Graph, int]:
    """The original's graph, and the count of folds. It is checked to give the same outputs."""
    nodes, count = [*original.graph.nodes], 0

    def by_rows(pair: Pair) -> tuple[Array, Array]:
        own, theirs = pair.own.value, nodes[pair.original.index].value
        return (own.T, theirs.T) if tensors[pair.name].transposed else (own, theirs)

    def multiply(pair: Pair, factors: Array, offset: float = 0.0) -> None:
        node = nodes[pair.original.index]
        value = _Folded(node, factors.T if tensors[pair.name].transposed else factors, offset)
        nodes[node.index] = replace(node, attrs={**node.attrs, "value": value})

    for weights, biases, matrices in _neighbours(original.graph, pairs):
        columns = [_column_factors(*by_rows(each)) for each in matrices]
        if fold := _cancelling(*by_rows(weights), [*map(by_rows, biases)], columns):
            count += 1
            rows = fold.factors if len(weights.own.shape) == 1 else fold.factors[:, None]
            multiply(weights, rows, fold.offset)
            for bias in biases:
                multiply(bias, fold.factors)
            for matrix in matrices:
                multiply(matrix, 1 / fold.columns[None])
    if count:
        graph = replace(original.graph, nodes=(*nodes,))
        before, after = output_sketch(original), output_sketch(replace(original, graph=graph))
        if np.linalg.norm(after - before) <= _SAME * np.linalg.norm(before):
            return graph, count
    return original.graph, 0


def _neighbours(
    graph: Graph, pairs: Sequence[Pair]
) -> Iterator[tuple[Pair, list[Pair], list[Pair]]]:
    """A layer's weights and bias, and the next weights that it feeds, if those are matrices."""
    held = defaultdict[int, list[Pair]](list)
    for pair in pairs:
        for layer in pair.original_layers:
            held[layer].append(pair)
    readers = defaultdict[int, set[int]](set)
    for node in graph.nodes:
        for arg in node.args:
            if not (graph.nodes[arg].constant or graph.nodes[arg].layer == node.layer):
                readers[graph.nodes[arg].layer].add(node.layer)

    def parts(layer: int) -> tuple[Pair, list[Pair]]:
        weights, *biases = sorted(held[layer], key=lambda x: (x.name.endswith("bias"), -x.own.size))
        return weights, biases

    uses = [pair.original.index for pair in pairs]
    for layer in sorted(held):
        seen, todo = set[int](), [layer]
        while todo:
            new = readers[todo.pop()] - seen
            seen |= new
            todo += new - held.keys()
        weights, biases = parts(layer)
        matrices = [parts(each)[0] for each in sorted(seen & held.keys())]
        alone = all(uses.count(x.original.index) == 1 for x in (weights, *matrices))
        if (
            alone
            and len(weights.own.shape) in (1, 2)
            and {len(x.own.shape) for x in matrices} == {2}
        ):
            yield weights, biases, matrices


def _factors(own: Array, original: Array) -> Array:
    """By row, in least squares. 1 stands for one that no fold can have made."""
    own, original = (x.reshape(len(x), -1) for x in (own, original))
    sums = (np.einsum("ij,ij->i", x, original, dtype=np.float64) for x in (own, original))
    found = np.divide(*sums)
    return np.where(np.isfinite(found) & (found > 0), found, 1.0)


def _column_factors(own: Array, original: Array) -> Array:
    """Up to a common factor, since another fold may have scaled the rows too."""
    own, original = own[:_ROWS], original[:_ROWS]
    columns = np.ones(own.shape[1])
    for _ in range(_ROUNDS):
        rows = _factors(own, original * columns)
        columns = _factors(own.T, original.T * rows)
    return columns


def _cancelling(
    own: Array, original: Array, biases: Sequence[tuple[Array, Array]], columns: Sequence[Array]
) -> _Fold | None:
    """The fold that best accounts for the factors of the next matrices' columns, if one does.

    A matrix's factors are noisy, so they must account for most. A norm's are exact, and need only
    do better than chance, by which they would remove z^2 / n of the variance of n columns.
    """
    if len({*map(len, columns)}) > 1 or np.array_equal(own, original):
        return None
    logs, width = np.log(columns), len(columns[0])

    def left(fold: _Fold) -> float:
        parts = (logs + np.log(fold.columns)).var(1) / logs.var(1)
        return float(np.nan_to_num(parts, nan=1.0).min())

    if own.ndim == 1:
        tries, most = [_norm_folds(own, original, width)], max(1 - _SURE**2 / width, _MOST)
    else:  # a bias is not quantised, so it gives the factors exactly wherever it is not 0
        rough = _factors(own, original)
        exact = (
            np.where(y == 0, rough, _factors(x, y)) for x, y in biases if x.shape == rough.shape
        )
        tries, most = [_matrix_folds(factors, width) for factors in (*exact, rough)], _MOST
    best = (min(folds, key=left, default=None) for folds in tries)
    return next((fold for fold in best if fold and left(fold) < most), None)


def _norm_folds(own: Array, original: Array, width: int) -> Iterator[_Fold]:
    for offset in (0.0, 1.0) if len(own) == width else ():
        factors = _factors(own + np.float64(offset), original + np.float64(offset))
        yield _Fold(factors, factors, offset)


def _matrix_folds(factors: Array, width: int) -> Iterator[_Fold]:
    """Each way in which a layer's channels may become so many columns."""
    rows = len(factors)
    if rows >= width:  # the last rows, which are the values' where q, k and v are one matrix
        yield _Fold(np.where(np.arange(rows) < rows - width, 1.0, factors), factors[-width:])
    elif width % rows == 0:  # several heads share one of values
        for head in (size for size in range(2, rows + 1) if rows % size == 0):
            yield _Fold(factors, factors.reshape(-1, head).repeat(width // rows, 0).ravel())
