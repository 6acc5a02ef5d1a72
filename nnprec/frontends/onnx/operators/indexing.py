"""Operators that read or write by index."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.folding import positions
from nnprec.frontends.shared.registry import Call, Ints, choose
from nnprec.graph.tensor import Tensor, concat
from nnprec.numerics.arrays import Array
from nnprec.ops.integers import argmax, truncate

_MAX_K = 1000


@operator()
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    indices = truncate(indices)
    if indices.constant:
        _check_range(call.known(indices), x.shape[normalize_axis_index(axis, x.ndim)])
    return x.take(indices, axis)


@operator()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0, call: Call) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    corner = [slice(1 if each == axis else n) for each, n in enumerate(indices.shape)]
    starts = call.indices(positions(*x.shape)[tuple(corner)])
    offsets = _from_start(indices, x.shape[axis], call) * math.prod(x.shape[axis + 1 :])
    return x.reshape(x.node.size).take((starts + offsets).broadcast_to(indices.shape))


@operator()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0, call: Call) -> Tensor:
    batch, depth = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != batch or depth > x.ndim:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    rows = call.indices(positions(*batch, *(1,) * (indices.ndim - 1 - batch_dims)))
    for column, length in enumerate(x.shape[batch_dims:depth]):
        rows = rows * length + _from_start(indices.take(call.indices(column), -1), length, call)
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
def Trilu(x: Tensor, k: Ints | None = None, *, upper: int = 1, call: Call) -> Tensor:
    (shift,) = k or [0]
    rows, columns = x.shape[-2:]
    diagonal = call.indices(positions(columns)) - call.indices(positions(rows, 1))
    return (diagonal < shift if upper else diagonal > shift).select(0, x)


@operator(returns=2)
def OneHot(indices: Tensor, depth: Ints, values: Tensor, *, axis: int = -1, call: Call) -> Tensor:
    (classes,) = depth
    indices = truncate(indices).reshape(*indices.shape, 1)
    hot = (indices + (indices < 0) * classes).apply("equal", call.indices(positions(classes)))
    return hot.select(values.reshape(2)[1:], values[:1]).moveaxis(-1, axis)


@operator()
def TopK(
    x: Tensor, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1, call: Call
) -> list[Tensor]:
    """Picks one winner after another."""
    keys = (x if largest else -x).moveaxis(axis, -1)
    (count,), length = k, keys.shape[-1]
    if not 0 < count <= min(length, _MAX_K):
        raise ValueError(f"k must be from 1 to {min(length, _MAX_K):,}, not {count}")
    places, floor = call.indices(positions(length)), -(-keys).max()
    left, winners = call.indices(1), []
    for _ in range(count):
        best = left.select(keys, floor).max()
        winners.append(argmax(keys.apply("equal", best) * left, -1))
        left = left * (1 - places.apply("equal", winners[-1]))
    indices = concat(winners, -1).moveaxis(-1, axis)
    return [GatherElements(x, indices, axis=axis, call=call), indices]


def _check_range(indices: Array, length: int) -> None:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise ValueError(f"the index {outside[0]:.0f} is out of range for an axis of {length}")


def _from_start(indices: Tensor, length: int, call: Call) -> Tensor:
    """Negative indices made positive. Looking them up also checks their range."""
    return Gather(call.indices(positions(length)), indices, call=call)


def _scatter(x: Tensor, targets: Array, updates: Tensor, reduction: str) -> Tensor:
    """x, with the updates at the given flat positions."""
    choose("reduction", reduction, "none")
    if targets.shape != updates.shape:
        raise ValueError(f"updates of shape {list(updates.shape)} do not fit the indices")
    sources = positions(*x.shape)
    sources.reshape(-1)[targets] = x.node.size + positions(*updates.shape)
    pool = concat([x.reshape(x.node.size), updates.reshape(updates.node.size)], 0)
    return pool.take(x.builder.literal(sources, integer=True))
