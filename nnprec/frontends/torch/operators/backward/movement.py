"""Backward kernels of lookups, slices and padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nnprec.frontends.torch.operators import movement
from nnprec.frontends.torch.operators.indexing import MAXIMUM, MEAN, bags_of
from nnprec.frontends.torch.operators.registry import BOTH, NARROW_SUMS, kernel_has, operator
from nnprec.graph.backward import adjoint
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.indexing import added_rows, indices, occurrences, pad, positions
from nnprec.precision.modes import CPU, CUDA

_UNSORTED, _CHUNK = 3072, 32  # tokens


@operator()
def embedding_dense_backward(
    gradient: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    """A CPU adds each row to the stored table.

    CUDA adds each chunk's sums to it, or else sorts the tokens and sums all their rows in float32.
    """
    kernel_has(gradient, NARROW_SUMS, CPU)
    if 0 < index.node.size <= _UNSORTED and not by_frequency:
        kernel_has(gradient, replace(NARROW_SUMS, stored_every=_CHUNK), CUDA)
    index = index.reshape(index.node.size, 1)
    rows = gradient.reshape(index.node.size, gradient.shape[-1])
    if by_frequency:
        rows = rows / occurrences(index, count).take(index.reshape(-1))
    if padding >= 0:
        rows = index.apply("equal", padding).select(0.0, rows)
    return added_rows(rows, index, count)


@operator("_embedding_bag_backward")
def embedding_bag_backward(
    gradient: Tensor, index: Tensor, starts: Tensor, *arguments: Any
) -> Tensor:
    _, _, winners, count, by_frequency, mode, _, weights, padding = arguments
    (bags, width), owners = gradient.shape, bags_of(index, starts, gradient.shape[0], padding)
    if mode == MAXIMUM:
        filled = occurrences(owners, bags) > 0
        places = winners * width + indices(index, positions(width))
        kernel_has(gradient, NARROW_SUMS, *BOTH)
        return added_rows(
            filled.select(gradient, 0.0).reshape(-1, 1), places, count * width
        ).reshape(count, width)
    if mode == MEAN:
        gradient = gradient / occurrences(owners, bags).apply("maximum", 1)
    rows = pad(gradient, [(0, 1)]).take(owners)
    rows = rows * weights.reshape(-1, 1) if weights else rows
    return embedding_dense_backward(rows, index, count, -1, by_frequency)


@operator("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    gradient: Tensor, table: Tensor, index: Tensor, starts: Tensor, *arguments: Any
) -> Tensor:
    bags, padding = gradient.shape[0], arguments[-1]
    products = gradient.take(bags_of(index, starts, bags, -1)) * table.take(index)
    return index.reshape(-1, 1).apply("equal", padding).select(0.0, products.sum())


@operator()
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Shape) -> Tensor:
    picked = mask.broadcast_to(gradient.shape).reshape(-1)
    rows = picked.select(gradient.reshape(-1), 0.0).reshape(-1, 1)
    return added_rows(rows, picked.cumsum() - 1, math.prod(shape)).reshape(*shape)


@operator()
def slice_backward(gradient: Tensor, shape: Shape, *where: Any) -> Tensor:
    return adjoint(lambda x: movement.sliced(x, *where), shape, gradient)


@operator()
def select_backward(gradient: Tensor, shape: Shape, axis: int, index: int) -> Tensor:
    return adjoint(lambda x: movement.select(x, axis, index), shape, gradient)


def _pad_backward(mode: str, gradient: Tensor, x: Tensor, amounts: Sequence[int]) -> Tensor:
    """Each copy's gradient is added to the stored one of its source."""
    kernel_has(x, NARROW_SUMS, *BOTH)
    space = x.shape[-(len(amounts) // 2) :]
    sources = movement.padded(indices(x, positions(*space)), amounts, mode, None)
    rows = gradient.reshape(-1, sources.node.size).mT
    return added_rows(rows, sources, math.prod(space)).mT.reshape(*x.shape)


for _rank in (1, 2, 3):
    operator(f"reflection_pad{_rank}d_backward")(partial(_pad_backward, "reflect"))
    operator(f"replication_pad{_rank}d_backward")(partial(_pad_backward, "replicate"))
