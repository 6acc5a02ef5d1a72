"""Operators that read or write by index."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.ops.indexing import from_start, gather_elements, picked, triangle
from nnprec.ops.integers import truncate
from nnprec.ops.positions import positions
from nnprec.ops.sorting import top_positions


@operator()
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    return x.take(
        _checked(truncate(indices), x.shape[normalize_axis_index(axis, x.ndim)], call), axis
    )


@operator()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    return gather_elements(x, _checked(truncate(indices), length, call), axis)


@operator()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0, call: Call) -> Tensor:
    batch, depth = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != batch or depth > x.ndim:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    rows = call.indices(positions(*batch, *(1,) * (indices.ndim - 1 - batch_dims)))
    for column, length in enumerate(x.shape[batch_dims:depth]):
        index = truncate(indices.take(call.indices(column), -1))
        rows = rows * length + from_start(_checked(index, length, call), length)
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]).take(rows)


@operator()
def ScatterND(x: Tensor, indices: Array, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows = positions(*x.shape)[tuple(np.moveaxis(indices.astype(np.intp), -1, 0))]
    targets = np.broadcast_to(rows, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    return _scatter(x, targets, updates, reduction)


@operator()
def ScatterElements(
    x: Tensor, indices: Array, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices.astype(np.intp)
    return _scatter(x, positions(*x.shape)[tuple(index)], updates, reduction)


@operator()
def Trilu(x: Tensor, k: Ints | None = None, *, upper: int = 1) -> Tensor:
    (shift,) = k or [0]
    return triangle(x, shift, upper=bool(upper))


@operator(returns=2)
def OneHot(indices: Tensor, depth: Ints, values: Tensor, *, axis: int = -1, call: Call) -> Tensor:
    (classes,) = depth
    indices = truncate(indices).reshape(*indices.shape, 1)
    hot = (indices + (indices < 0) * classes).apply("equal", call.indices(positions(classes)))
    return hot.select(values.reshape(2)[1:], values[:1]).moveaxis(-1, axis)


@operator()
def TopK(x: Tensor, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    (count,) = k
    indices = top_positions((x if largest else -x).moveaxis(axis, -1), count).moveaxis(-1, axis)
    return [gather_elements(x, indices, axis), indices]


def _checked(indices: Tensor, length: int, call: Call) -> Tensor:
    values = call.known(indices) if indices.constant else np.empty(0)
    outside = values[(values < -length) | (values >= length)]
    if outside.size:
        raise ValueError(f"the index {outside[0]:.0f} is out of range for an axis of {length}")
    return indices


def _scatter(x: Tensor, targets: Array, updates: Tensor, reduction: str) -> Tensor:
    """x, with the updates at the given flat positions."""
    choose("reduction", reduction, "none")
    if targets.shape != updates.shape:
        raise ValueError(f"updates of shape {list(updates.shape)} do not fit the indices")
    sources = positions(*x.shape)
    sources.reshape(-1)[targets] = x.node.size + positions(*updates.shape)
    return picked([x, updates], sources)
